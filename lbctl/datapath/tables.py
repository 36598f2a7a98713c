"""Places Maglev tables in the chunks. A table is written once, then published by one store."""

import ctypes as c
import struct
import time
from array import array
from collections.abc import Mapping

from xxhash import xxh64_intdigest

from lbctl.addresses import Address
from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.decide import maglev
from lbctl.decide.plan import ServicePlan

NO_TABLE = 0
_UNITS_A_CHUNK = layout.CHUNK_BYTES // layout.TABLE_ALIGNMENT
_HEADER_BYTES = c.sizeof(layout.Table)


class Tables:
    """Places are in units of TABLE_ALIGNMENT, counted across the chunks."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._published = maps.state.tables
        self._staged: set[int] = set()
        self._has_garbage = False
        self._gaps = self._find_gaps()

    def stage(self, service: int, plan: ServicePlan, member_ids: Mapping[Address, int]) -> int:
        """Returns the place of a table for the plan, which no packet sees yet."""
        weights = plan.weights()
        digest = _digest(plan, weights, member_ids)
        if (current := self._published[service]) and self._header(current).digest == digest:
            return int(current)
        if (table := maglev.build(weights, plan.hash_seed, plan.table_size)) is None:
            return NO_TABLE
        header = layout.Table(plan.hash_seed, digest, plan.table_size, len(table.backends))
        ids = array("I", (member_ids[address] for address in table.backends))
        content = bytes(header) + ids.tobytes() + table.slots.tobytes()
        place = self._allocate(_units(header))
        chunk, offset = self._locate(place)
        chunk[offset : offset + len(content)] = content
        self._staged.add(place)
        return place

    def publish(self, service: int, place: int) -> None:
        if self._published[service] not in (NO_TABLE, place):
            self._has_garbage = True
            self._maps.state.changed_at[service] = time.monotonic_ns()  # see bpf/flood.h
        self._published[service] = place
        self._staged.discard(place)

    def lookup(self, service: int, slot: int) -> int | None:
        """The member ID in a slot of the service's published table."""
        if not (place := self._published[service]):
            return None
        chunk, offset = self._locate(place)
        ids = offset + _HEADER_BYTES
        (index,) = struct.unpack_from("H", chunk, ids + 4 * self._header(place).members + 2 * slot)
        return int(struct.unpack_from("I", chunk, ids + 4 * index)[0])

    def reclaim_if_short(self) -> None:
        """For idle moments, so that the next change need not wait for space."""
        if max(map(len, self._gaps), default=0) < _UNITS_A_CHUNK // 2:
            self._reclaim()

    def _reclaim(self) -> None:
        """Frees the space of replaced tables, once no packet can be reading them."""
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

    def _find_gaps(self) -> list[range]:
        places = {place for place in self._published if place} | self._staged
        taken = [(place, place + _units(self._header(place))) for place in places]
        borders = [(n * _UNITS_A_CHUNK,) * 2 for n in range(1, len(self._maps.chunks) + 1)]
        gaps, start = [], NO_TABLE + 1
        for begin, end in sorted(taken + borders):
            if begin > start:
                gaps.append(range(start, begin))
            start = end
        return gaps

    def _locate(self, place: int) -> tuple[memoryview, int]:
        chunk, unit = divmod(place, _UNITS_A_CHUNK)
        return memoryview(self._maps.chunks[chunk].memory), unit * layout.TABLE_ALIGNMENT

    def _header(self, place: int) -> layout.Table:
        return layout.Table.from_buffer_copy(*self._locate(place))


def _units(header: layout.Table) -> int:
    size: int = _HEADER_BYTES + 4 * header.members + 2 * header.slots
    return -(-size // layout.TABLE_ALIGNMENT)


def _digest(plan: ServicePlan, weights: Mapping[Address, int], ids: Mapping[Address, int]) -> int:
    """An ID stands for its address: it is not reused while a table names it."""
    pairs = sorted(ids[address] << 32 | weight for address, weight in weights.items())
    return xxh64_intdigest(array("Q", [plan.table_size, *pairs]).tobytes(), plan.hash_seed)
