"""What each route of the API does."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lbctl import files
from lbctl.addresses import Address, Flow, parse_address
from lbctl.api import types
from lbctl.config import edits
from lbctl.config.edits import Editor
from lbctl.control.changes import Changes, Terms
from lbctl.control.maintenance import Maintenance
from lbctl.control.reconciler import Balancer
from lbctl.datapath.layout import Verdict
from lbctl.errors import LbctlError
from lbctl.fleet.fleet import Fleet
from lbctl.health.target import printable
from lbctl.logs import Events
from lbctl.server import explain, flows, metrics, openapi
from lbctl.server.capture import Capturer, Wanted, parse_verdicts
from lbctl.server.status import Reports

_WITHDRAWAL_SECONDS = 10

log = logging.getLogger("lbctl")


@dataclass(frozen=True)
class Call:
    path: Mapping[str, str]
    query: Any  # the route's query model
    body: Mapping[str, Any]
    by_root: bool
    user: str = ""  # for the fleet's history

    @property
    def service(self) -> str:
        return self.path["service"]

    @property
    def address(self) -> Address:
        try:
            return parse_address(self.path["address"])
        except ValueError as error:
            raise LbctlError(f"{self.path['address']!r}: {error}") from None

    @property
    def values(self) -> Mapping[str, Any]:
        return dict(self.body.get("values", {}))

    @property
    def terms(self) -> Terms:
        force, dry_run = self.body.get("force", False), self.body.get("dry_run", False)
        return Terms(force, dry_run, self.by_root, self.user)


class Handlers:
    """A handler returns its answer, or yields the pieces of a stream."""

    def __init__(
        self, balancer: Balancer, changes: Changes, upkeep: Maintenance, fleet: Fleet
    ) -> None:
        self._fleet = fleet
        self._balancer, self._changes, self._upkeep = balancer, changes, upkeep
        self.reports = Reports(balancer, changes, upkeep, fleet)
        self._capturer = Capturer(balancer)
        self._events = Events()
        log.addHandler(self._events)

    async def status(self, call: Call) -> types.Status:
        return await self._status(call.query.brief)

    async def metrics(self) -> bytes:
        snapshot, monitor = await self.reports.snapshot(), self._balancer.monitor
        status, fleet = self.reports.status(snapshot), self._fleet.status()
        return await asyncio.to_thread(metrics.render, status, snapshot, monitor, fleet)

    async def services(self, call: Call) -> list[types.ServiceStatus]:
        return (await self._status(brief=False))["services"]

    async def service(self, call: Call) -> types.ServiceStatus:
        snapshot = await self.reports.snapshot()
        edits.require_service(snapshot.config, call.service)
        return snapshot.service(call.service)

    async def open_flows(self, call: Call) -> types.OpenFlows:
        census, members = await self._upkeep.census(), self._balancer.datapath.writer.members
        async with self._balancer.lock:
            edits.require_backend(self._balancer.config, call.service, call.address)
            member = members.ids[members.service_ids[call.service]][call.address]
        elsewhere, doubt = await self._fleet.flows_elsewhere(call.service, call.address)
        here = census.open_flows[member]
        return types.OpenFlows(flows=here + elsewhere, here=here, incomplete=doubt)

    async def add_service(self, call: Call) -> types.Outcome:
        return await self._edit(call, lambda e: e.add_service(call.service, call.values))

    async def set_service(self, call: Call) -> types.Outcome:
        return await self._edit(call, lambda e: e.set_service(call.service, call.values))

    async def remove_service(self, call: Call) -> types.Outcome:
        return await self._edit(call, lambda e: e.remove_service(call.service))

    async def add_backend(self, call: Call) -> types.Outcome:
        return await self._edit(
            call, lambda e: e.add_backend(call.service, call.address, call.values)
        )

    async def set_backend(self, call: Call) -> types.Outcome:
        if (running := self._balancer.config.services.get(call.service)) and running.discover:
            edits.require_backend(self._balancer.config, call.service, call.address)
        return await self._edit(
            call, lambda e: e.set_backend(call.service, call.address, call.values)
        )

    async def remove_backend(self, call: Call) -> types.Outcome:
        return await self._edit(call, lambda e: e.remove_backend(call.service, call.address))

    async def apply(self, call: Call) -> types.Outcome:
        text, source = call.body["text"], printable(call.body.get("source", "request"), 200)
        return await self._edit(call, lambda e: e.replace_services(text, source), whole=True)

    async def reload(self, call: Call) -> types.Outcome:
        return await asyncio.shield(self._changes.reload(call.terms))

    async def explain(self, call: Call) -> types.Explanation:
        try:
            flow = Flow.parse(call.query.protocol, call.query.client, call.query.vip)
        except ValueError as error:
            raise LbctlError(str(error)) from None
        async with self._balancer.lock:
            return explain.explain(self._balancer, flow)

    async def flows(self, call: Call) -> AsyncGenerator[bytes]:
        self._require_known(call.query.service)
        batches = flows.listing(self._balancer.datapath, flows.Selection(**dict(call.query)))
        while (batch := await asyncio.to_thread(next, batches, None)) is not None:
            yield batch

    def capture(self, call: Call) -> AsyncGenerator[bytes]:
        query = dict(call.query)
        self._require_known(query["service"])
        verdicts = query.pop("verdict") or parse_verdicts("vip")
        if Verdict.PASSED in verdicts and not call.by_root:
            raise LbctlError("only root may capture the host's own traffic")
        return self._capturer.capture(Wanted(verdicts, **query))

    async def events(self, call: Call) -> AsyncGenerator[bytes]:
        with self._events.subscription() as queue:
            yield b""
            while event := await queue.get():
                yield json.dumps(event, default=str).encode() + b"\n"

    async def bgp(self, call: Call) -> types.BgpStatus:
        return self.reports.bgp()

    async def drain(self, call: Call) -> types.BgpStatus:
        if not (bgp := self._balancer.config.bgp):
            raise LbctlError(
                "there is no [bgp] table, so no routes to withdraw; change the router's"
            )
        if not await asyncio.shield(self._drain(call.terms.force)):
            raise LbctlError("the drain is stored, but ExaBGP has not confirmed it; see: lbctl bgp")
        await asyncio.sleep(bgp.converge)
        return self.reports.bgp()

    async def resume(self, call: Call) -> types.BgpStatus:
        await asyncio.shield(self._set_drained(False))
        return self.reports.bgp()

    async def fleet(self, call: Call) -> types.FleetStatus:
        return self._fleet.status()

    async def fleet_history(self, call: Call) -> list[types.FleetRevision]:
        return await self._fleet.history()

    async def fleet_export(self, call: Call) -> types.FleetExport:
        return await self._fleet.export(call.query.revision)

    async def fleet_rollback(self, call: Call) -> types.Outcome:
        services = self._fleet.require_member().services
        return await asyncio.shield(services.roll_back(call.body.get("revision"), call.terms))

    async def fleet_push(self, call: Call) -> types.Outcome:
        return await asyncio.shield(self._fleet.require_member().services.push(call.terms))

    async def fleet_leave(self, call: Call) -> types.Outcome:
        return await asyncio.shield(self._fleet.leave(call.terms))

    async def openapi(self, call: Call) -> dict[str, Any]:
        return await asyncio.to_thread(openapi.describe)

    async def _status(self, brief: bool) -> types.Status:
        snapshot = await self.reports.snapshot()
        status = self.reports.status(snapshot)
        status["services"] = await asyncio.to_thread(list, snapshot.services(brief))
        return status

    async def _edit(
        self, call: Call, operation: Callable[[Editor], None], whole: bool = False
    ) -> types.Outcome:
        """Once begun, a change is finished even if its caller goes away."""
        return await asyncio.shield(self._fleet.edit(operation, call.terms, whole))

    async def _drain(self, force: bool) -> bool:
        async with self._fleet.stepping_out(force):
            return await self._set_drained(True)

    async def _set_drained(self, drained: bool) -> bool:
        balancer, announcer = self._balancer, self._balancer.announcer
        async with balancer.lock:
            try:
                await asyncio.to_thread(balancer.store.save_drained, drained)
                balancer.unstored_drain = None
            except files.NotWritten as error:
                what = "drain" if drained else "resumption"
                balancer.unstored_drain = f"the node's {what} will not outlast a restart: {error}"
                log.warning("%s", balancer.unstored_drain, extra={"kind": "node"})
            if announcer.drained != drained:
                log.warning("node %s", "drained" if drained else "resumed", extra={"kind": "node"})
            announcer.drained = drained
            balancer.announce()
        return await announcer.speaker.settled(_WITHDRAWAL_SECONDS)

    def _require_known(self, service: str | None) -> None:
        if service is not None:
            edits.require_service(self._balancer.config, service)
