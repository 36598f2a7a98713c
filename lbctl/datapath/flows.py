"""One family's connection table, read in place by native/flows.c."""

import ctypes as c
import struct
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lbctl import native
from lbctl.addresses import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Flow, Protocol, pad
from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.kernel import bpf
from lbctl.kernel.bpf import Map

MIN_BUCKETS = 64
_FLOWS_A_BUCKET = 2  # of four entries: the slack is what keeps collisions from evicting flows
_BUCKETS_A_BATCH = 4096
_ROW = struct.Struct("16s16s4sB?2xIHH")
_STATES = [state.name.lower() for state in layout.FlowState]

Clock = Callable[[], int]


class Entry(NamedTuple):
    """Addresses stay packed, since there may be millions."""

    protocol: Protocol
    client: bytes
    vip: bytes
    client_port: int
    port: int
    member: int
    state: str
    idle_seconds: int


def buckets_for(capacity: int) -> int:
    return max(MIN_BUCKETS, 1 << (-(-capacity // _FLOWS_A_BUCKET) - 1).bit_length())


class FlowTable:
    def __init__(self, maps: Maps, version: int, table: Map) -> None:
        self._maps, self.version, self.map = maps, version, table
        self.buckets = table.shape.entries
        self.capacity = self.buckets * _FLOWS_A_BUCKET

    @classmethod
    def pinned(cls, maps: Maps, version: int) -> "FlowTable | None":
        table = Map.pinned(maps.directory / f"flows{version}")
        return cls(maps, version, table) if table else None

    @classmethod
    def create(cls, maps: Maps, version: int, buckets: int) -> "FlowTable":
        shape = bpf.array_of(layout.Bucket6 if version == 6 else layout.Bucket, buckets)
        return cls(maps, version, Map.create(f"flows{version}", shape))

    def pin(self) -> None:
        self.map.pin(self._maps.directory / f"flows{self.version}")

    def find(self, flow: Flow, clock: Clock) -> Entry | None:
        ports = struct.pack("!HH", flow.client_port, flow.port)
        key = pad(flow.client), pad(flow.vip), ports, PROTOCOL_NUMBERS[flow.protocol]
        row = layout.FlowRow.from_buffer_copy(_ROW.pack(*key, self.version == 6, 0, 0, 0))
        found = native.library().flows_find(self._view(clock), c.byref(row))
        return next(_entries(bytes(row))) if found else None

    def entries(self, clock: Clock) -> Iterator[Iterator[Entry]]:
        """The live flows, a bounded batch at a time."""
        rows = (layout.FlowRow * (_BUCKETS_A_BATCH * layout.WAYS))()
        for first, count in self._batches():
            found = native.library().flows_list(self._view(clock), first, count, rows)
            yield _entries(c.string_at(rows, found * _ROW.size))

    def sweep(self, clock: Clock, per_member: "array[int]") -> int:
        """Clears what is dead, adds up each member's open flows, and returns the entries left."""
        tally = c.c_void_p(per_member.buffer_info()[0])
        sweep = native.library().flows_sweep
        return sum(sweep(self._view(clock), *batch, tally) for batch in self._batches())

    def copy_to(self, other: "FlowTable", clock: Clock) -> None:
        for batch in self._batches():
            native.library().flows_copy(self._view(clock), *batch, other._view(clock))

    def _batches(self) -> Iterator[tuple[int, int]]:
        """Short, because an entry stamped two ticks after the clock was read looks ancient."""
        count = min(self.buckets, _BUCKETS_A_BATCH)
        return ((first, count) for first in range(0, self.buckets, count))

    def _view(self, clock: Clock) -> object:
        state, mask = c.addressof(self._maps.state), self.buckets - 1
        return c.byref(layout.FlowView(state, self.map.address, mask, clock(), self.version == 6))


def _entries(rows: bytes) -> Iterator[Entry]:
    for client, vip, ports, protocol, ipv6, member, state, idle in _ROW.iter_unpack(rows):
        ends = (client, vip) if ipv6 else (client[:4], vip[:4])
        client_port, port = divmod(int.from_bytes(ports), 1 << 16)
        seconds = idle * layout.TICK_SECONDS
        yield Entry(
            PROTOCOL_NAMES[protocol], *ends, client_port, port, member, _STATES[state], seconds
        )
