"""Finds room in the chunks. What is put there is written once, then published by one store."""

import ctypes as c
from collections.abc import Callable
from typing import Any

from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.errors import LbctlError
from lbctl.placement.spans import Spans

NOWHERE = 0
HEADER_BYTES = c.sizeof(layout.Table)
POLICY_PLACES = layout.Policy.server_id_bytes.offset // 4
_POLICY_WORDS = c.sizeof(layout.Policy) // 4
_UNITS_A_CHUNK = layout.CHUNK_BYTES // layout.TABLE_ALIGNMENT


def words(part: Any) -> memoryview:
    return memoryview(part).cast("B").cast("I")


def framed(digest: int, content: bytes, seed: int = 0) -> bytes:
    """Under the header that all but a Maglev table have."""
    content += bytes(-len(content) % 4)
    return bytes(layout.Table(seed, digest, 0, len(content) // 4)) + content


class Chunks:
    """Places are in units of TABLE_ALIGNMENT, counted across the chunks."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._staged: set[int] = set()
        self._has_garbage = False
        self._gaps = self._find_gaps()

    def stage(self, current: int, digest: int, make: Callable[[], bytes]) -> int:
        """Returns `current` if it has this digest, or else a place that no packet sees yet."""
        if current and self.header(current).digest == digest:
            return current
        if len(content := make()) > layout.CHUNK_BYTES:
            raise LbctlError("the prefixes and ranges have too many combinations; use fewer")
        place = self._allocate(-(-len(content) // layout.TABLE_ALIGNMENT))
        self.at(place)[: len(content)] = content
        self._staged.add(place)
        return place

    def stage_spans(self, current: int, spans: Spans) -> int:
        return self.stage(current, spans.digest, lambda: framed(spans.digest, spans.content))

    def publish(self, places: memoryview, index: int, place: int) -> bool:
        """Returns whether it took the place of something else."""
        replaced = places[index] not in (NOWHERE, place)
        self._has_garbage |= replaced
        places[index] = place
        self._staged.discard(place)
        return replaced

    def at(self, place: int) -> memoryview:
        chunk, unit = divmod(place, _UNITS_A_CHUNK)
        return memoryview(self._maps.chunks[chunk].memory)[unit * layout.TABLE_ALIGNMENT :]

    def header(self, place: int) -> layout.Table:
        return layout.Table.from_buffer_copy(self.at(place))

    def content(self, place: int) -> bytes:
        return bytes(self.at(place)[HEADER_BYTES : HEADER_BYTES + 4 * self.header(place).members])

    def reclaim_if_short(self) -> None:
        """For idle moments, so that the next change need not wait for space."""
        if max(map(len, self._gaps), default=0) < _UNITS_A_CHUNK // 2:
            self._reclaim()

    def _reclaim(self) -> None:
        """Frees the space of what was replaced, once no packet can be reading it."""
        if self._has_garbage:
            self._maps.wait_for_packets()
            self._gaps, self._has_garbage = self._find_gaps(), False

    def _allocate(self, units: int) -> int:
        while True:
            for index, gap in enumerate(self._gaps):
                if len(gap) >= units:
                    self._gaps[index] = gap[units:]
                    return gap.start
            if self._has_garbage:
                self._reclaim()
            else:
                self._maps.add_chunk()
                end = len(self._maps.chunks) * _UNITS_A_CHUNK
                self._gaps.append(range(end - _UNITS_A_CHUNK, end))

    def _published(self) -> set[int]:
        state = self._maps.state
        policies = words(state.policies)
        columns = (policies[word::_POLICY_WORDS] for word in range(POLICY_PLACES))
        return set(words(state.tables)).union(words(state.ranges), *columns) - {NOWHERE}

    def _find_gaps(self) -> list[range]:
        places = self._published() | self._staged
        taken = [(place, place + _units(self.header(place))) for place in places]
        borders = [(n * _UNITS_A_CHUNK,) * 2 for n in range(1, len(self._maps.chunks) + 1)]
        gaps, start = [], NOWHERE + 1
        for begin, end in sorted(taken + borders):
            if begin > start:
                gaps.append(range(start, begin))
            start = end
        return gaps


def _units(header: layout.Table) -> int:
    size: int = HEADER_BYTES + 4 * header.members + header.slot_bytes * header.slots
    return -(-size // layout.TABLE_ALIGNMENT)
