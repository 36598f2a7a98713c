"""The meaning of the rules for one service."""

from collections.abc import Iterable

from lbctl.importers import reasons, values
from lbctl.importers.ipvsadm.rules import Rule
from lbctl.importers.model import Endpoint, RealServer, VirtualServer
from lbctl.importers.notes import Notes

PROTOCOLS = {"tcp-service": "tcp", "udp-service": "udp", "sctp-service": "sctp"}

_WITH_VALUE = {*PROTOCOLS, "scheduler", "real-server", "weight", "tun-type", "tun-port"}
_FLAGS = {"ipv6", "gatewaying", "ipip", "masquerading", "tun-nocsum", "tun-csum", "tun-remcsum"}
_NO_EQUIVALENT = {
    "persistent": reasons.PERSISTENCE,
    "netmask": reasons.PERSISTENCE,
    "pe": reasons.PERSISTENCE,
    "ops": reasons.ONE_PACKET,
    "sched-flags": reasons.SCHEDULER_FLAG,
    "u-threshold": reasons.THRESHOLD,
    "l-threshold": reasons.THRESHOLD,
}


def virtual_server(rule: Rule, servers: Iterable[Rule]) -> VirtualServer:
    kind = next((kind for kind in PROTOCOLS if kind in rule.options), None)
    if kind is None:
        return _left_out(rule, servers, reasons.FWMARK)
    if kind == "sctp-service":
        return _left_out(rule, servers, reasons.SCTP)
    virtual = VirtualServer(rule.line, PROTOCOLS[kind], [Endpoint(*rule.endpoint(kind), rule.line)])
    virtual.notes.add(rule.line, reasons.scheduler(rule.value("scheduler", "wlc")))
    virtual.notes.add(rule.line, reasons.NO_CHECK)
    _note_options(rule, virtual.notes)
    virtual.servers = [_real_server(server, virtual.notes) for server in servers]
    return virtual


def _left_out(rule: Rule, servers: Iterable[Rule], reason: str) -> VirtualServer:
    virtual = VirtualServer(rule.line, "tcp")
    virtual.notes.add(rule.line, reason)
    for server in servers:
        virtual.notes.add(server.line, f"left out with its service; see {rule.line.place}")
    return virtual


def _real_server(rule: Rule, notes: Notes) -> RealServer:
    if reason := _forwarding(rule):
        notes.add(rule.line, reason)
    _note_options(rule, notes)
    weight = values.whole_number(rule.value("weight", "1"), rule.line, values.MAX_IPVS_WEIGHT)
    return RealServer(*rule.endpoint("real-server"), weight, rule.line)


def _forwarding(rule: Rule) -> str | None:
    if "masquerading" in rule.options:
        return reasons.NAT
    if "ipip" not in rule.options:
        return reasons.DIRECT
    return None if rule.value("tun-type", "ipip") == "ipip" else reasons.TUNNEL


def _note_options(rule: Rule, notes: Notes) -> None:
    for option, words in rule.options.items():
        if option in _NO_EQUIVALENT:
            notes.add(rule.line, _NO_EQUIVALENT[option])
        elif option in _FLAGS or option == rule.command:
            if words:
                raise rule.line.error(f"--{option} takes no value; remove {words[0]!r}")
        elif option not in _WITH_VALUE:
            notes.add(rule.line, f"option {option!r} is unknown and ignored; check its spelling")
