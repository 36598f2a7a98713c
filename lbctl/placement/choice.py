"""The balancer's choice of backend, for clients and tools that want to make the same one."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import get_args

from lbctl.addresses import Flow, parse_address
from lbctl.placement import maglev


def backend_for(
    protocol: str,
    client: str,
    vip: str,
    backends: Mapping[str, int] | Iterable[str],
    *,
    hash_seed: int = 0,
    table_size: int = maglev.DEFAULT_SIZE,
    hash_mode: maglev.HashMode = "flow",
) -> str | None:
    """Return the address of the backend that a new flow goes to, or None if none has weight.

    `backends` are those that take new flows: addresses, or a mapping from address to weight.
    Raises ValueError for an argument that a balancer would refuse.

    >>> backend_for("tcp", "198.51.100.7:40000", "203.0.113.10:80", ["10.0.1.11"])
    '10.0.1.11'
    """
    flow = Flow.parse(protocol, client, vip)
    if hash_mode not in get_args(maglev.HashMode):
        raise ValueError(f"hash_mode is one of {', '.join(get_args(maglev.HashMode))}")
    weighted = backends.items() if isinstance(backends, Mapping) else ((b, 100) for b in backends)
    table = _table(tuple(weighted), hash_seed, table_size)
    if table is None:
        return None
    return str(table.backends[table.slots[maglev.slot_of(flow, hash_seed, table_size, hash_mode)]])


@lru_cache(maxsize=64)
def _table(backends: tuple[tuple[str, int], ...], seed: int, size: int) -> maglev.Table | None:
    weights = {parse_address(str(address)): weight for address, weight in backends}
    if len(weights) < len(backends):
        raise ValueError("a backend is listed twice")
    if len(weights) > maglev.MAX_BACKENDS:
        raise ValueError(f"a service has at most {maglev.MAX_BACKENDS} backends")
    if not all(isinstance(weight, int) and 0 <= weight <= 0xFFFF for weight in weights.values()):
        raise ValueError("a weight is a whole number from 0 to 65535")
    if not 0 <= seed < 1 << 64:
        raise ValueError("hash_seed is from 0 to 2**64 - 1")
    return maglev.build(weights, seed, maglev.check_size(size))
