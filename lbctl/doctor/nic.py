"""Asks a network driver what `ethtool` would."""

import ctypes
import fcntl
import re
import socket
import struct
from typing import NamedTuple

_ETHTOOL = 0x8946
_GET_DRIVER, _GET_STRINGS, _GET_STATISTICS, _GET_FLAGS = 0x03, 0x1B, 0x1D, 0x25
_STATISTICS_NAMES = 1
_DRIVER_BYTES, _COUNT_AT, _NAME_BYTES = 196, 180, 32
_SPARE_BYTES = 1 << 16  # the kernel writes all it has, though queues were added since we counted
_LRO = 1 << 15
# Drivers name these as they like: xdp_tx_errors, rx_xdp_tx_err, xdp_tx_drops, xdp_tx_full.
_XDP_TX_FAILURE = re.compile(r"xdp_?tx.*(err|drop|fail|full)|tx_xdp.*(err|drop|fail|full)")


class Nic(NamedTuple):
    driver: str = ""
    lro: bool = False
    xdp_tx_failures: int = 0


def read(name: str) -> Nic:
    driver = _ask(name, struct.pack("I", _GET_DRIVER), _DRIVER_BYTES)
    (flags,) = struct.unpack_from("4xI", _ask(name, struct.pack("I", _GET_FLAGS), 8))
    statistics = _statistics(name, *struct.unpack_from("I", driver, _COUNT_AT))
    failures = sum(value for key, value in statistics.items() if _XDP_TX_FAILURE.search(key))
    return Nic(_text(driver[4:36]), bool(flags & _LRO), failures)


def _statistics(name: str, count: int) -> dict[str, int]:
    request = struct.pack("III", _GET_STRINGS, _STATISTICS_NAMES, count)
    names = _ask(name, request, 12 + count * _NAME_BYTES)[12:]
    values = _ask(name, struct.pack("II", _GET_STATISTICS, count), 8 + 8 * count)[8:]
    keys = (_text(names[at : at + _NAME_BYTES]) for at in range(0, len(names), _NAME_BYTES))
    return dict(zip(keys, struct.unpack(f"{count}Q", values), strict=True))


def _ask(name: str, request: bytes, size: int) -> bytes:
    """Zeros, if the driver does not know the question."""
    answer = ctypes.create_string_buffer(request, size + _SPARE_BYTES)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as door:
        try:
            argument = struct.pack("16sP16x", name.encode(), ctypes.addressof(answer))
            fcntl.ioctl(door, _ETHTOOL, argument)
        except OSError:
            return bytes(size)
    return answer.raw[:size]


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
