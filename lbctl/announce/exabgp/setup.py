"""The `[bgp]` table with every default resolved against this host's addresses."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from lbctl.addresses import Address
from lbctl.bgp.protocol import session_name
from lbctl.config.bgp import Bgp, Peer
from lbctl.errors import LbctlError
from lbctl.kernel.netlink import Link, Route, RouteFinder, named


@dataclass(frozen=True)
class PeerSetup:
    address: Address
    port: int
    remote_as: int
    local_address: Address
    next_hops: tuple[Address, ...]  # at most one of each family
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class Setup:
    bgp: Bgp
    router_id: IPv4Address
    peers: tuple[PeerSetup, ...]

    def session(self, peer: PeerSetup) -> str:
        return session_name(
            peer.address, peer.local_address, peer.remote_as, self.bgp.local_as, self.router_id
        )


def resolve(bgp: Bgp, links: Mapping[int, Link], interface: str, vips: frozenset[Address]) -> Setup:
    if (link := named(links, interface)) is None:
        raise LbctlError(f"node.interface: there is no interface {interface}; name one that exists")
    if clash := vips.intersection(bgp.next_hop):
        raise LbctlError(
            f"bgp.next_hop: {next(iter(clash))} is a VIP; use an address of this node alone"
        )
    with closing(RouteFinder()) as finder:
        peers = tuple(
            _peer(bgp, peer, finder.find(peer.address), links, link, vips) for peer in bgp.peer
        )
    return Setup(bgp, bgp.router_id or _router_id(link, peers, vips), peers)


def _peer(
    bgp: Bgp,
    peer: Peer,
    route: Route | str,
    links: Mapping[int, Link],
    link: Link,
    vips: frozenset[Address],
) -> PeerSetup:
    device = link if isinstance(route, str) else links.get(route.device, link)
    local = peer.local_address or _local_address(peer, route, device, vips)
    if local in vips:
        raise LbctlError(f"{_key(peer, 'local_address')}: {local} is a VIP; use the node's own")
    # Traffic must arrive where the data path is attached, whichever way the session goes.
    facing = device if device.vlan and device.parent == link.index else link
    own = [local] if local in facing.addresses else []
    candidates = [*bgp.next_hop, *own, *(a for a in facing.addresses if a not in vips)]
    hops = (next((a for a in candidates if a.version == version), None) for version in (4, 6))
    next_hops = tuple(hop for hop in hops if hop)
    return PeerSetup(peer.address, peer.port, peer.remote_as, local, next_hops, peer.password)


def _local_address(
    peer: Peer, route: Route | str, device: Link, vips: frozenset[Address]
) -> Address:
    source, on_this_host = (None, False) if isinstance(route, str) else (route.source, route.local)
    if source and source not in vips and (on_this_host or source in device.addresses):
        return source
    if address := device.address(peer.address.version, vips):
        return address
    raise LbctlError(
        f"{_key(peer, 'local_address')}: {device.name} has no IPv{peer.address.version} address "
        "to connect from; give it one, or set this key"
    )


def _router_id(link: Link, peers: tuple[PeerSetup, ...], vips: frozenset[Address]) -> IPv4Address:
    for address in (*link.addresses, *(peer.local_address for peer in peers)):
        if isinstance(address, IPv4Address) and address not in vips and not address.is_loopback:
            return address
    raise LbctlError(
        f"bgp.router_id: {link.name} has no IPv4 address to take it from; "
        'set one that no other speaker uses, such as "192.0.2.10"'
    )


def _key(peer: Peer, name: str) -> str:
    return f"bgp.peer.{name} of {peer.address}"
