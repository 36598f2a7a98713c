"""Judges whether a backend is ready for a balancer's packets."""

from collections.abc import Iterator

from lbctl.addresses import Address, Prefix, parse_prefix
from lbctl.agent.attachment import AgentStatus
from lbctl.datapath.hop import HEADER_BYTES
from lbctl.doctor import node, settings
from lbctl.doctor.findings import Finding, Step, broken, merged, ok, some, warning
from lbctl.doctor.host import TUNNEL_KINDS, Host, tunnels
from lbctl.kernel import netlink
from lbctl.kernel.netlink import Link

_AGAIN = "run lbctl agent attach again"
_UNOPENED = {
    "unknown_source": (Step.OUTER_SOURCE, "came from sources not listed", "add theirs to --from"),
    "unknown_vip": (Step.VIP, "were for VIPs not listed", "add their VIPs to --vip"),
    "malformed": (Step.DECAPSULATION, "were malformed or fragments", "check the path's MTU"),
}


def judge(host: Host) -> Iterator[Finding]:
    for agent in host.agents:
        yield from _judge_agent(agent, netlink.named(host.links, agent["interface"]))
    if any(agent["mode"] for agent in host.agents):
        yield from merged((source, _judge_source(host, source)) for source in host.sources)
    elif not host.agents:
        yield from _judge_tunnels(host)
    if not host.vips:
        yield broken(Step.VIP, "this host has no VIP", "name those it should have with --vip")
    yield from merged((vip, _judge_vip(host, vip)) for vip in host.vips)
    yield from merged((vip, _judge_listeners(host, vip)) for vip in host.vips)
    yield from settings.judge(host)


def _judge_agent(agent: AgentStatus, link: Link | None) -> Iterator[Finding]:
    name = agent["interface"]
    yield node.judge_link(name, link)
    if link is None or agent["mode"] is None:
        yield broken(Step.DECAPSULATION, f"the agent is no longer attached to {name}", _AGAIN)
        return
    yield _judge_mode(agent)
    opened = agent["counters"].get("opened", 0)
    yield ok(Step.DECAPSULATION, f"the agent on {name} has opened {opened:,} packets")
    for counter, (step, what, cure) in _UNOPENED.items():
        if count := agent["counters"].get(counter):
            detail = f"{count:,} tunnel packets so far {what}, and were left to the host"
            yield warning(step, detail, f"if that number rises and they are a balancer's, {cure}")
    yield _judge_mtu(agent, link)


def _judge_mode(agent: AgentStatus) -> Finding:
    if agent["mode"] == "native":
        return ok(Step.ATTACH_MODE, f"native XDP on {agent['interface']}")
    refusal = agent["native_refusal"]
    cause = f"native mode failed: {refusal}" if refusal else "it was attached that way"
    detail = f"generic XDP on {agent['interface']}, which is slower; {cause}"
    return warning(Step.ATTACH_MODE, detail, "remove that cause, detach the agent, and attach it")


def _judge_mtu(agent: AgentStatus, link: Link) -> Finding:
    needed = agent["mtu"] + max(HEADER_BYTES[parse_prefix(s).version] for s in agent["sources"])
    if needed <= link.mtu:
        return ok(Step.MTU, f"clients are asked for packets of {agent['mtu']} bytes, which fit")
    return broken(
        Step.MTU,
        f"the MSS invites tunnel packets of {needed} bytes, and {link.name}'s MTU is {link.mtu}",
        f"raise the MTU, or {_AGAIN} so that it takes the new one",
    )


def _judge_source(host: Host, source: Prefix) -> Finding:
    listed = (parse_prefix(each) for agent in host.agents for each in agent["sources"])
    if any(source[0] in prefix and source[-1] in prefix for prefix in listed):
        return ok(Step.OUTER_SOURCE, "the agent accepts it")
    return broken(Step.OUTER_SOURCE, "the agent does not accept it", f"{_AGAIN}, with it in --from")


def _judge_tunnels(host: Host) -> Iterator[Finding]:
    devices = tunnels(host.links)
    able = {pair for device in devices for pair in TUNNEL_KINDS[device.kind or ""]}
    outers = {int(source.version) for source in host.sources} or {outer for outer, _ in able}
    needed = {(outer, vip.version) for outer in outers for vip in host.vips}
    if devices and needed <= able:
        yield ok(Step.DECAPSULATION, f"by the kernel, on {some(each.name for each in devices)}")
        return
    pairs = some(f"IPv{inner} in IPv{outer}" for outer, inner in sorted(needed - able))
    vips = " ".join(map(str, host.vips)) or "VIP"
    sources = " ".join(map(str, host.sources)) or "CIDR"
    yield broken(
        Step.DECAPSULATION,
        f"there is no agent, and no tunnel device that is up opens {pairs or 'IP in IP'}",
        f"run: lbctl agent attach --interface NAME --vip {vips} --from {sources}",
    )


def _judge_vip(host: Host, vip: Address) -> Finding:
    if host.agents and not any(str(vip) in agent["vips"] for agent in host.agents):
        return broken(Step.VIP, "the agent does not list it", f"{_AGAIN}, with it in --vip")
    if vip in host.local:
        return ok(Step.VIP, "on this host")
    cure = _AGAIN if host.agents else "attach the agent, or run: ip address add VIP dev lo"
    return broken(Step.VIP, "not an address of this host", cure)


def _judge_listeners(host: Host, vip: Address) -> Finding:
    ports = {
        (listener.protocol, listener.port)
        for listener in host.listeners
        # A socket on IPv6's wildcard takes IPv4 too, unless it has asked not to.
        if listener.address == vip
        or (listener.address.is_unspecified and listener.address.version >= vip.version)
    }
    if not ports:
        cure = "start the server, bound to the VIP or to every address"
        return broken(Step.LISTENER, "nothing listens on any port", cure)
    return ok(Step.LISTENER, "listening on " + some(f"{name} {n}" for name, n in sorted(ports)))
