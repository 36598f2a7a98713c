"""Probes, and the packets that carry them."""

import struct
from socket import (
    IPPROTO_ICMP,
    IPPROTO_ICMPV6,
    IPPROTO_IPIP,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    IPPROTO_UDP,
)
from typing import Literal, NamedTuple

from lbctl.addresses import Address
from lbctl.datapath.hop import HEADER_BYTES

SYN, RESET, ACK = 0x02, 0x04, 0x10
ICMP = {4: IPPROTO_ICMP, 6: IPPROTO_ICMPV6}
TUNNEL = {4: IPPROTO_IPIP, 6: IPPROTO_IPV6}  # by the family of the packet inside
_ECHO_REQUEST = {4: 8, 6: 128}
_DONT_FRAGMENT = 0x4000
_HOP_LIMIT = 64
_WINDOW = 1024


class Exit(NamedTuple):
    device: str
    mac: bytes


class Tunnel(NamedTuple):
    source: Address
    backend: Address


class Probe(NamedTuple):
    exit: Exit
    kind: Literal["ping", "tcp", "udp"]
    source: Address
    destination: Address
    port: int = 0
    tunnel: Tunnel | None = None
    size: int = 0  # of the outer packet, if it is to be padded


def question(probe: Probe, own_port: int, token: int) -> bytes:
    """The answer, or an error that quotes the question, gives the token back."""
    if probe.kind == "tcp":
        return _segment(probe, own_port, token, SYN)
    if probe.kind == "udp":
        datagram = struct.pack("!HHH2xI", own_port, probe.port, 12, token)
        return _packet(probe, IPPROTO_UDP, datagram, checksum_at=6)
    version = probe.destination.version
    echo = struct.pack("!B3xI", _ECHO_REQUEST[version], token)
    return _packet(probe, ICMP[version], echo, checksum_at=2)


def reset(probe: Probe, own_port: int, token: int) -> bytes:
    """Ends the half-open connection that a question made."""
    return _segment(probe._replace(size=0), own_port, token + 1, RESET)


def transport_checksum(source: Address, destination: Address, protocol: int, body: bytes) -> int:
    """Zero for a body that already has the right one."""
    if protocol == IPPROTO_ICMP:
        return _checksum(body)
    pseudo_header = source.packed + destination.packed + struct.pack("!HH", protocol, len(body))
    return _checksum(pseudo_header + body)


def _segment(probe: Probe, own_port: int, sequence: int, flags: int) -> bytes:
    segment = struct.pack("!HHI4xBBH4x", own_port, probe.port, sequence, 5 << 4, flags, _WINDOW)
    return _packet(probe, IPPROTO_TCP, segment, checksum_at=16)


def _packet(probe: Probe, protocol: int, body: bytes, checksum_at: int) -> bytes:
    checksum = transport_checksum(probe.source, probe.destination, protocol, body)
    if protocol == IPPROTO_UDP:
        checksum = checksum or 0xFFFF
    inner = _ip(probe.source, probe.destination, protocol, _with(body, checksum_at, checksum))
    if probe.tunnel is None:
        return inner
    # The padding follows the inner packet, so the answer stays small and the size is tested in
    # one direction only.
    padded = inner.ljust(probe.size - HEADER_BYTES[probe.tunnel.backend.version], b"\0")
    return _ip(*probe.tunnel, TUNNEL[probe.destination.version], padded)


def _ip(source: Address, destination: Address, protocol: int, body: bytes) -> bytes:
    addresses = source.packed + destination.packed
    if destination.version == 6:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, _HOP_LIMIT) + addresses + body
    length = HEADER_BYTES[4] + len(body)
    header = struct.pack("!BxH2xHBB2x", 0x45, length, _DONT_FRAGMENT, _HOP_LIMIT, protocol)
    return _with(header + addresses, 10, _checksum(header + addresses)) + body


def _with(data: bytes, offset: int, checksum: int) -> bytes:
    return data[:offset] + checksum.to_bytes(2) + data[offset + 2 :]


def _checksum(data: bytes) -> int:
    return -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
