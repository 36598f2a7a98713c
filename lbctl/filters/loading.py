"""What loading an object and loading compiled source have in common.

The programs in one chain must agree on their attach type and on taking frames in several buffers,
so every filter is loaded as `xdp.frags`, whatever it declares.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lbctl.errors import LbctlError
from lbctl.kernel.bpf import Map, MapType, Program, Shape

PROGRAM_XDP = 6
HAS_FRAGS = 1 << 5

_LOG_LINES = 12
# Loading may store into these, which would change the filter that is still running.
_FILLED_AT_LOAD = (MapType.PROG_ARRAY, MapType.ARRAY_OF_MAPS, MapType.HASH_OF_MAPS)


class Loaded(NamedTuple):
    function: str
    program: Program
    maps: dict[str, Map]


def choose(functions: Sequence[str], wanted: str | None) -> str:
    if wanted in functions or (wanted is None and len(functions) == 1):
        return wanted or functions[0]
    if not functions:
        raise LbctlError("it has no XDP program; add a function that takes a struct xdp_md *")
    problem = f"it has no XDP program {wanted}" if wanted else "it has several programs"
    raise LbctlError(f"{problem}; set program to one of: {', '.join(functions[:20])}")


def inherited(former: Mapping[str, Map], name: str, shape: Shape) -> Map | None:
    """The map of the filter's last version that can stand in for this one."""
    found = former.get(name)
    return found if found and found.shape == shape and shape.kind not in _FILLED_AT_LOAD else None


def refusal(error: OSError, log: str) -> LbctlError:
    lines = [line for line in log.splitlines() if not re.match(r"processed \d+ insns|-- ", line)]
    words = "\n".join(lines[-_LOG_LINES:])
    return LbctlError(f"the kernel refuses it ({error.strerror}):\n{words}".removesuffix(":\n"))
