"""What the dispatcher adds to a packet, for filters that only pass it.

python -m bench.filters
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from hatch_build import compile_bpf
from lbctl.filters import objects
from lbctl.kernel import chain
from lbctl.kernel.chain import Stage
from lbctl.lab.host import Host

_PASSING = '__attribute__((section("xdp"))) int passing(void *ctx) { return 2; }'
_PACKETS = 5_000_000
_ROUNDS = 5


def nanoseconds(content: bytes, filters: int) -> float:
    *ahead, last = (objects.load(content, None, {}).program for _ in range(filters + 1))
    stages = [*(Stage(program, chain.new_counters()) for program in ahead), Stage(last)]
    with tempfile.TemporaryDirectory() as scratch, closing(Host("pins", Path(scratch))) as host:
        program, times = chain.assemble(stages, [host.path("/sys/fs/bpf")]), []
        for _ in range(_ROUNDS):
            began = time.thread_time_ns()
            program.run(bytes(64), _PACKETS)
            times.append((time.thread_time_ns() - began) / _PACKETS)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch, "passing.c")).write_text(_PASSING)
        compile_bpf(source, compiled := source.with_suffix(".o"))
        content = compiled.read_bytes()
    alone = nanoseconds(content, 0)
    for filters in (1, 2, 4, 16):
        print(f"{filters:2} filters add {nanoseconds(content, filters) - alone:5.1f} ns")


if __name__ == "__main__":
    main()
