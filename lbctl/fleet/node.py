"""This balancer as a member of a fleet, for as long as its `[fleet]` table stays the same."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection, Iterator

from lbctl.addresses import parse_address
from lbctl.config.fleet import Fleet
from lbctl.control.changes import Changes
from lbctl.control.maintenance import Maintenance
from lbctl.control.reconciler import Balancer
from lbctl.errors import LbctlError
from lbctl.fleet import agreement, flow_counts
from lbctl.fleet.failures import EtcdError
from lbctl.fleet.flow_counts import FlowCounts
from lbctl.fleet.held_revision import HeldRevision
from lbctl.fleet.reporter import Reporter
from lbctl.fleet.roster import REPORT, NodeReport
from lbctl.fleet.session import Session
from lbctl.fleet.shared_health import SharedHealth
from lbctl.fleet.shared_history import SharedHistory
from lbctl.fleet.shared_services import SharedServices

_REPORT_SECONDS = 0.2
_DISPUTE_SECONDS = 1
_CAMPS_SHOWN = 4
_CONTEST_SECONDS = 5
_FORCE = "if that is meant, add --force"

log = logging.getLogger("lbctl")


class Member:
    def __init__(
        self,
        settings: Fleet,
        balancer: Balancer,
        changes: Changes,
        upkeep: Maintenance,
        held: HeldRevision,
        portrait: Reporter,
    ) -> None:
        self._balancer, self._upkeep, self._held, self._portrait = balancer, upkeep, held, portrait
        self.session = Session(settings, balancer.interface)
        self.services = SharedServices(self.session, held, changes)
        self.jury = SharedHealth(self.session, balancer.monitor, self._withdraw)
        self.tally = FlowCounts(self.session, self._count)
        self._past = SharedHistory(
            self.session, lambda: balancer.decisions.histories(balancer.config), balancer.touch
        )
        self._drains = 0  # under way
        self._tables_due: float | None = None
        self._lost: bool | None = None

    async def run(self) -> None:
        session, self._balancer.decisions.past = self.session, self._past
        async with asyncio.TaskGroup() as group:
            for job in (self._report(), session.mirror.run(), session.presence.run()):
                group.create_task(job)
            for job in (self.services.follow(), self.services.sweep()):
                group.create_task(job)
            for job in (self.jury.run(), self.tally.run(), self._past.run()):
                group.create_task(job)

    def about(self) -> NodeReport:
        return self._portrait.about(
            self.session.identity, self._drains > 0, self.jury.isolated, self.services.problem
        )

    def warnings(self) -> Iterator[str]:
        running = f"revision {self._held.number}" if self._held.revision else "its file's services"
        if problem := self.session.problem:
            yield f"{problem}; this balancer goes on with {running}"
        if problem := self.services.problem:
            yield f"{problem.splitlines()[0]}; this balancer goes on with {running}"

    @contextlib.asynccontextmanager
    async def stepping_out(self) -> AsyncIterator[None]:
        """Refuses unless another balancer stays in. Each says that it is going before it looks at
        the others, so two that drain at once cannot rely on each other."""
        self._drains += 1
        try:
            await self._declare()
            await self.session.mirror.until(
                lambda: self._has_stand_in() or not self._has_precedence(), _CONTEST_SECONDS
            )
            if not self._has_stand_in():
                raise LbctlError(f"no other balancer of the fleet would take the traffic; {_FORCE}")
            yield
        finally:
            self._drains -= 1
            self.session.publish(REPORT, self.about())

    async def _declare(self) -> None:
        self.session.publish(REPORT, self.about())
        while True:
            try:
                return await self.session.presence.flush()
            except EtcdError as error:
                if not self.session.presence.joined:  # which outlasts an election
                    raise LbctlError(
                        f"this may be the last balancer, and {error}; {_FORCE}"
                    ) from None
                await asyncio.sleep(_REPORT_SECONDS)

    def _has_stand_in(self) -> bool:
        return any(not other.leaving for other in self._able().values())

    def _has_precedence(self) -> bool:
        """Of those that would all leave, the last by name stays."""
        return any(name > self.session.name for name in self._able())

    def _able(self) -> dict[str, NodeReport]:
        """The other balancers that could take this one's traffic."""
        members = dict(self.session.roster.nodes)
        own = members.pop(self.session.name, None)
        idle = ("down", "withdrawn") if own and own.bgp == "announcing" else ()
        return {
            n: m for n, m in members.items() if not (m.drained or m.node_problem or m.bgp in idle)
        }

    async def _report(self) -> None:
        while True:
            self._held.changed.clear()
            began = time.thread_time()
            self._portrait.fleet_size = len(self.session.roster.nodes) or 1
            self.session.publish(REPORT, about := self.about())
            self._show_tables(about)
            self._log_session()
            # With thousands of VIPs this takes a while, and may have a fiftieth of a core.
            pause = min(max(_REPORT_SECONDS, 50 * (time.thread_time() - began)), 2)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._held.changed.wait()

    def _show_tables(self, about: NodeReport) -> None:
        """Every service's digest is a lot to send to all, so one balancer speaks for those that
        agree with it, and only in a disagreement that lasts."""
        session, now = self.session, time.monotonic()
        members = session.roster.nodes
        if len({each.digest for each in members.values()}) < 2:
            self._tables_due = None
            session.publish(agreement.TABLES, None)
        elif self._tables_due is None:
            self._tables_due = now + _DISPUTE_SECONDS
        elif now >= self._tables_due:
            self._tables_due = now + _DISPUTE_SECONDS
            shown = {digest for _, digest in agreement.camps(members)[:_CAMPS_SHOWN]}
            alike = [name for name, each in members.items() if each.digest == about.digest]
            speaks = about.digest in shown and session.name == min(alike, default=None)
            session.publish(agreement.TABLES, self._portrait.tables() if speaks else None)

    def _log_session(self) -> None:
        session, extra = self.session, {"kind": "fleet"}
        if session.presence.joined and not session.problem:
            if self._lost is not False:
                log.info("in the fleet as %s", session.name, extra=extra)
            self._lost = False
        elif not self._lost and (problem := session.presence.problem):
            log.warning("out of touch with the fleet: %s", problem, extra=extra)
            self._lost = True

    def _withdraw(self, reason: str | None) -> None:
        if reason:
            self._balancer.node_problems["fleet"] = reason
        else:
            self._balancer.node_problems.pop("fleet", None)
        self._balancer.touch()
        self._held.changed.set()

    async def _count(
        self, wanted: Collection[flow_counts.Member]
    ) -> tuple[int, dict[flow_counts.Member, int]]:
        revision, counts = self._held.number, dict.fromkeys(wanted, 0)
        census, members = await self._upkeep.census(), self._balancer.datapath.writer.members
        async with self._balancer.lock:
            for service, address in wanted:
                with contextlib.suppress(KeyError, ValueError):  # it has no such backend
                    member = members.ids[members.service_ids[service]][parse_address(address)]
                    counts[service, address] = census.open_flows[member]
        return revision, counts
