"""Lists of prefixes, which may be too long for an object each."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated

from pydantic import PlainValidator

from lbctl.addresses import Address, Prefix, parse_prefix
from lbctl.placement.spans import BITS, Interval

# Of one service's lists together. Each prefix may take two spans, and these must fit a chunk.
MAX_PREFIXES = {4: 250_000, 6: 104_000}
_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Prefixes:
    """Each is its first address, followed by eight bits that give its number of host bits."""

    ipv4: frozenset[int] = frozenset()
    ipv6: frozenset[int] = frozenset()

    def of(self, version: int) -> frozenset[int]:
        return self.ipv4 if version == 4 else self.ipv6

    def intervals(self, version: int, value: int) -> Iterator[Interval]:
        return ((n >> 8, n >> 8 | (1 << (n & 255)) - 1, value) for n in self.of(version))

    def __and__(self, other: "Prefixes") -> "Prefixes":
        return Prefixes(self.ipv4 & other.ipv4, self.ipv6 & other.ipv6)

    def __len__(self) -> int:
        return len(self.ipv4) + len(self.ipv6)

    def __iter__(self) -> Iterator[Prefix]:
        yield from (IPv4Network((n >> 8, 32 - (n & 255))) for n in sorted(self.ipv4))
        yield from (IPv6Network((n >> 8, 128 - (n & 255))) for n in sorted(self.ipv6))

    def __contains__(self, address: Address) -> bool:
        number, listed = int(address), self.of(address.version)
        return any((number >> n << n << 8 | n) in listed for n in range(BITS[address.version] + 1))

    def __repr__(self) -> str:
        return (
            f"{len(self)} prefixes" if len(self) > _SHOWN else ", ".join(map(str, self)) or "none"
        )


def _number(text: object) -> tuple[int, int]:
    """The usual spelling is read directly, which is ten times as fast as `parse_prefix`."""
    try:
        address, slash, length = text.strip().partition("/") if isinstance(text, str) else ("",) * 3
        version, family = (6, socket.AF_INET6) if ":" in address else (4, socket.AF_INET)
        first = int.from_bytes(socket.inet_pton(family, address))
        host_bits = BITS[version] - int(length) if slash else 0
        if (not slash or length.isdecimal()) and first >> host_bits << host_bits == first:
            mapped = version == 6 and first >> 32 == 0xFFFF and host_bits <= 32
            return (
                (4, (first & 0xFFFFFFFF) << 8 | host_bits)
                if mapped
                else (version, first << 8 | host_bits)
            )
    except (OSError, ValueError):
        pass
    try:
        prefix = parse_prefix(text if isinstance(text, str) else "")
    except ValueError as error:
        raise ValueError(f"{str(text)[:60]!r}: {error}") from None
    host_bits = prefix.max_prefixlen - prefix.prefixlen
    return prefix.version, int(prefix.network_address) << 8 | host_bits


def _prefixes(value: object) -> Prefixes:
    texts = value if isinstance(value, list | tuple) else [value]
    if len(texts) > (most := sum(MAX_PREFIXES.values())):
        raise ValueError(f"lists {len(texts)} prefixes, and the limit is {most}; merge some")
    found: dict[int, set[int]] = {4: set(), 6: set()}
    for version, number in map(_number, texts):
        found[version].add(number)
    return Prefixes(frozenset(found[4]), frozenset(found[6]))


PrefixList = Annotated[Prefixes, PlainValidator(_prefixes)]
