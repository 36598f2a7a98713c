"""Probes each VIP as a client would, through the router. It is the one probe that meets XDP_TX."""

from collections.abc import Iterable
from contextlib import closing

from pyroute2 import IPRoute

from lbctl.addresses import Address
from lbctl.doctor.answers import Heard
from lbctl.doctor.findings import Finding, Step, merged, ok, warning
from lbctl.doctor.packets import Exit, Probe
from lbctl.doctor.targets import Target
from lbctl.kernel import netlink


def probes(targets: Iterable[Target], links: dict[int, netlink.Link]) -> list[Probe]:
    """TCP only: this host would obey a router's redirect that quoted a ping."""
    tunnelled = {p.destination: p for t in targets for p in t.tunnelled() if p.kind == "tcp"}
    exits = _exits(tunnelled, links)
    return [tunnelled[vip]._replace(exit=way, tunnel=None) for vip, way in exits.items()]


def judge(sent: Iterable[Probe], heard: Heard) -> list[Finding]:
    answered = ok(Step.ROUTE, "answered through the router")
    silent = warning(
        Step.ROUTE,
        "not answered through the router",
        "check the router's route to the VIP; this is harmless if the router never sends a packet "
        "back to the link that it came from",
    )
    return merged((p.destination, answered if heard.reached(p) else silent) for p in sent)


def _exits(vips: Iterable[Address], links: dict[int, netlink.Link]) -> dict[Address, Exit]:
    with closing(netlink.RouteFinder()) as finder:
        routes = {vip: finder.find(vip) for vip in vips}
    with IPRoute(groups=0) as kernel:
        macs = {
            (n["ifindex"], n.get("NDA_DST")): n.get("NDA_LLADDR") for n in kernel.get_neighbours()
        }
    return {
        vip: Exit(links[route.device].name, netlink.parse_mac(mac))
        for vip, route in routes.items()
        if not isinstance(route, str) and route.device in links and links[route.device].mac
        if (mac := macs.get((route.device, str(route.gateway))))
    }
