"""The meaning of a `virtual_server` block."""

from bisect import bisect_left
from itertools import accumulate

from lbctl.addresses import Address
from lbctl.importers import reasons, values
from lbctl.importers.keepalived import health, leftovers
from lbctl.importers.keepalived.groups import Groups
from lbctl.importers.keepalived.tree import Statement
from lbctl.importers.model import Endpoint, RealServer, VirtualServer
from lbctl.importers.notes import Notes

_METHOD = ("lb_kind", "lvs_method")


def virtual_server(block: Statement, groups: Groups) -> VirtualServer:
    virtual = VirtualServer(block.line, "udp")
    if block.value.lower() == "fwmark":
        leftovers.leave_out(block, reasons.FWMARK, virtual.notes)
        return virtual
    virtual.protocol = _protocol(block, virtual.notes)
    if virtual.protocol == "sctp":
        leftovers.leave_out(block, reasons.SCTP, virtual.notes)
        return virtual
    _read_endpoints(block, groups, virtual)
    _note_scheduler(block, virtual.notes)
    _read_servers(block, virtual)
    _read_quorum(block, virtual)
    block.take("ip_family")  # the addresses say as much
    leftovers.note_surplus(block, virtual.notes)
    leftovers.note_children(block, virtual.notes)
    return virtual


def _protocol(block: Statement, notes: Notes) -> str:
    if (statement := block.take("protocol")) is None:
        reason = 'names no protocol, which keepalived takes as UDP; write "tcp" if that was meant'
        notes.add(block.line, reason)
        return "udp"
    if (protocol := statement.value.lower()) not in ("tcp", "udp", "sctp"):
        raise statement.line.error("write TCP, UDP or SCTP")
    return protocol


def _address_and_port(statement: Statement) -> tuple[Address, int]:
    address, *port = statement.words(2)
    line = statement.line
    return values.address(address, line), values.port(port[0], line) if port else 0


def _read_endpoints(block: Statement, groups: Groups, virtual: VirtualServer) -> None:
    if block.value.lower() != "group":
        virtual.endpoints = [Endpoint(*_address_and_port(block), block.line)]
    elif len(block.words(2)) == 2:
        virtual.name = block.arguments[1]
        virtual.endpoints = groups.endpoints(virtual.name, block.line, virtual.notes)
    else:
        raise block.line.error("names no group; write virtual_server group NAME")


def _note_scheduler(block: Statement, notes: Notes) -> None:
    if statement := block.take("lb_algo", "lvs_sched"):
        notes.add(statement.line, reasons.scheduler(statement.value))
    else:
        notes.add(block.line, reasons.scheduler("wlc (the default)"))


def _read_servers(block: Statement, virtual: VirtualServer) -> None:
    reals = block.take_all("real_server")
    weight = _weight(block, 1)
    servers = [RealServer(*_address_and_port(r), _weight(r, weight), r.line) for r in reals]
    health.read(block, list(zip(reals, servers, strict=True)), virtual)
    methods = [real.take(*_METHOD) for real in reals]
    if sorry := block.take("sorry_server"):
        servers.append(RealServer(*_address_and_port(sorry), 1, sorry.line, backup=True))
        methods.append(block.take("sorry_server_lvs_method"))
        if "check" in virtual.settings:
            reason = "lbctl checks a backup like any backend; see that it passes the check"
            virtual.notes.add(sorry.line, reason)
    _note_methods(block, methods, virtual.notes)
    virtual.servers = servers


def _weight(block: Statement, default: int) -> int:
    if statement := block.take("weight"):
        return values.whole_number(statement.value, statement.line, values.MAX_IPVS_WEIGHT)
    return default


def _note_methods(block: Statement, methods: list[Statement | None], notes: Notes) -> None:
    default = block.take(*_METHOD)
    for method in methods:
        if (statement := method or default) is None:
            notes.add(block.line, f"with no lb_kind, keepalived uses NAT. {reasons.NAT}")
        elif reason := _method_reason(statement):
            notes.add(statement.line, reason)


def _method_reason(statement: Statement) -> str | None:
    method, *options = (word.upper() for word in statement.words(len(statement.arguments)))
    if method == "TUN":
        return None if set(options) <= {"TYPE", "IPIP", "NOCSUM"} else reasons.TUNNEL
    if statement.value.upper() == "DR":
        return reasons.DIRECT
    if method in ("NAT", "FNAT", "FULLNAT"):
        return reasons.NAT
    raise statement.line.error("write NAT, DR or TUN")


def _read_quorum(block: Statement, virtual: VirtualServer) -> None:
    statement = block.take("quorum")
    if not statement or (quorum := values.whole_number(statement.value, statement.line)) <= 1:
        return
    weights = [server.weight for server in virtual.servers if server.weight and not server.backup]
    totals = list(accumulate(sorted(weights, reverse=True)))
    fewest = max(1, min(bisect_left(totals, quorum) + 1, len(totals)))
    virtual.settings["min_healthy"] = fewest
    reason = (
        f"this sum of weights becomes a count, min_healthy = {fewest}; below it lbctl keeps the "
        "last good backends, and backups serve only once no other passes; review it"
    )
    virtual.notes.add(statement.line, reason)
