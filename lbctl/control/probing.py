"""Aims each health probe, given the network as it is now."""

from collections.abc import Mapping

from lbctl.addresses import Address
from lbctl.config.schema import Config
from lbctl.control.state import State
from lbctl.errors import LbctlError
from lbctl.health.checker import Checker
from lbctl.health.target import Inconclusive, Target, Unhealthy
from lbctl.kernel.netlink import Link
from lbctl.network.watcher import Network

_PROBE_TAG = 0x1BC7 << 18  # see bpf/balancer/probe.bpf.c
_REMEDY = 'or set check.via = "address"'
_NEEDS_AGENT = " (with second_chance, only a backend that has the agent answers: see lbctl doctor)"


def require_probeable(config: Config, links: Mapping[int, Link]) -> None:
    """An answer from a VIP that the balancer has too would be dropped as spoofed. A balancer that
    is one of the backends must have the VIP, and checks the others at their own addresses."""
    local = {address: link for link in links.values() for address in link.addresses}
    for name, service in config.services.items():
        if service.check and service.check.via == "tunnel" and not local.keys() & service.addresses:
            for vip in local.keys() & service.sample_vips:
                raise LbctlError(
                    f"service {name}: VIP {vip} is also on this balancer's {local[vip].name}, so "
                    f"checks cannot reach its backends; take it off {local[vip].name}, {_REMEDY}"
                )


def aim(checker: Checker, vip: Address, state: State, network: Network) -> Target:
    name, interface, hops = checker.services[0], state.interface, state.inputs.hops
    service = state.config.services[name]
    subject = checker.subject
    check, backend, port, protocol = subject.check, subject.backend, subject.port, subject.protocol
    if interface is None or not interface.up:
        raise Inconclusive("the balancer's link is down")
    if (hop := hops[backend].by(service.forward)).problem:
        raise Unhealthy(f"no next hop: {hop.problem}")
    if check.via == "address":
        return Target(backend, vip, port, protocol)
    is_ours = not isinstance(route := network.route_to(vip), str) and route.local
    if hop.local and not is_ours:
        raise Unhealthy(f"it is this balancer, which lacks VIP {vip}; see: lbctl agent attach")
    if is_ours and any(hops[address].local for address in service.addresses):
        return Target(vip if hop.local else backend, vip, port, protocol)
    member = state.member_ids[name][backend]
    device = _device_toward(vip, interface, network)
    hint = _NEEDS_AGENT if service.second_chance else ""
    return Target(backend, vip, port, protocol, _PROBE_TAG | member, device.name, hint)


def _device_toward(vip: Address, interface: Link, network: Network) -> Link:
    """The stack must hand the probe to a gateway on the interface, or on a VLAN of it. The frame
    is then redirected, so which gateway does not matter."""
    route = network.route_to(vip)
    if not isinstance(route, str):
        if route.local:
            raise Inconclusive(
                f"VIP {vip} is also an address of this balancer; remove it, {_REMEDY}"
            )
        device = network.links.get(route.device)
        if route.gateway and device and device.vlan and device.parent == interface.index:
            return device
    route = network.route_to(vip, interface.index)
    if isinstance(route, str) or not route.gateway or route.device != interface.index:
        raise Inconclusive(
            f"this balancer has no route to VIP {vip} through a gateway on {interface.name}; "
            f"add one, {_REMEDY}"
        )
    return interface
