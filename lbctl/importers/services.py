"""Virtual servers as services."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from lbctl.addresses import Address, format_endpoint
from lbctl.config.conflicts import MAX_MEMBERS
from lbctl.config.schema import MAX_SERVICES
from lbctl.config.service import MAX_FRONTENDS
from lbctl.importers import reasons
from lbctl.importers.backends import backend_tables, is_host
from lbctl.importers.model import Endpoint, Table, VirtualServer
from lbctl.importers.notes import Line, Notes

Owners = dict[tuple[str, Address, int], Line]


@dataclass(frozen=True)
class Translation:
    """What one virtual server became: no service, one, or one for each set of VIPs."""

    services: dict[str, Table]
    notes: Notes


def translate(virtual_servers: Sequence[VirtualServer]) -> Iterator[Translation]:
    owners: Owners = {}
    claimed = [_claim(virtual, owners) for virtual in virtual_servers]
    vips = {vip for _, vip, _ in owners}
    names: set[str] = set()
    members = 0
    for virtual, endpoints in zip(virtual_servers, claimed, strict=True):
        backends = backend_tables(virtual, vips) if endpoints else []
        services = {}
        for addresses, ports in _grids(endpoints).items():
            names.add(name := _name(virtual, addresses[0], ports[0], names))
            members += len(backends)
            _require_within(len(names), MAX_SERVICES, "services", virtual.line)
            _require_within(members, MAX_MEMBERS, "backends in all", virtual.line)
            services[name] = _table(virtual, addresses, ports, backends)
        yield Translation(services, virtual.notes)


def _require_within(number: int, limit: int, what: str, line: Line) -> None:
    if number > limit:
        raise line.error(f"goes past the limit of {limit} {what}; split the file among balancers")


def _claim(virtual: VirtualServer, owners: Owners) -> list[Endpoint]:
    if virtual.protocol == "sctp":
        virtual.notes.add(virtual.line, reasons.SCTP)
        return []
    claimed = []
    for endpoint in virtual.endpoints:
        if obstacle := _obstacle(virtual.protocol, endpoint, owners):
            virtual.notes.add(endpoint.line, f"left out: {obstacle}")
        else:
            owners[virtual.protocol, endpoint.address, endpoint.port] = endpoint.line
            claimed.append(endpoint)
    _require_within(len(owners), MAX_FRONTENDS, "pairs of VIP and port", virtual.line)
    return claimed


def _obstacle(protocol: str, endpoint: Endpoint, owners: Owners) -> str | None:
    if not endpoint.port:
        return "it takes every port; write a service that lists the ports in use"
    if not is_host(endpoint.address):
        return "a VIP is a unicast address that other hosts can reach; write a service with one"
    if owner := owners.get((protocol, endpoint.address, endpoint.port)):
        shown = format_endpoint(endpoint.address, endpoint.port)
        return f"{protocol} {shown} is defined at {owner.place} already; merge the two"
    return None


def _grids(endpoints: Sequence[Endpoint]) -> dict[tuple[Address, ...], list[int]]:
    """A service answers on every VIP at every port, so only ports with the same VIPs share one."""
    by_port = defaultdict(list)
    for endpoint in endpoints:
        by_port[endpoint.port].append(endpoint.address)
    grids = defaultdict(list)
    for port, addresses in by_port.items():
        grids[tuple(addresses)].append(port)
    return grids


def _name(virtual: VirtualServer, vip: Address, port: int, taken: Container[str]) -> str:
    given = re.sub(r"[^A-Za-z0-9_]+", "-", virtual.name).strip("-")[:48]
    name = given or re.sub(r"[.:]+", "-", f"{virtual.protocol}.{vip}.{port}")
    if name in taken:
        name = f"{name}-{port}"
    if name not in taken:
        return name
    return next(each for number in count(2) if (each := f"{name}-{number}") not in taken)


def _table(
    virtual: VirtualServer, vips: Sequence[Address], ports: list[int], backends: list[Table]
) -> Table:
    return {
        "vip": str(vips[0]) if len(vips) == 1 else [str(vip) for vip in vips],
        "port": ports[0] if len(ports) == 1 else ports,
        "protocol": virtual.protocol,
        "backends": backends,
        **virtual.settings,
    }
