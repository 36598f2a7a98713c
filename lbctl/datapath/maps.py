"""The balancer's pinned maps: adopted if they are there, and created if not."""

import ctypes as c
import secrets
import struct
from pathlib import Path

from lbctl.datapath import layout
from lbctl.errors import LbctlError
from lbctl.kernel import bpf
from lbctl.kernel.bpf import Map, MapType, Shape

_CHUNK = bpf.array_of(layout.Chunk)
_DATAGRAMS = Shape(MapType.LRU_HASH, 40, 24, 16384)
_MTU_REPORTS = Shape(MapType.RINGBUF, 0, 0, 1 << 16)
_CAPTURES = Shape(MapType.RINGBUF, 0, 0, 1 << 21)


class Maps:
    """All but the connection tables, whose sizes can change."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._state = self._open_state()
        self.state = layout.State.from_buffer(self._state.memory)
        self.counters = self._open("counters", bpf.array_of(layout.Counters, bpf.possible_cpus()))
        self.datagrams = self._open("datagrams", _DATAGRAMS)
        self.mtu_reports = self._open("mtu_reports", _MTU_REPORTS)
        self.captures = self._open("captures", _CAPTURES)
        self.chunks = [self._open("chunk0", _CHUNK)]
        self._chunk_index = self._open(
            "chunks", Shape(MapType.ARRAY_OF_MAPS, 4, 4, layout.CHUNKS), inner=self.chunks[0]
        )
        while chunk := Map.pinned(directory / f"chunk{len(self.chunks)}"):
            self.chunks.append(chunk)
        self.wait_for_packets()  # which also indexes the first chunk of a new set

    def by_name(self) -> dict[str, Map]:
        """As the programs know them."""
        return {
            ".bss": self._state,
            "counters": self.counters,
            "chunks": self._chunk_index,
            "datagrams": self.datagrams,
            "mtu_reports": self.mtu_reports,
            "captures": self.captures,
        }

    def add_chunk(self) -> None:
        if (index := len(self.chunks)) == layout.CHUNKS:
            raise LbctlError("the tables need more than 4 GiB; lower the services' table_size")
        chunk = Map.create(f"chunk{index}", _CHUNK)
        self._index_chunk(index, chunk)
        chunk.pin(self.directory / f"chunk{index}")
        self.chunks.append(chunk)

    def wait_for_packets(self) -> None:
        """Returns once every packet that was in the program has left it.

        The kernel waits for that, an RCU grace period, after any update of a map of maps.
        """
        self._index_chunk(0, self.chunks[0])

    def _index_chunk(self, index: int, chunk: Map) -> None:
        self._chunk_index.put(struct.pack("I", index), struct.pack("I", chunk.fd))

    def _open(self, name: str, shape: Shape, inner: Map | None = None) -> Map:
        if (found := Map.pinned(self.directory / name)) is None:
            found = Map.create(name, shape, inner)
            found.pin(self.directory / name)
        return found

    def _open_state(self) -> Map:
        path = self.directory / "state"
        if (found := Map.pinned(path)) is None:
            found = Map.create("state", bpf.array_of(layout.State))
            state = layout.State.from_buffer(found.memory)
            state.layout_version = layout.LAYOUT_VERSION
            state.secret[:] = [secrets.randbits(64) | 1 for _ in state.secret]
            state.settings.handover_cookie = secrets.randbits(64)
            found.pin(path)
        version = c.c_uint64.from_buffer(found.memory).value
        if version != layout.LAYOUT_VERSION or found.shape != bpf.array_of(layout.State):
            raise LbctlError(
                f"the maps in {self.directory} have layout {version}, and this release knows "
                f"layout {layout.LAYOUT_VERSION}; they still forward. Run the release that made "
                "them, or start afresh with: lbctl detach"
            )
        return found
