"""One family's connection table, read in place by native/flows.c."""

import ctypes as c
import mmap
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lbctl import libc, native
from lbctl.addresses import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Flow, Protocol, pad
from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.kernel import bpf
from lbctl.kernel.bpf import Map
from lbctl.packing import packer

MIN_BUCKETS = 64
_FLOWS_A_BUCKET = 2  # of four entries: the slack is what keeps collisions from evicting flows
_BUCKETS_A_BATCH = 1024
_ROW = packer(layout.FlowRow, "client vip ports protocol ipv6 member state idle_ticks")
_STATES = [state.name.lower() for state in layout.FlowState]

_CLOCK_GETTIME = c.cast(libc.LIBRARY.clock_gettime, c.c_void_p)
_JIFFY_NANOSECONDS = 10_000_000  # at the most
_PROMPT_NANOSECONDS = 200_000_000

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
    def __init__(
        self, maps: Maps, version: int, table: Map, layout_version: int = layout.FLOWS_VERSION
    ) -> None:
        """`version` is IP's. A table of an earlier `layout_version` can only be copied from."""
        self._maps, self.version, self.map = maps, version, table
        self.layout_version = layout_version
        self.buckets = table.shape.entries
        self.capacity = self.buckets * _FLOWS_A_BUCKET

    @classmethod
    def pinned(cls, maps: Maps, version: int) -> "FlowTable | None":
        """The oldest layout first: it is there only if an earlier release ran last."""
        for layout_version in range(1, layout.FLOWS_VERSION + 1):
            if table := Map.pinned(_pin_path(maps, version, layout_version)):
                return cls(maps, version, table, layout_version)
        return None

    @classmethod
    def create(cls, maps: Maps, version: int, buckets: int) -> "FlowTable":
        shape = bpf.array_of(layout.Bucket6 if version == 6 else layout.Bucket, buckets)
        return cls(maps, version, Map.create(f"flows{version}", shape))

    def pin(self) -> None:
        self.map.pin(_pin_path(self._maps, self.version, layout.FLOWS_VERSION))
        for earlier in range(1, layout.FLOWS_VERSION):
            _pin_path(self._maps, self.version, earlier).unlink(missing_ok=True)

    def find(self, flow: Flow, clock: Clock) -> Entry | None:
        ports = struct.pack("!HH", flow.client_port, flow.port)
        key = pad(flow.client), pad(flow.vip), ports, PROTOCOL_NUMBERS[flow.protocol]
        row = layout.FlowRow.from_buffer_copy(_ROW.pack(*key, self.version == 6, 0, 0, 0))
        found = native.library().flows_find(c.byref(self._view(clock)), c.byref(row))
        return next(_entries(bytes(row))) if found else None

    def entries(self, clock: Clock, open_of: bytes | None = None) -> Iterator[Iterator[Entry]]:
        """The flows, from `batches` runs of buckets in turn. With `open_of`, which has a flag for
        each member ID, only those members' open ones."""
        rows = (layout.FlowRow * (_BUCKETS_A_BATCH * layout.WAYS))()
        view, count = c.byref(self._view(clock)), self.buckets // self.batches
        for first in range(0, self.buckets, count):
            found = native.library().flows_list(view, first, count, open_of, rows)
            yield _entries(c.string_at(rows, found * _ROW.size))

    @property
    def batches(self) -> int:
        return -(-self.buckets // _BUCKETS_A_BATCH)

    def sweep(self, clock: Clock, per_member: "array[int]", survey: layout.Survey | None) -> int:
        """Adds up each member's open flows, and returns the entries held. With a survey to fill,
        it also clears what is dead."""
        view, tally = c.byref(self._view(clock)), c.c_void_p(per_member.buffer_info()[0])
        held: int = native.library().flows_sweep(
            view, 0, self.buckets, tally, survey and c.byref(survey)
        )
        return held

    def copy_to(self, other: "FlowTable", clock: Clock) -> None:
        for is_open in (True, False):
            self._copy(other._view(clock), clock, is_open)

    def overflow(self, buckets: int, clock: Clock) -> int:
        """How many open flows a table of that size would have no room for."""
        with mmap.mmap(-1, buckets * self.map.shape.value_size) as memory:
            trial = self._view(clock)
            trial.buckets = c.addressof(c.c_char.from_buffer(memory))
            trial.mask, trial.version = buckets - 1, layout.FLOWS_VERSION
            return self._copy(trial, clock, is_open=True)

    def _copy(self, to: layout.FlowView, clock: Clock, is_open: bool) -> int:
        view = c.byref(self._view(clock))
        lost: int = native.library().flows_copy(view, 0, self.buckets, c.byref(to), is_open)
        return lost

    def _view(self, clock: Clock) -> layout.FlowView:
        """Pairs the data path's clock with the system's, by which the native code advances it."""
        while True:
            before, tick = time.monotonic_ns(), clock()
            if time.monotonic_ns() - before < _PROMPT_NANOSECONDS:
                break
        return layout.FlowView(
            *(c.addressof(self._maps.state), self.map.address, _CLOCK_GETTIME),
            *(before - 2 * _JIFFY_NANOSECONDS, tick),
            *(self.buckets - 1, self.layout_version, self.version == 6),
        )


def _pin_path(maps: Maps, version: int, layout_version: int) -> Path:
    return maps.directory / (f"flows{version}" + f"_v{layout_version}" * (layout_version > 1))


def _entries(rows: bytes) -> Iterator[Entry]:
    for client, vip, ports, protocol, ipv6, member, state, idle in _ROW.iter_unpack(rows):
        ends = (client, vip) if ipv6 else (client[:4], vip[:4])
        client_port, port = divmod(int.from_bytes(ports), 1 << 16)
        seconds = idle * layout.TICK_SECONDS
        yield Entry(
            PROTOCOL_NAMES[protocol], *ends, client_port, port, member, _STATES[state], seconds
        )
