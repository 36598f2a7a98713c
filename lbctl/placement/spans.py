"""Maps every number of a range to a value, in the form that bpf/common/spans.h searches."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from xxhash import xxh64_intdigest

from lbctl.addresses import Prefix

Interval = tuple[int, int, int]  # its first and last keys, and its value
Steps = list[tuple[int, int]]  # each a key, and the value from there on

BITS = {4: 32, 6: 128}


def interval(prefix: Prefix, value: int) -> Interval:
    return int(prefix.network_address), int(prefix.broadcast_address), value


def flatten(intervals: Iterable[Interval], bits: int, outside: int = 0) -> Steps:
    """Any two intervals are apart or nested. The inner one wins, and of two alike the later."""
    steps, around = [(0, outside)], [(1 << bits, outside)]

    def step(key: int, value: int) -> None:
        if steps[-1][0] == key:
            steps.pop()
        if key >> bits == 0 and (not steps or steps[-1][1] != value):
            steps.append((key, value))

    def close_before(key: int) -> None:
        while around[-1][0] < key:
            step(around.pop()[0] + 1, around[-1][1])

    for first, last, value in sorted(intervals, key=lambda each: (each[0], -each[1])):
        close_before(first)
        around.append((last, value))
        step(first, value)
    close_before(1 << bits)
    return steps


def overlay(below: Steps, above: Steps) -> Steps:
    """`below` shows through where `above` has zero."""
    steps: Steps = []
    for key in sorted({key for key, _ in below + above}):
        value = _value_at(above, key) or _value_at(below, key)
        if not steps or steps[-1][1] != value:
            steps.append((key, value))
    return steps


def _value_at(steps: Steps, key: int) -> int:
    return steps[bisect_right(steps, key, key=lambda step: step[0]) - 1][1]


@dataclass(frozen=True)
class Spans:
    content: bytes = field(repr=False)
    wide: bool

    @classmethod
    def pack(cls, steps: Steps, bits: int) -> "Spans":
        if bits == 32:
            return cls(array("I", [word for step in steps for word in step]).tobytes(), False)
        words = array("I", b"".join(key.to_bytes(16) + value.to_bytes(4) for key, value in steps))
        words.byteswap()
        return cls(words.tobytes(), True)

    @classmethod
    def of(cls, intervals: Iterable[Interval], bits: int, outside: int = 0) -> "Spans":
        return cls.pack(flatten(intervals, bits, outside), bits)

    @cached_property
    def digest(self) -> int:
        return xxh64_intdigest(self.content, self.wide)

    def __len__(self) -> int:
        return len(self.content) // self._entry.size

    def __getitem__(self, key: int) -> int:
        at = bisect_right(range(len(self)), key, key=lambda index: self._step(index)[0])
        return self._step(at - 1)[1]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return map(self._step, range(len(self)))

    @property
    def _entry(self) -> struct.Struct:
        return struct.Struct("5I" if self.wide else "2I")

    def _step(self, index: int) -> tuple[int, int]:
        *words, value = self._entry.unpack_from(self.content, index * self._entry.size)
        return sum(word << 32 * n for n, word in enumerate(reversed(words))), value
