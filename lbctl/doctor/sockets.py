"""The sockets that probes need, each with a classic BPF filter."""

import contextlib
import ctypes
import socket
import struct
from collections.abc import Sequence

_ALL_PROTOCOLS = 3
_ATTACH_FILTER, _FORCE_RECEIVE_BUFFER = 26, 33
_BUFFER_BYTES = 8 << 20
_LOAD_BYTE, _LOAD_HALF, _AND, _IF_EQUAL, _RETURN = 0x30, 0x28, 0x54, 0x15, 0x06

# The operation, how many to skip if true and if false, and the operand.
Instruction = tuple[int, int, int, int]
_KEEP, _DISCARD = (_RETURN, 0, 0, 0xFFFF), (_RETURN, 0, 0, 0)


def tap(ports: Sequence[int]) -> socket.socket:
    """Sends to a chosen MAC address, as the data path does, and hears ICMP and TCP to `ports`
    before this host's firewall or rp_filter can discard them."""
    opened = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
    ipv4 = _wanted(socket.IPPROTO_ICMP, protocol_at=9, port_at=22, ports=ports)
    ipv6 = _wanted(socket.IPPROTO_ICMPV6, protocol_at=6, port_at=42, ports=ports)
    version = [(_LOAD_BYTE, 0, 0, 0), (_AND, 0, 0, 0xF0), (_IF_EQUAL, 0, len(ipv4), 0x40)]
    _attach(opened, version + ipv4 + ipv6)
    with contextlib.suppress(PermissionError):
        opened.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, _BUFFER_BYTES)
    return opened


def deaf_port(kind: socket.SocketKind) -> socket.socket:
    """Holds a port and discards what comes to it, so that the kernel does not answer replies."""
    both = socket.has_dualstack_ipv6()
    opened = socket.socket(socket.AF_INET6 if both else socket.AF_INET, kind)
    if both:
        opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    _attach(opened, [_DISCARD])
    opened.bind(("", 0))
    if kind == socket.SOCK_STREAM:
        opened.listen()
    return opened


def _wanted(icmp: int, protocol_at: int, port_at: int, ports: Sequence[int]) -> list[Instruction]:
    return [
        (_LOAD_BYTE, 0, 0, protocol_at),
        (_IF_EQUAL, len(ports) + 2, 0, icmp),
        (_LOAD_HALF, 0, 0, port_at),
        *((_IF_EQUAL, len(ports) - index, 0, port) for index, port in enumerate(ports)),
        _DISCARD,
        _KEEP,
    ]


def _attach(opened: socket.socket, program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    option = struct.pack("HP", len(program), ctypes.addressof(code))
    opened.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, option)
