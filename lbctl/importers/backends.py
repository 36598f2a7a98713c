"""Real servers as the backends of a service."""

from collections.abc import Container

from lbctl.addresses import Address, Vip, parse_vip
from lbctl.importers.model import RealServer, Table, VirtualServer
from lbctl.placement.maglev import MAX_BACKENDS

MAX_WEIGHT = 65535


def is_unicast(address: Vip) -> bool:
    try:
        parse_vip(str(address))
    except ValueError:
        return False
    return True


def backend_tables(virtual: VirtualServer, vips: Container[Address]) -> list[Table]:
    servers = _usable(virtual, vips)
    if len(servers) > MAX_BACKENDS:
        raise virtual.line.error(
            f"has {len(servers)} real servers, and the limit is {MAX_BACKENDS}; split it"
        )
    if not servers:
        virtual.notes.add(virtual.line, "has no backends, so it serves nothing; add some")
    ports = sorted({endpoint.port for endpoint in virtual.endpoints if endpoint.port})
    heaviest = max((server.weight for server in servers), default=0)
    tables = []
    for server in servers:
        _note_port(virtual, server, ports)
        table: Table = {"address": str(server.address), "weight": _fit(virtual, server, heaviest)}
        tables.append(table | {"backup": True} if server.backup else table)
    return tables


def _usable(virtual: VirtualServer, vips: Container[Address]) -> list[RealServer]:
    kept: dict[Address, RealServer] = {}
    for server in virtual.servers:
        if server.address in vips or not is_unicast(server.address):
            reason = (
                "a backend is not loopback or a VIP; give its own address, even if it is this host"
            )
            virtual.notes.add(server.line, f"left out: {reason}")
        elif (first := kept.setdefault(server.address, server)) is not server:
            reason = f"a service lists an address once, and {first.line.place} has this one"
            virtual.notes.add(server.line, f"left out: {reason}; give it an address of its own")
    return list(kept.values())


def _note_port(virtual: VirtualServer, server: RealServer, ports: list[int]) -> None:
    if server.port and (others := [port for port in ports[:10] if port != server.port]):
        listed = ", ".join(map(str, others[:8])) + (" and more" if others[8:] else "")
        reason = (
            f"lbctl does not rewrite ports: packets arrive for port {listed}, not {server.port}; "
            "have the backend listen there"
        )
        checked = ", and review the check's port" if "check" in virtual.settings else ""
        virtual.notes.add(server.line, reason + checked)


def _fit(virtual: VirtualServer, server: RealServer, heaviest: int) -> int:
    if heaviest <= MAX_WEIGHT or not server.weight:
        return server.weight
    weight = max(1, round(server.weight * MAX_WEIGHT / heaviest))
    reason = f"weights end at {MAX_WEIGHT}, so {server.weight} is scaled to {weight}; review it"
    virtual.notes.add(server.line, reason)
    return weight
