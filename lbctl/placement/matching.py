"""Which service a VIP, protocol and port belong to, when frontends may be prefixes and ranges."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from lbctl.addresses import Address, Flow, Protocol, format_endpoint
from lbctl.placement import spans
from lbctl.placement.spans import BITS, Spans, Steps

_PORT_KEY_BITS = 17  # whether the protocol is UDP, and the port; see bpf/balancer/frontends.h


class Frontend(NamedTuple):
    vip: Address
    protocol: Protocol
    port: int
    more_ports: int = 0  # that follow `port`
    host_bits: int = 0  # of the prefix that begins at `vip`

    @property
    def exact(self) -> bool:
        return not (self.more_ports or self.host_bits)

    @property
    def last_port(self) -> int:
        return self.port + self.more_ports

    def has_address(self, address: Address) -> bool:
        same = address.version == self.vip.version
        return same and (int(address) ^ int(self.vip)) >> self.host_bits == 0

    def __str__(self) -> str:
        if self.exact:
            return f"{self.protocol} {format_endpoint(self.vip, self.port)}"
        length = f"/{self.vip.max_prefixlen - self.host_bits}" if self.host_bits else ""
        ports = f"ports {self.port}-{self.last_port}" if self.more_ports else f"port {self.port}"
        return f"{self.protocol} {self.vip}{length} {ports}"


class Ranges(NamedTuple):
    """See `struct ranges`."""

    ipv4: Spans
    ipv6: Spans
    ports: Spans


class _Block(NamedTuple):
    version: int
    first: int
    host_bits: int


def most_specific(frontends: Iterable[Frontend], flow: Flow) -> Frontend | None:
    matching = (
        each
        for each in frontends
        if each.port <= flow.port <= each.last_port
        and each.protocol == flow.protocol
        and each.has_address(flow.vip)
    )
    return min(matching, key=lambda each: (each.host_bits, each.more_ports), default=None)


def ambiguities(frontends: Iterable[Frontend]) -> Iterator[tuple[Frontend, Frontend, Frontend]]:
    """Pairs that overlap though neither lies within the other, each with the overlap. Where their
    prefixes differ, a frontend that is just the overlap settles it."""
    known = set(frontends)
    blocks = _by_block(each for each in known if not each.exact)
    for block, own in blocks.items():
        yield from _crossings(own)
        outer = [each for around in _around(block, blocks) for each in blocks[around]]
        for narrow in (each for each in own if each.more_ports):
            for wide in outer:
                if wide.port <= narrow.last_port and narrow.port <= wide.last_port:
                    shared = _overlap(narrow, wide)
                    if wide.protocol == narrow.protocol and shared not in known:
                        yield narrow, wide, shared


def ranges(services: Mapping[Frontend, int]) -> Ranges:
    """Each prefix is a class of addresses, with its own ports laid over those around it."""
    blocks = _by_block(services)
    painted: dict[_Block, Steps] = {}
    for block in sorted(blocks, key=lambda block: -block.host_bits):
        keys = [((each.protocol == "udp") << 16 | each.port, each) for each in blocks[block]]
        intervals = [(key, key + each.more_ports, services[each]) for key, each in keys]
        own, parent = spans.flatten(intervals, _PORT_KEY_BITS), next(_around(block, blocks), None)
        painted[block] = spans.overlay(painted[parent], own) if parent else own
    ports = [(0, 0)]
    addresses: dict[int, list[spans.Interval]] = {4: [], 6: []}
    for number, (block, steps) in enumerate(painted.items(), 1):
        last = block.first + (1 << block.host_bits) - 1
        addresses[block.version].append((block.first, last, number))
        ports += [(number << _PORT_KEY_BITS | key, service) for key, service in steps]
    ipv4, ipv6 = (Spans.of(addresses[version], BITS[version]) for version in (4, 6))
    return Ranges(ipv4, ipv6, Spans.pack(ports, 32))


def _by_block(frontends: Iterable[Frontend]) -> dict[_Block, list[Frontend]]:
    blocks: dict[_Block, list[Frontend]] = {}
    for each in sorted(frontends, key=lambda each: (each.protocol, each.port, -each.more_ports)):
        blocks.setdefault(_Block(each.vip.version, int(each.vip), each.host_bits), []).append(each)
    return blocks


def _around(block: _Block, blocks: Mapping[_Block, object]) -> Iterator[_Block]:
    """The nearest first."""
    for bits in range(block.host_bits + 1, BITS[block.version]):
        if (outer := _Block(block.version, block.first >> bits << bits, bits)) in blocks:
            yield outer


def _crossings(in_order: list[Frontend]) -> Iterator[tuple[Frontend, Frontend, Frontend]]:
    around: list[Frontend] = []
    for each in in_order:
        while around and (around[-1].protocol != each.protocol or around[-1].last_port < each.port):
            around.pop()
        if around and around[-1].last_port < each.last_port:
            yield each, around[-1], _overlap(each, around[-1])
        else:
            around.append(each)


def _overlap(narrow: Frontend, wide: Frontend) -> Frontend:
    first = max(narrow.port, wide.port)
    return narrow._replace(port=first, more_ports=min(narrow.last_port, wide.last_port) - first)
