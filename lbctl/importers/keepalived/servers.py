"""The meaning of a `virtual_server` block."""

from bisect import bisect_left
from itertools import accumulate

from lbctl.addresses import Address
from lbctl.importers import modes, reasons, values
from lbctl.importers.keepalived import health, leftovers
from lbctl.importers.keepalived.groups import Groups
from lbctl.importers.keepalived.tree import Statement
from lbctl.importers.model import Endpoint, RealServer, VirtualServer
from lbctl.importers.modes import Method, Scheduling
from lbctl.importers.notes import Line, Notes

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
    _read_servers(block, virtual)
    _read_scheduling(block, virtual)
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


def _read_scheduling(block: Statement, virtual: VirtualServer) -> None:
    named = block.take("lb_algo", "lvs_sched")
    line, scheduler = (named.line, named.value) if named else (block.line, "wlc (the default)")
    flags = {each.keyword: each.line for each in block.take_all(*modes.FLAGS)}
    modes.set_hash(virtual, Scheduling(line, scheduler, flags, _persistence(block, virtual)))


def _persistence(block: Statement, virtual: VirtualServer) -> Line | None:
    """A granularity turns it on too."""
    if granularity := block.take("persistence_granularity"):
        modes.note_netmask(virtual, granularity.line, granularity.value)
    timeout = block.take("persistence_timeout")
    if timeout and (not timeout.arguments or values.whole_number(timeout.value, timeout.line)):
        return timeout.line
    return granularity.line if granularity else None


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
    _read_methods(block, methods, virtual)
    virtual.servers = servers


def _weight(block: Statement, default: int) -> int:
    if statement := block.take("weight"):
        return values.whole_number(statement.value, statement.line, values.MAX_IPVS_WEIGHT)
    return default


def _read_methods(block: Statement, own: list[Statement | None], virtual: VirtualServer) -> None:
    default = block.take(*_METHOD)
    nat = Method(block.line, "ipip", (f"with no lb_kind, keepalived uses NAT. {reasons.NAT}",))
    statements = (statement or default for statement in own)
    modes.set_forward(virtual, [_method(each) if each else nat for each in statements])


def _method(statement: Statement) -> Method:
    method, *options = (word.lower() for word in statement.words(len(statement.arguments)))
    if method == "tun":
        return _tunnel(options, statement.line)
    if statement.value.lower() == "dr":
        return Method(statement.line, "direct")
    if method in ("nat", "fnat", "fullnat"):
        return Method(statement.line, "ipip", (reasons.NAT,))
    raise statement.line.error("write NAT, DR or TUN")


def _tunnel(options: list[str], line: Line) -> Method:
    words, given, checksum = iter(options), {"type": "ipip", "port": "0"}, False
    for word in words:
        if word in given:
            given[word] = next(words, "")
        elif word in ("nocsum", "csum", "remcsum"):
            checksum = word != "nocsum"
        else:
            raise line.error(f"{word!r} is no option of TUN; write type, port, csum or nocsum")
    return modes.tunnel(line, given["type"], values.port(given["port"], line), checksum)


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
