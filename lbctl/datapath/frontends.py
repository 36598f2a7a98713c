"""Builds the index that bpf/balancer/frontends.h searches. Of the two, one is in use."""

import ctypes as c
import struct
from collections.abc import Iterator, Mapping

from xxhash import xxh64_intdigest

from lbctl.addresses import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Address, pad, unpad
from lbctl.datapath import layout
from lbctl.datapath.arena import NOWHERE, Arena, framed, words
from lbctl.datapath.maps import Maps
from lbctl.errors import LbctlError
from lbctl.packing import packer
from lbctl.placement import matching
from lbctl.placement.matching import Frontend

_HALF = layout.FRONTEND_SLOTS // 2
_SLOT = packer(layout.Frontend, "vip selector service")
# Only the daemon reads these: a VIP, a selector, more ports, host bits and a service.
_RANGE = struct.Struct("16sIHHI")
_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15


class FrontendIndex:
    def __init__(self, maps: Maps, arena: Arena) -> None:
        self._maps, self._arena = maps, arena
        self._slots = memoryview(maps.state.frontends).cast("B")
        self.services: Mapping[Frontend, int] = dict(self._read())

    def stage(self, services: Mapping[Frontend, int]) -> int:
        """Fills the spare index, and returns the word that would switch to it."""
        active: int = self._maps.state.settings.frontend_index
        if services == self.services:
            return active
        exact = {frontend: service for frontend, service in services.items() if frontend.exact}
        entries = {(f.vip, _selector(f.vip, 0, 0)): service for f, service in exact.items()}
        entries |= {(f.vip, _selector_of(f)): service for f, service in exact.items()}
        # Sparse, so that the first probe nearly always decides.
        size = min(_HALF // 2, max(1024, 1 << (8 * len(entries)).bit_length()))
        content = _lay_out(entries, size)
        first = 0 if active & _HALF else _HALF
        self._maps.wait_for_packets()  # the last switch may have been moments ago
        self._slots[first * _SLOT.size : first * _SLOT.size + len(content)] = content
        self._fill_ranges(first // _HALF, {f: n for f, n in services.items() if not f.exact})
        return (size - 1) << 32 | first

    def publish(self, services: Mapping[Frontend, int], word: int) -> None:
        self._maps.state.settings.frontend_index = word
        self.services = services

    def _fill_ranges(self, half: int, services: Mapping[Frontend, int]) -> None:
        offsets = [NOWHERE] * 4
        if services:
            source = b"".join(
                _RANGE.pack(pad(f.vip), _selector_of(f), f.more_ports, f.host_bits, service)
                for f, service in services.items()
            )
            digest = xxh64_intdigest(source)
            offsets = [self._arena.stage_spans(NOWHERE, each) for each in matching.ranges(services)]
            offsets.append(self._arena.stage(NOWHERE, digest, lambda: framed(digest, source)))
        for index, offset in enumerate(offsets):
            self._arena.publish(words(self._maps.state.ranges[half]), index, offset)

    def _read(self) -> Iterator[tuple[Frontend, int]]:
        mask, first = divmod(self._maps.state.settings.frontend_index, 1 << 32)
        end = first + mask + layout.FRONTEND_PROBES if mask else first
        slots = self._slots[first * _SLOT.size : end * _SLOT.size]
        for vip, selector, service in _SLOT.iter_unpack(slots):
            if selector >> 16 & 0xFF:  # the protocol
                yield _frontend(vip, selector), service
        if source := self._maps.state.ranges[first // _HALF].source:
            for *key, service in _RANGE.iter_unpack(self._arena.content(source)):
                yield _frontend(*key), service


def _frontend(vip: bytes, selector: int, *extent: int) -> Frontend:
    port, protocol, version = struct.unpack("!HBB", c.c_uint32(selector))
    return Frontend(unpad(vip, version == 6), PROTOCOL_NAMES[protocol], port, *extent)


def _selector_of(frontend: Frontend) -> int:
    return _selector(frontend.vip, PROTOCOL_NUMBERS[frontend.protocol], frontend.port)


def _selector(vip: Address, protocol: int, port: int) -> int:
    return int.from_bytes(struct.pack("!HBB", port, protocol, vip.version), "little")


def _hash(vip: Address, selector: int) -> int:
    low, high = struct.unpack("QQ", pad(vip))
    key = (int.from_bytes(pad(vip)[12:]) + high * _ODD + low) & _WORD
    mixed: int = (key ^ key >> 32 ^ selector << 32) * _ODD & _WORD
    return ((mixed ^ mixed >> 32) * _ODD & _WORD) >> 32


def _lay_out(entries: Mapping[tuple[Address, int], int], size: int) -> bytearray:
    """Placing entries in the order of their home slots keeps the longest probe shortest."""
    content = bytearray((size + layout.FRONTEND_PROBES) * _SLOT.size)
    rows = sorted(
        (_hash(vip, selector) % size, pad(vip), selector, service)
        for (vip, selector), service in entries.items()
    )
    slot = -1
    for home, *fields in rows:
        slot = max(home, slot + 1)
        if slot - home >= layout.FRONTEND_PROBES:
            raise LbctlError("the VIPs and ports do not fit the index; remove or change one")
        _SLOT.pack_into(content, slot * _SLOT.size, *fields)
    return content
