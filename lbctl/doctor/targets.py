"""Chooses the backends to probe, and the probes for each."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from lbctl.addresses import Address, parse_address
from lbctl.api.types import BackendStatus, NextHop, ServiceStatus
from lbctl.decide.matching import Frontend
from lbctl.doctor.answers import Heard
from lbctl.doctor.packets import Exit, Probe, Tunnel
from lbctl.kernel import netlink
from lbctl.kernel.netlink import Link

MOST_BACKENDS = 64
MOST_FRONTENDS = 8  # for each backend
_SAMPLE_AT_LEAST = 16
_USUAL_SIZES = (9000, 4000, 1500, 1492, 1480, 1460, 1450, 1420, 1400, 1300, 1280, 1000, 576)

Membership = tuple[ServiceStatus, BackendStatus]


@dataclass(frozen=True)
class Target:
    tunnel: Tunnel
    exit: Exit
    mtu: int
    frontends: tuple[Frontend, ...]
    own: Mapping[int, Address]  # this balancer's address in each family

    @property
    def vips(self) -> list[Address]:
        return list(dict.fromkeys(frontend.vip for frontend in self.frontends))

    def plain(self) -> list[Probe]:
        backend = self.tunnel.backend
        if backend.version not in self.own:
            return []
        ping = Probe(self.exit, "ping", self.own[backend.version], backend)
        return [ping, ping._replace(kind="tcp", port=self.frontends[0].port)]

    def to_port(self, frontend: Frontend) -> Probe:
        vip, protocol, port, *_ = frontend
        return Probe(self.exit, protocol, self.own[vip.version], vip, port, self.tunnel)

    def to_vip(self, vip: Address) -> list[Probe]:
        ports = [self.to_port(frontend) for frontend in self.frontends if frontend.vip == vip]
        return [ports[0]._replace(kind="ping", port=0), *ports]

    def tunnelled(self) -> list[Probe]:
        return [probe for vip in self.vips for probe in self.to_vip(vip)]

    def controls(self) -> list[Probe]:
        """Not for a VIP: the agent leaves these to the host, which then complains of them."""
        return [probe._replace(tunnel=self.tunnel) for probe in self.plain()[:1]]

    def from_own_source(self) -> list[Probe]:
        own = self.own.get(self.tunnel.backend.version, self.tunnel.source)
        if own == self.tunnel.source:
            return []
        tunnel = self.tunnel._replace(source=own)
        return [probe._replace(tunnel=tunnel) for probe in self.tunnelled() + self.controls()]

    def full_size(self, heard: Heard) -> list[Probe]:
        """A probe that was answered, padded to the MTU."""
        answered = (p for p in self.tunnelled() if p.kind != "udp" and heard.reached(p))
        return [probe._replace(size=self.mtu) for probe in islice(answered, 1)]

    def smaller_sizes(self, heard: Heard) -> list[Probe]:
        lost = [probe for probe in self.full_size(heard) if not heard.settled(probe)]
        return [p._replace(size=size) for p in lost for size in _USUAL_SIZES if size < self.mtu]

    def second_round(self, heard: Heard) -> list[Probe]:
        if full_size := self.full_size(heard):
            return full_size
        explained = any(map(heard.settled, self.tunnelled()))
        return self.from_own_source() + ([] if explained else self.controls())


def by_backend(services: Iterable[ServiceStatus]) -> dict[Address, list[Membership]]:
    """Each backend's services, those in which it is in trouble first."""
    found: dict[Address, list[Membership]] = {}
    for service in services:
        for backend in service["backends"]:
            found.setdefault(parse_address(backend["address"]), []).append((service, backend))
    return {address: sorted(each, key=_is_well) for address, each in found.items()}


def choose(backends: Mapping[Address, Sequence[Membership]]) -> list[Address]:
    if len(backends) <= MOST_BACKENDS:
        return list(backends)
    shuffled = random.sample(list(backends), len(backends))
    well = [address for address in shuffled if _is_well(backends[address][0])]
    troubled = [address for address in shuffled if not _is_well(backends[address][0])]
    room = MOST_BACKENDS - min(len(well), _SAMPLE_AT_LEAST)
    return (troubled[:room] + well)[:MOST_BACKENDS]


def frontends(memberships: Iterable[Membership]) -> Iterator[Frontend]:
    for service, _ in memberships:
        for port in service["ports"]:
            for vip in map(parse_address, service["vips"]):
                yield Frontend(vip, "udp" if service["protocol"] == "udp" else "tcp", port)


def aim(memberships: Sequence[Membership], links: dict[int, Link], interface: str) -> Target | None:
    """None if there is no next hop, or no address here that its VIPs could answer."""
    backend = memberships[0][1]
    hop = backend["next_hop"]
    if hop["problem"] or not (hop["device"] and hop["mac"] and hop["source"] and hop["mtu"]):
        return None
    own = _own_addresses(hop, links, interface, frozenset(f.vip for f in frontends(memberships)))
    usable = (frontend for frontend in frontends(memberships) if frontend.vip.version in own)
    if not (chosen := tuple(islice(usable, MOST_FRONTENDS))):
        return None
    tunnel = Tunnel(parse_address(hop["source"]), parse_address(backend["address"]))
    way_out = Exit(hop["device"], netlink.parse_mac(hop["mac"]))
    return Target(tunnel, way_out, hop["mtu"], chosen, own)


def _own_addresses(
    hop: NextHop, links: dict[int, Link], interface: str, vips: frozenset[Address]
) -> dict[int, Address]:
    devices = [netlink.named(links, name) for name in (interface, hop["device"] or interface)]
    found = (device.address(version, vips) for device in devices if device for version in (4, 6))
    return {address.version: address for address in found if address}


def _is_well(membership: Membership) -> bool:
    return membership[1]["health"] == "up"
