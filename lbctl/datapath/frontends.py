"""Builds the index that bpf/frontends.h searches. There are two, and packets use one at a time."""

import ctypes as c
import struct
from collections.abc import Iterator, Mapping

from lbctl.addresses import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Address, pad, unpad
from lbctl.datapath import layout
from lbctl.datapath.maps import Maps
from lbctl.decide.plan import Frontend
from lbctl.errors import LbctlError

_HALF = layout.FRONTEND_SLOTS // 2
_SLOT = struct.Struct("16sII8x")
_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15


class FrontendIndex:
    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._slots = memoryview(maps.state.frontends).cast("B")
        self.services: Mapping[Frontend, int] = dict(self._read())

    def stage(self, services: Mapping[Frontend, int]) -> int:
        """Fills the spare index, and returns the word that would switch to it."""
        active: int = self._maps.state.settings.frontend_index
        if services == self.services:
            return active
        entries = {
            (vip, _selector(vip, 0, 0)): service for (vip, _, _), service in services.items()
        }
        for (vip, protocol, port), service in services.items():
            entries[vip, _selector(vip, PROTOCOL_NUMBERS[protocol], port)] = service
        # Sparse, so that the first probe nearly always decides.
        size = min(_HALF // 2, max(1024, 1 << (8 * len(entries)).bit_length()))
        content = _lay_out(entries, size)
        first = 0 if active & _HALF else _HALF
        self._maps.wait_for_packets()  # the last switch may have been moments ago
        self._slots[first * _SLOT.size : first * _SLOT.size + len(content)] = content
        return (size - 1) << 32 | first

    def publish(self, services: Mapping[Frontend, int], word: int) -> None:
        self._maps.state.settings.frontend_index = word
        self.services = services

    def _read(self) -> Iterator[tuple[Frontend, int]]:
        mask, first = divmod(self._maps.state.settings.frontend_index, 1 << 32)
        end = first + mask + layout.FRONTEND_PROBES if mask else first
        slots = self._slots[first * _SLOT.size : end * _SLOT.size]
        for vip, selector, service in _SLOT.iter_unpack(slots):
            port, protocol, version = struct.unpack("!HBB", c.c_uint32(selector))
            if protocol:
                yield Frontend(unpad(vip, version == 6), PROTOCOL_NAMES[protocol], port), service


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
