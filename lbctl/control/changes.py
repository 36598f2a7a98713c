"""Changes of configuration: rereading the file, and edits that go to both file and maps."""

import asyncio
import contextlib
import errno
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lbctl import files
from lbctl.api.types import Outcome, ReloadStatus, ServiceChange
from lbctl.config import schema, text, trust
from lbctl.config.edits import Editor
from lbctl.config.schema import Config
from lbctl.config.service import same
from lbctl.control.reconciler import Balancer
from lbctl.datapath import cost
from lbctl.decide import difference
from lbctl.errors import LbctlError
from lbctl.worker import Worker

_FIXED_KEYS = ("interface", "xdp_mode", "pin_dir", "run_dir", "state_dir")
_MOST_LOGGED = 20

log = logging.getLogger("lbctl")


@dataclass(frozen=True)
class Terms:
    force: bool = False
    dry_run: bool = False
    by_root: bool = True
    user: str = "root"


def refuse_losses(source: object, old: Mapping[str, int], new: Config, force: bool) -> None:
    if not force and (lost := difference.losses(old, new.services)):
        raise LbctlError(
            f"{source}: this would remove {' and '.join(lost[:5])}; if that is meant, add --force"
        )


def refuse_overflow(source: object, lost: int, force: bool) -> list[str]:
    """Returns the warning, if the loss is allowed."""
    cost = f"the lower flows.capacity forgets {lost:,} open flows, which may then break"
    if lost and not force:
        raise LbctlError(f"{source}: {cost}; if that is meant, add --force")
    return [cost] if lost else []


