"""Builds the frames that go in, and those that must come out."""

import socket
import struct

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether
from scapy.packet import Raw

OWN_MAC, GATEWAY_MAC, ROUTER_MAC = "02:00:00:00:00:aa", "02:00:00:00:00:bb", "02:00:00:00:00:cc"
CLIENT = {4: "198.51.100.7", 6: "2001:db8:c::7"}
VIP = {4: "203.0.113.10", 6: "2001:db8:f::10"}
SOURCE = {4: "192.0.2.11", 6: "2001:db8:a::11"}
BACKEND = {4: "10.0.1.11", 6: "2001:db8:b::11"}
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10


def packed(address):
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def ip(version, /, src=None, dst=None, **fields):
    addresses = {"src": src or CLIENT[version], "dst": dst or VIP[version]}
    return (
        IPv6(**addresses, **fields) if version == 6 else IP(**addresses, **{"flags": "DF"} | fields)
    )


def tcp(port=80, **fields):
    return TCP(**{"sport": 40000, "dport": port, "flags": "S"} | fields)


def udp(port=53, **fields):
    return UDP(sport=40000, dport=port, **fields)


def sized(packet, length):
    return packet / Raw(bytes(n % 251 for n in range(length - len(packet))))


def arriving(packet, *tags, **macs):
    frame = Ether(**{"src": ROUTER_MAC, "dst": OWN_MAC} | macs)
    for tag in tags:
        frame /= tag
    return bytes(frame / packet)


def answering(packet, *tags):
    return arriving(packet, *tags, src=OWN_MAC, dst=ROUTER_MAC)


def entropy(client, client_port, port):
    low, high = struct.unpack("QQ", packed(client).ljust(16, b"\0"))
    ports = int.from_bytes(struct.pack("!HH", client_port, port), "little")
    return ((low ^ high) ^ (low ^ high) >> 32 ^ ports << 32) * 0x9E3779B97F4A7C15 % 2**64 >> 32


def tunnelled(inner, backend, flow=None, vlan=0, source=None, shim=(None, b""), marked=False):
    """`flow` is the client's address and the two ports, where `inner` does not show them.
    `shim` is a protocol, and the bytes between the two IP headers."""
    version = 6 if ":" in backend else 4
    protocol, traffic_class = (41, inner.tc) if isinstance(inner, IPv6) else (4, inner.tos)
    protocol = shim[0] or protocol
    ends = {"src": source or SOURCE[version], "dst": backend}
    if version == 6:
        label = entropy(*(flow or (inner.src, inner.sport, inner.dport))) & 0x7FFFF | marked << 19
        outer = IPv6(**ends, nh=protocol, tc=traffic_class, fl=label, hlim=64)
    else:
        outer = IP(
            **ends, proto=protocol, tos=traffic_class, id=0x1BC7 * marked, flags="DF", ttl=64
        )
    tags = [Dot1Q(vlan=vlan)] if vlan else []
    return arriving(outer / Raw(shim[1] + bytes(inner)), *tags, src=OWN_MAC, dst=GATEWAY_MAC)


def over_udp(inner, header=b"", flow=None):
    port = 0xC000 | entropy(*(flow or (inner.src, inner.sport, inner.dport))) >> 18
    return 17, struct.pack("!HHHH", port, 6080, 8 + len(header) + len(inner), 0) + header


def over_gre(inner):
    return 47, b"\0\0\x86\xdd" if isinstance(inner, IPv6) else b"\0\0\x08\0"


def chance(addresses, wide=False, tried=0):
    spelled = (f"::ffff:{each}" if wide and ":" not in each else each for each in addresses)
    return bytes([0x81, 16 if wide else 4, len(addresses), tried]) + b"".join(map(packed, spelled))


def quick(client, client_port, flags=ACK, vip=None, port=80, protocol=6, sequence=0, data=b""):
    """A frame without checksums, a thousand times sooner than scapy makes one."""
    source = packed(client)
    addresses = source + packed(vip or VIP[4 if len(source) == 4 else 6])
    if protocol == 6:
        transport = struct.pack("!HHI4xBB6x", client_port, port, sequence % 2**32, 0x50, flags)
    else:
        transport = struct.pack("!HHH14x", client_port, port, 20)
    if len(source) == 4:
        header = b"\x08\x00" + struct.pack(
            "!BxHxxHBBxx", 0x45, 40 + len(data), 0x4000, 64, protocol
        )
    else:
        header = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, 20 + len(data), protocol, 64)
    return b"\2" * 12 + header + addresses + transport + data


def numbered(number, flags=ACK, version=4, **fields):
    """A frame of the flow with that number."""
    low = f"{number >> 16 & 255}.{number >> 8 & 255}.{number & 255}"
    client = f"100.{low}" if version == 4 else f"2001:db8:c::100.{low}"
    return quick(client, 1024 + number % 50_000, flags, **fields)


def destination_of(frame):
    if frame[12:14] == b"\x08\x00":
        return socket.inet_ntop(socket.AF_INET, frame[30:34])
    return socket.inet_ntop(socket.AF_INET6, frame[38:54])
