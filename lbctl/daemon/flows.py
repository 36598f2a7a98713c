"""Lists the connection table."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from lbctl.addresses import Address, Prefix, format_endpoint
from lbctl.api.types import FlowRow
from lbctl.datapath.balancer import DataPath
from lbctl.datapath.flows import Entry


@dataclass(frozen=True)
class Selection:
    service: str | None = None
    backend: Address | None = None
    client: Prefix | None = None
    vip: Address | None = None
    port: int | None = None
    protocol: str | None = None
    limit: int | None = None

    def admits(self, entry: Entry) -> bool:
        flow = entry.flow
        return (
            self.vip in (None, flow.vip)
            and self.port in (None, flow.port)
            and self.protocol in (None, flow.protocol)
            and (self.client is None or flow.client in self.client)
        )


def listing(datapath: DataPath, selection: Selection) -> Iterator[bytes]:
    """JSON lines, in batches of bounded size, some of them empty."""
    programs, members = datapath.programs, datapath.writer.members
    owners: dict[int, tuple[str, str] | None] = {}

    def owner(member: int) -> tuple[str, str] | None:
        if member not in owners:
            service, backend = members.service_name(member), members.address(member)
            wanted = selection.service in (None, service) and selection.backend in (None, backend)
            owners[member] = (service, str(backend)) if wanted else None
        return owners[member]

    left = selection.limit
    for table in programs.flows.values():
        for batch in table.entries(programs.clock, lambda member: owner(member) is not None):
            rows = [_row(entry, owners) for entry in batch if selection.admits(entry)][:left]
            yield "".join(json.dumps(row) + "\n" for row in rows).encode()
            if left is not None and (left := left - len(rows)) == 0:
                return


def _row(entry: Entry, owners: dict[int, tuple[str, str] | None]) -> FlowRow:
    flow, (service, backend) = entry.flow, owners[entry.member] or ("", "")
    return FlowRow(
        service=service,
        protocol=flow.protocol,
        client=format_endpoint(flow.client, flow.client_port),
        vip=format_endpoint(flow.vip, flow.port),
        backend=backend,
        state=entry.state.name.lower(),
        idle=entry.idle_seconds,
    )
