"""Writes the three kinds of pcapng block that a capture needs."""

import struct

_SECTION, _INTERFACE, _PACKET = 0x0A0D0D0A, 1, 6
_BYTE_ORDER_MAGIC, _ETHERNET = 0x1A2B3C4D, 1
_COMMENT, _INTERFACE_NAME, _RESOLUTION = 1, 2, 9
_END_OF_OPTIONS = bytes(4)


def header(interface: str, snap_length: int) -> bytes:
    section = _block(_SECTION, struct.pack("<IHHq", _BYTE_ORDER_MAGIC, 1, 0, -1))
    options = _option(_INTERFACE_NAME, interface.encode()) + _option(_RESOLUTION, b"\x09")
    description = struct.pack("<HHI", _ETHERNET, 0, snap_length) + options + _END_OF_OPTIONS
    return section + _block(_INTERFACE, description)


def packet(nanoseconds: int, frame: bytes, length: int, comment: str) -> bytes:
    fields = struct.pack("<5I", 0, *divmod(nanoseconds, 1 << 32), len(frame), length)
    options = _option(_COMMENT, comment.encode()) + _END_OF_OPTIONS
    return _block(_PACKET, fields + _padded(frame) + options)


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % 4)


def _option(code: int, value: bytes) -> bytes:
    return struct.pack("<HH", code, len(value)) + _padded(value)


def _block(kind: int, body: bytes) -> bytes:
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + length + body + length
