"""Gives services and their backends IDs, and writes their records.

A backend that leaves keeps its ID, unlisted, until the connection tables have been swept of it.
All of this bookkeeping is recovered from the records, so a new daemon carries on where one died.
"""

import struct
from collections.abc import Iterator, Mapping

from lbctl.addresses import PROTOCOL_NUMBERS, Address, Protocol, pad, unpad
from lbctl.datapath import layout
from lbctl.datapath.counters import Counters
from lbctl.datapath.hop import HEADER_BYTES, Hop
from lbctl.datapath.layout import Exit
from lbctl.datapath.maps import Maps

_WORDS = 8
_ROUTE = struct.Struct("16s16s6sH6sHIB?2x")  # a member's first seven words
_STANDING = struct.Struct("HHB?2x")  # and its last
_MIN_ROOM = {4: 576 - HEADER_BYTES[4], 6: 576}


# The unlisted members at one moment, each with a token of that unlisting. A member that has been
# listed again since, however briefly, has another token or none.
Mark = Mapping[int, object]


class OutOfIds(Exception):
    pass


class Members:
    def __init__(self, maps: Maps, counters: Counters) -> None:
        self._records = maps.state.members
        self._words = memoryview(self._records).cast("B").cast("Q")
        self._services = maps.state.services
        self._counters = counters
        self.service_ids = {r.name.decode(): n for n, r in enumerate(self._services) if r.name}
        self.ids: dict[int, dict[Address, int]] = {n: {} for n in self.service_ids.values()}
        self._unlisted: dict[int, object] = {}
        self.high_water = 1  # no member has an ID this high
        for member, standing in enumerate(self._words[_WORDS - 1 :: _WORDS]):
            if standing:
                self.ids[self._records[member].service][self.address(member)] = member
                self.high_water = member + 1
                if not self._records[member].listed:
                    self._unlisted[member] = object()
        self._free = [n for n in range(1, self.high_water) if not self._records[n].service]
        self._free_services = [n for n in range(layout.SERVICE_IDS - 1, 0, -1) if n not in self.ids]

    def address(self, member: int) -> Address:
        record = self._records[member]
        return unpad(bytes(record.address), record.ipv6)

    def service_name(self, member: int) -> str:
        return str(self._services[self._records[member].service].name.decode())

    def record(self, member: int) -> layout.Member:
        return layout.Member.from_buffer_copy(self._records[member])

    def claim_service(self, name: str) -> int:
        if name not in self.service_ids:
            if not self._free_services:
                raise OutOfIds
            service = self._free_services.pop()
            self._counters.reset_service(service)
            self.ids[service] = {}
            self.name_service(service, name)
        return self.service_ids[name]

    def name_service(self, service: int, name: str) -> None:
        """Any other service of that name is one that was removed; it gives the name up."""
        if (holder := self.service_ids.get(name, service)) != service:
            self.name_service(holder, f"#{holder}")
        self.service_ids.pop(self._services[service].name.decode(), None)
        self._services[service].name = name.encode()
        self.service_ids[name] = service

    def claim(self, service: int, address: Address) -> int:
        """A new member starts unlisted, so that it is swept up if it is never used."""
        if (member := self.ids[service].get(address)) is None:
            if self._free:
                member = self._free.pop()
            elif self.high_water < layout.MEMBER_IDS:
                member, self.high_water = self.high_water, self.high_water + 1
            else:
                raise OutOfIds
            self.route(member, address, Hop(problem="not looked up yet"))
            self._store(member, _WORDS - 1, _STANDING.pack(0, service, 0, False))
            self._unlisted[member] = object()
            self.ids[service][address] = member
        return member

    def route(self, member: int, address: Address, hop: Hop) -> None:
        ipv6, mac = address.version == 6, hop.mac
        if not mac and self._records[member].exit:
            mac = bytes(self._records[member].next_hop_mac)  # better a stale MAC than none
        if hop.problem or not mac or not hop.source:
            content = _ROUTE.pack(pad(address), b"", b"", 0, b"", 0, 0, Exit.NONE, ipv6)
        else:
            header = HEADER_BYTES[address.version]
            room = max(_MIN_ROOM[address.version], min(hop.mtu, 0xFFFF) - header)
            way = Exit.GENERAL if hop.vlan or hop.redirect else Exit.IPV6 if ipv6 else Exit.IPV4
            link = (mac, room, hop.own_mac, hop.vlan, hop.redirect)
            content = _ROUTE.pack(pad(address), pad(hop.source), *link, way, ipv6)
        self._store(member, 0, content)

    def enlist(self, member: int, service: int, protocol: Protocol, keeps_flows: bool) -> None:
        keeps = service if keeps_flows else 0
        standing = _STANDING.pack(keeps, service, PROTOCOL_NUMBERS[protocol], True)
        self._store(member, _WORDS - 1, standing)
        self._unlisted.pop(member, None)

    def unlist(self, member: int) -> None:
        record = self._records[member]
        self._store(member, _WORDS - 1, _STANDING.pack(0, record.service, record.protocol, False))
        self._unlisted[member] = object()

    def listed(self, service: int) -> Iterator[tuple[Address, int]]:
        return ((a, n) for a, n in self.ids[service].items() if n not in self._unlisted)

    def mark(self) -> Mark:
        return dict(self._unlisted)

    def release(self, swept: Mark, services_in_use: set[int]) -> None:
        """Takes back the IDs that nothing names any more."""
        for member in [n for n, token in swept.items() if self._unlisted.get(n) is token]:
            service = self._records[member].service
            del self.ids[service][self.address(member)]
            self._counters.retire(member, service)
            self._store(member, _WORDS - 1, bytes(8))
            del self._unlisted[member]
            self._free.append(member)
        for name, service in list(self.service_ids.items()):
            if not self.ids[service] and service not in services_in_use:
                self._services[service].name = b""
                del self.service_ids[name], self.ids[service]
                self._free_services.append(service)

    def _store(self, member: int, first_word: int, content: bytes) -> None:
        """Word by word, since a packet must never read half a MAC address."""
        start = member * _WORDS + first_word
        for index, word in enumerate(memoryview(content).cast("Q"), start):
            if self._words[index] != word:
                self._words[index] = word
