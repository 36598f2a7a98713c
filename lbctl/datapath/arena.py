"""Finds room in the arena. What is put there is written once, then published by one store."""

import ctypes as c
from collections.abc import Callable
from typing import Any

from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.errors import LbctlError
from lbctl.placement.spans import Spans

NOWHERE = 0
HEADER_BYTES = c.sizeof(layout.Table)
POLICY_OFFSETS = layout.Policy.server_id_bytes.offset // 4
_POLICY_WORDS = c.sizeof(layout.Policy) // 4
_UNITS_A_CHUNK = layout.CHUNK_BYTES // layout.TABLE_ALIGNMENT


def words(part: Any) -> memoryview:
    return memoryview(part).cast("B").cast("I")


def framed(digest: int, content: bytes, seed: int = 0) -> bytes:
    """Puts the content under the header that all in the arena but a Maglev table have."""
    content += bytes(-len(content) % 4)
    return bytes(layout.Table(seed, digest, 0, len(content) // 4)) + content


class Arena:
    """Offsets are in units of TABLE_ALIGNMENT, counted across the chunks."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._staged: set[int] = set()
        self._has_garbage = False
        self._gaps = self._find_gaps()

    def stage(self, current: int, digest: int, make: Callable[[], bytes]) -> int:
        """Returns `current` if it has this digest, or else an offset that no packet sees yet."""
        if current and self.header(current).digest == digest:
            return current
        if len(content := make()) > layout.CHUNK_BYTES:
            raise LbctlError("the prefixes and ranges have too many combinations; use fewer")
        offset = self._allocate(-(-len(content) // layout.TABLE_ALIGNMENT))
        self.at(offset)[: len(content)] = content
        self._staged.add(offset)
        return offset

    def stage_spans(self, current: int, spans: Spans) -> int:
        return self.stage(current, spans.digest, lambda: framed(spans.digest, spans.content))

    def publish(self, offsets: memoryview, index: int, offset: int) -> None:
        self._has_garbage |= offsets[index] not in (NOWHERE, offset)
        offsets[index] = offset
        self._staged.discard(offset)

    def at(self, offset: int) -> memoryview:
        chunk, unit = divmod(offset, _UNITS_A_CHUNK)
        return memoryview(self._maps.chunks[chunk].memory)[unit * layout.TABLE_ALIGNMENT :]

    def header(self, offset: int) -> layout.Table:
        return layout.Table.from_buffer_copy(self.at(offset))

    def content(self, offset: int) -> bytes:
        return bytes(self.at(offset)[HEADER_BYTES : HEADER_BYTES + 4 * self.header(offset).members])

    def reclaim_if_short(self) -> None:
        """For idle moments, so that the next change need not wait for space."""
        if max(map(len, self._gaps), default=0) < _UNITS_A_CHUNK // 2:
            self._reclaim()

    def shrink(self) -> None:
        """Gives chunks back to the kernel while what the last one holds fits in the others, with a
        chunk's room to spare for the next change."""
        self._reclaim()
        count = len(self._maps.chunks)
        keep = count - max(0, sum(map(len, self._gaps)) // _UNITS_A_CHUNK - 1)
        border = keep * _UNITS_A_CHUNK
        if keep == count:
            return
        self._gaps = [gap for gap in self._gaps if gap.start < border]
        for offsets in self._holders():
            for index, offset in enumerate(offsets):
                if offset >= border and (new := self._take(units := _units(self.header(offset)))):
                    size = units * layout.TABLE_ALIGNMENT
                    self.at(new)[:size] = self.at(offset)[:size]
                    self.publish(offsets, index, new)
        self._maps.wait_for_packets()
        needed = max(keep, max(self._published(), default=0) // _UNITS_A_CHUNK + 1)
        while len(self._maps.chunks) > needed:
            self._maps.drop_last_chunk()
        self._gaps, self._has_garbage = self._find_gaps(), False

    def _reclaim(self) -> None:
        """Frees the space of what was replaced, once no packet can be reading it."""
        if self._has_garbage:
            self._maps.wait_for_packets()
            self._gaps, self._has_garbage = self._find_gaps(), False

    def _allocate(self, units: int) -> int:
        while not (offset := self._take(units)):
            if self._has_garbage:
                self._reclaim()
            else:
                self._maps.add_chunk()
                end = len(self._maps.chunks) * _UNITS_A_CHUNK
                self._gaps.append(range(end - _UNITS_A_CHUNK, end))
        return offset

    def _take(self, units: int) -> int:
        for index, gap in enumerate(self._gaps):
            if len(gap) >= units:
                self._gaps[index] = gap[units:]
                return gap.start
        return NOWHERE

    def _holders(self) -> list[memoryview]:
        """All the words that may hold an offset."""
        state = self._maps.state
        policies = words(state.policies)
        columns = (policies[word::_POLICY_WORDS] for word in range(POLICY_OFFSETS))
        return [words(state.tables), words(state.ranges), *columns]

    def _published(self) -> set[int]:
        return set[int]().union(*self._holders()) - {NOWHERE}

    def _find_gaps(self) -> list[range]:
        offsets = self._published() | self._staged
        taken = [(offset, offset + _units(self.header(offset))) for offset in offsets]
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