class Changes:
    """One at a time."""

    def __init__(self, balancer: Balancer, path: Path, content: bytes) -> None:
        self._balancer, self.path = balancer, path
        self._content = content  # of the file, when it was last applied
        self._on_disk = content  # which lacks any drain that could not be written
        self.unstored: str | None = None
        self.written = balancer.declared  # what that content means
        self.holds_revision = False  # the services that run are a fleet's, and not the file's
        self.after_reload: Callable[[], Awaitable[None]] | None = None
        self.lock = asyncio.Lock()
        self.worker = Worker("configuration")
        self.last_reload = ReloadStatus(at=time.time(), error=None)
        self.applied = asyncio.Event()

    def file_is_applied(self) -> bool:
        try:
            return files.read(self.path, text.MAX_FILE_BYTES) == self._on_disk
        except OSError as error:  # being out of descriptors is no sign of an edit
            return error.errno in (errno.EMFILE, errno.ENFILE)

    def text(self) -> str:
        return text.decode(self._content, self.path)

    async def reload(self, terms: Terms) -> Outcome:
        async with self.lock:
            try:
                content, written = await self.worker.run(self._read)
                outcome = await self._change(self._to_run(written), terms, None)
            except LbctlError as error:
                if not terms.dry_run:
                    if str(error) != self.last_reload["error"]:
                        log.error("reload refused: %s", error, extra={"kind": "reload"})
                    self.last_reload = ReloadStatus(at=time.time(), error=str(error))
                raise
            if not terms.dry_run:
                self._content, self._on_disk, self.unstored = content, content, None
                self.last_reload = ReloadStatus(at=time.time(), error=None)
                log.info("reloaded %s", self.path, extra={"kind": "reload"})
                await self._now_written(written)
            return outcome

    async def edit(self, operation: Callable[[Editor], None], terms: Terms) -> Outcome:
        def draft() -> tuple[str, Config]:
            if self.written.fleet:
                raise LbctlError("this balancer has just joined a fleet; try again")
            editor = Editor(self.text(), self._balancer.declared)
            operation(editor)
            return editor.draft.finish(str(self.path))

        return await self._edit(draft, terms)

    async def rewrite(self, rewrite: Callable[[str], str], terms: Terms) -> Outcome:
        """An edit that may reach beyond the services."""

        def draft() -> tuple[str, Config]:
            edited = rewrite(self.text())
            return edited, self._familiar(schema.parse(edited, str(self.path)))

        return await self._edit(draft, terms)

    async def review(
        self, config: Config, terms: Terms, source: object, edited: bool = True
    ) -> list[ServiceChange]:
        """Raises unless the change may be made. This and `enact` need the lock."""
        self._permit(config, terms, source)
        if edited and not terms.by_root:
            running, own = self._balancer.declared.services, self._balancer.own_addresses
            await self.worker.run(
                trust.require_from_member, config.services, running, own, str(source)
            )
        self._balancer.vet(config)
        # Compiling takes seconds, which must pass before the balancer's lock is taken.
        await self.worker.run(self._balancer.datapath.filters.prepare, config.node.filters)
        return await self.describe(config, terms.dry_run)

    async def enact(self, config: Config, changes: list[ServiceChange]) -> None:
        try:
            await self._balancer.configure(config)
        except OSError as error:
            raise LbctlError(f"the change cannot be applied: {error.strerror}") from None
        self.applied.set()
        for change in changes[:_MOST_LOGGED]:
            summary = "; ".join(change["details"][:_MOST_LOGGED])
            extra = {"kind": "change", "fields": dict(change)}
            log.info("service %s %s: %s", change["service"], change["change"], summary, extra=extra)

    async def stop(self) -> None:
        """Waits for the change under way, and lets no other begin."""
        await self.lock.acquire()

    def _read(self) -> tuple[bytes, Config]:
        try:
            content = files.read(self.path, text.MAX_FILE_BYTES)
        except OSError as error:
            raise LbctlError(f"{self.path}: cannot be read: {error.strerror}") from None
        config = schema.parse(text.decode(content, self.path), str(self.path))
        return content, self._familiar(config)

    def _familiar(self, config: Config) -> Config:
        """Services that have not changed keep their identity, which makes comparing them free."""
        old = self._balancer.declared.services
        services = {n: old[n] if old.get(n) == new else new for n, new in config.services.items()}
        return replace(config, services=services)

    def _to_run(self, written: Config) -> Config:
        running = self._balancer.declared.services
        if not written.fleet or not self.holds_revision:
            return written
        if written.services not in ({}, running, self.written.services):
            raise LbctlError(
                f"{self.path}: with [fleet], the services live in etcd; delete them here, "
                f"or give them to the whole fleet with: lbctl apply {self.path}"
            )
        trust.require_from_etcd(running, running, written, (), str(self.path))
        return replace(written, services=running)

    async def _now_written(self, written: Config) -> None:
        self.written = written
        if self.after_reload:
            await self.after_reload()

    async def _edit(self, draft: Callable[[], tuple[str, Config]], terms: Terms) -> Outcome:
        async with self.lock:
            if not await self.worker.run(self.file_is_applied):
                raise self._edited_by_hand()
            edited, config = await self.worker.run(draft)
            content = await self.worker.run(text.encode_like, edited, self._content)
            if len(content) > text.MAX_FILE_BYTES:
                raise LbctlError(f"{self.path} would grow past {text.MAX_FILE_BYTES >> 20} MiB")
            outcome = await self._change(config, terms, content)
            if outcome["applied"]:
                await self._now_written(config)
            return outcome

    async def _change(self, config: Config, terms: Terms, content: bytes | None) -> Outcome:
        changes = await self.review(config, terms, self.path, edited=content is not None)
        outcome = Outcome(applied=not terms.dry_run, changes=changes, warnings=[])
        outcome["settings"] = difference.settings(self._balancer.declared, config)
        if config.flows != self._balancer.declared.flows:
            lost = await self.worker.run(self._balancer.datapath.overflow, config)
            outcome["warnings"] += refuse_overflow(self.path, lost, terms.force or terms.dry_run)
        if terms.dry_run:
            return outcome
        # The file comes first: it is the truth, so a daemon that dies here finishes on restart.
        before = self._content
        if content is not None:
            try:
                await self._store(content)
            except files.NotWritten as error:
                if not difference.only_drains(self._balancer.declared.services, config.services):
                    raise
                self._content = content
                self.unstored = (
                    f"a change of drains will not outlast a restart or a reload: {error}"
                )
                outcome["warnings"].append(self.unstored)
        try:
            await self.enact(config, changes)
        except BaseException:
            with contextlib.suppress(LbctlError):
                await self._store(before)
            self._content = before
            raise
        return outcome

    async def _store(self, content: bytes) -> None:
        try:
            if content != self._on_disk:
                await self.worker.run(files.replace_if_unchanged, self.path, self._on_disk, content)
        except files.ChangedMeanwhile:
            raise self._edited_by_hand() from None
        self._content, self._on_disk, self.unstored = content, content, None

    def _permit(self, config: Config, terms: Terms, source: object) -> None:
        old = self._balancer.declared
        for key in _FIXED_KEYS:
            if getattr(old.node, key) != getattr(config.node, key):
                raise LbctlError(
                    f"{self.path}: node.{key} cannot change while the daemon runs; "
                    "put it back, or stop the daemon and start it again"
                )
        sizes = {
            name: len(service.backends) for name, service in self._balancer.config.services.items()
        }
        refuse_losses(source, sizes, config, terms.force)

    async def describe(self, config: Config, with_shares: bool) -> list[ServiceChange]:
        """Working out the shares builds every table twice more, so only a dry run does."""
        balancer = self._balancer
        old, current = balancer.declared, dict(balancer.memberships)
        decided = await balancer.preview(config) if with_shares else {}
        reseeded = old.node.hash_seed != config.node.hash_seed
        running = balancer.discovery.merge(config).running
        lost = await self.worker.run(cost.flows_lost, balancer.datapath, balancer.config, running)

        def describe(name: str) -> ServiceChange:
            was, now = old.services.get(name), config.services.get(name)
            plans = (side[name].plan if name in side else None for side in (current, decided))
            return ServiceChange(
                service=name,
                change="removed" if not now else "changed" if was else "added",
                details=difference.details(was, now)
                + ["hash_seed changed"] * reseeded
                + list(difference.risks(was, now, reseeded)),
                flows=lost[name],
                moved=difference.moved_share(*plans) if with_shares else None,
            )

        names = [
            name
            for name in {**old.services, **config.services}
            if reseeded or lost[name] or not same(old.services.get(name), config.services.get(name))
        ]
        return await self.worker.run(list, map(describe, names))

    def _edited_by_hand(self) -> LbctlError:
        return LbctlError(
            f"{self.path} has changed since it was last applied; nothing was done. "
            "See the difference with: lbctl reload --dry-run; then run lbctl reload, or undo it"
        )
