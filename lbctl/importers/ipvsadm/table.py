"""Replays rules, as `ipvsadm-restore` does, into the table that they leave."""

from dataclasses import dataclass, field
from typing import TypeVar

from lbctl.addresses import Address
from lbctl.importers import values
from lbctl.importers.ipvsadm.rules import Rule
from lbctl.importers.ipvsadm.servers import PROTOCOLS, virtual_server
from lbctl.importers.model import Site
from lbctl.importers.notes import Notes

K = TypeVar("K")
V = TypeVar("V")

_SYNC = "no connection sync is needed: balancers with the same backends choose alike"
_ELSEWHERE = {
    "set": "not imported; set tcp_timeout, tcp_transient_timeout and udp_timeout under [flows]",
    "start-daemon": _SYNC,
    "stop-daemon": _SYNC,
}


@dataclass
class _Service:
    rule: Rule
    servers: dict[tuple[Address, int], Rule] = field(default_factory=dict)


class RuleTable:
    def __init__(self) -> None:
        self._services: dict[object, _Service] = {}
        self._notes = Notes()

    def apply(self, rule: Rule) -> None:
        if rule.command in ("add-service", "edit-service", "delete-service"):
            self._change_service(rule)
        elif rule.command in ("add-server", "edit-server", "delete-server"):
            self._change_server(rule)
        elif rule.command == "clear":
            self._services.clear()
        elif rule.command in _ELSEWHERE:
            self._notes.add(rule.line, _ELSEWHERE[rule.command])
        else:
            raise rule.line.error("not a rule; start it with -A, -a, -E, -e, -D, -d or -C")

    def site(self) -> Site:
        services = self._services.values()
        return Site([virtual_server(s.rule, s.servers.values()) for s in services], self._notes)

    def _change_service(self, rule: Rule) -> None:
        key = _service_key(rule)
        if rule.command == "add-service":
            self._add(self._services, key, _Service(rule), rule)
            return
        _find(self._services, key, rule, "service").rule = rule
        if rule.command == "delete-service":
            del self._services[key]

    def _change_server(self, rule: Rule) -> None:
        servers = _find(self._services, _service_key(rule), rule, "service").servers
        key = _server_key(rule)
        if rule.command == "add-server":
            self._add(servers, key, rule, rule)
            return
        _find(servers, key, rule, "real server")
        servers[key] = rule
        if rule.command == "delete-server":
            del servers[key]

    def _add(self, entries: dict[K, V], key: K, entry: V, rule: Rule) -> None:
        if entries.setdefault(key, entry) is not entry:
            self._notes.add(rule.line, "left out: an earlier line adds the same; remove one")


def _find(entries: dict[K, V], key: K, rule: Rule, what: str) -> V:
    if key not in entries:
        raise rule.line.error(f"no earlier line adds this {what}; add it first")
    return entries[key]


def _service_key(rule: Rule) -> object:
    kinds = [kind for kind in (*PROTOCOLS, "fwmark-service") if kind in rule.options]
    if len(kinds) != 1:
        raise rule.line.error("name one service, with -t, -u, --sctp-service or -f")
    if kinds[0] in PROTOCOLS:
        return kinds[0], rule.endpoint(kinds[0])
    return values.whole_number(rule.value(kinds[0]), rule.line), "ipv6" in rule.options


def _server_key(rule: Rule) -> tuple[Address, int]:
    address, port = rule.endpoint("real-server")
    service_ports = (rule.endpoint(kind)[1] for kind in PROTOCOLS if kind in rule.options)
    return address, port or next(service_ports, 0)
