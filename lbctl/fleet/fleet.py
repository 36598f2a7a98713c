"""The daemon's side of `[fleet]`: joining and leaving as the file says, and what the API asks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from lbctl.addresses import Address
from lbctl.api import types
from lbctl.config import edits
from lbctl.config.edits import Editor
from lbctl.config.schema import Config
from lbctl.control.changes import Changes, Terms
from lbctl.control.maintenance import Maintenance
from lbctl.control.reconciler import Balancer
from lbctl.errors import LbctlError
from lbctl.fleet import agreement, keys, reporter, revisions
from lbctl.fleet.agreement import Tables
from lbctl.fleet.etcd import Etcd
from lbctl.fleet.held_revision import HeldRevision
from lbctl.fleet.ledger import Ledger
from lbctl.fleet.node import Member
from lbctl.fleet.reporter import Reporter
from lbctl.fleet.session import default_name

_FIRST_CONTACT_SECONDS = 1.5


class Fleet:
    """There is one also without `[fleet]`, when it has no member."""

    def __init__(self, balancer: Balancer, changes: Changes, upkeep: Maintenance) -> None:
        self._balancer, self._changes, self._upkeep = balancer, changes, upkeep
        self.held = HeldRevision(balancer, changes)
        self._portrait = Reporter(balancer, self.held)
        self.member: Member | None = None
        self._running: asyncio.Task[None] | None = None
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        changes.after_reload = self.follow_settings

    async def first_config(self) -> Config:
        """With the services of the copy on disk, or else etcd's, or else the file's."""
        written = self._changes.written
        if not written.fleet:
            return written
        async with contextlib.aclosing(Etcd(written.fleet)) as etcd:
            return await self.held.start(Ledger(etcd)) or written

    async def follow_settings(self, starting: bool = False) -> None:
        """Call it with the lock on changes, or before there can be any."""
        settings = self._changes.written.fleet
        if self.member and self.member.session.settings == settings:
            return
        if member := self.member:
            await self.close(parting=True)
            member.jury.dissolve()
        if not settings:
            if member or starting:
                await self.held.forget()
            return
        self.member = Member(
            settings, self._balancer, self._changes, self._upkeep, self.held, self._portrait
        )
        self._running = asyncio.create_task(self.member.run())
        self._running.add_done_callback(self._ended)

    async def settle(self) -> None:
        """Gives etcd a moment, so that a daemon that says it is ready is also up to date."""
        if not self.member:
            return
        session, services = self.member.session, self.member.services

        def settled() -> bool:
            stored = keys.HEAD in session.mirror.entries or not self.held.config.services
            return bool(session.presence.joined and stored and services.is_current)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CONTACT_SECONDS):
                while not (settled() or session.presence.problem or services.problem):
                    await asyncio.sleep(0.01)

    async def close(self, parting: bool) -> None:
        """A balancer that is only restarting leaves its keys for the next daemon."""
        member, running, self.member = self.member, self._running, None
        if member and running:
            self._balancer.decisions.past = None
            running.cancel()
            await asyncio.wait([running])
            if parting:
                await member.session.presence.part()
            await member.session.etcd.aclose()

    def require_member(self) -> Member:
        if not self.member:
            raise LbctlError(f"{self._changes.path} has no [fleet] table; add one, and reload")
        return self.member

    async def edit(
        self, operation: Callable[[Editor], None], terms: Terms, whole: bool = False
    ) -> types.Outcome:
        if self.member:
            return await self.member.services.edit(operation, terms, whole)
        return await self._changes.edit(operation, terms)

    async def leave(self, terms: Terms) -> types.Outcome:
        self.require_member()
        if not terms.by_root:
            raise LbctlError("only root may take a balancer out of its fleet")

        def rewrite(content: str) -> str:
            services = revisions.document(self.held.texts())
            return edits.without_fleet(content, self._changes.written, services)

        return await self._changes.rewrite(rewrite, terms)

    async def history(self) -> list[types.FleetRevision]:
        return [
            types.FleetRevision(
                revision=h.number, time=h.time, user=h.user, node=h.node, summary=h.summary
            )
            for h in await self.require_member().session.ledger.history()
        ]

    async def export(self, number: int | None) -> types.FleetExport:
        ledger, worker = self.require_member().session.ledger, self._changes.worker
        if number is None:
            async with self._changes.lock:
                number, texts = self.held.number, await worker.run(self.held.texts)
        else:
            chunks = await ledger.fetch(head := await ledger.head_of(number), {})
            texts = (await worker.run(revisions.Revision.assemble, head, chunks)).texts
        return types.FleetExport(revision=number, text=revisions.document(texts))

    @contextlib.asynccontextmanager
    async def stepping_out(self, force: bool) -> AsyncIterator[None]:
        guarded = self.member if not (force or self._balancer.announcer.drained) else None
        async with guarded.stepping_out() if guarded else contextlib.nullcontext():
            yield

    async def flows_elsewhere(self, service: str, address: Address) -> tuple[int, str | None]:
        """The other balancers' open flows, and why that may not be all."""
        if not (member := self.member):
            return 0, None
        counts = await member.tally.elsewhere((service, str(address)), self.held.number)
        silent = [name for name, count in counts.items() if count is None]
        doubt = f"no count from {', '.join(silent[:5])}" if silent else None
        return sum(filter(None, counts.values())), member.session.problem or doubt

    def status(self) -> types.FleetStatus:
        """From memory. Out of touch with etcd, it shows the others as they last were."""
        member, own = self.member, self._portrait.tables()
        session = member.session if member else None
        name = session.name if session else default_name(self._balancer.interface)
        members = dict(session.roster.nodes) if session else {}
        shown = [session.roster.read(n, agreement.TABLES, Tables) for n in members if session]
        members[name] = member.about() if member else self._portrait.about()
        rows = reporter.balancers(members, {each.digest: each for each in (*shown, own) if each})
        connected = bool(session and not session.problem)
        return types.FleetStatus(
            enabled=member is not None,
            name=name,
            connected=connected,
            current=not (member and member.services.problem),
            agree=(connected or not member) and all(row["agrees"] for row in rows),
            revision=self.held.number,
            shared_health=bool(member and member.jury.sharing),
            isolated=bool(member and member.jury.isolated),
            warnings=list(self.warnings()),
            tables=own.services,
            balancers=rows,
        )

    def warnings(self) -> Iterator[str]:
        if not self.member:
            return
        yield from self.member.warnings()
        if self.held.save_problem:
            yield self.held.save_problem
        written = self._changes.written.services
        if self.held.revision and written and written != self.held.config.services:
            yield f"the services in {self._changes.path} give way to the fleet's; delete them there"

    def _ended(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
