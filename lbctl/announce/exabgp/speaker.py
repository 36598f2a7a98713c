"""The daemon's whole view of BGP."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from lbctl.addresses import Address, Vip
from lbctl.announce.exabgp.client import Desired
from lbctl.announce.exabgp.instance import Instance
from lbctl.announce.exabgp.setup import Setup, resolve
from lbctl.announce.exabgp.supervisor import Supervisor
from lbctl.announce.exabgp.view import View, log
from lbctl.api.types import BgpStatus
from lbctl.config.bgp import Bgp
from lbctl.decide.routes import RouteIntent
from lbctl.kernel.netlink import Link

__all__ = ["Setup", "Speaker"]

_WITHDRAWAL_TIME = 5.0


class Speaker:
    def __init__(self, run_dir: Path) -> None:
        self._instance = Instance(run_dir / "bgp")
        self._desired = Desired()
        self._view = View(self._desired)
        self._supervisor = Supervisor(self._instance, self._desired, self._view)
        self._supervising: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    @staticmethod
    def prepare(
        bgp: Bgp | None, links: Mapping[int, Link], interface: str, vips: frozenset[Address]
    ) -> Setup | None:
        """Changes nothing. Raises LbctlError if `bgp` cannot work on this host."""
        return resolve(bgp, links, interface, vips) if bgp else None

    async def configure(self, setup: Setup | None) -> None:
        """Starts, adopts, reconfigures or stops ExaBGP, in the background."""
        if setup != self._desired.setup:
            self._desired.setup = setup
            self._desired.revise()
        if setup and not self._supervising:
            self._supervising = asyncio.create_task(self._supervise(self._stopping))
            self._stopping = None
        elif not setup and not self._stopping:
            self._stopping = asyncio.create_task(self._stop(self._let_go()))

    def update(self, intents: Mapping[Vip, RouteIntent]) -> None:
        """Every VIP. Until the first call, whatever stands is left standing."""
        if intents != self._desired.intents:
            self._desired.intents = dict(intents)
            self._desired.revise()

    def heartbeat(self) -> None:
        """Without one for `linger`, everything is withdrawn."""
        self._desired.heartbeat = True
        self._desired.changed.set()
        self._supervisor.heartbeat()

    async def settled(self, timeout: float) -> bool:
        """Whether ExaBGP acknowledged in time everything that was asked so far. If so,
        `status` is no older than this call."""
        if self._stopping:
            return bool((await asyncio.wait([self._stopping], timeout=timeout))[0])
        self._desired.revise()  # an earlier report may have missed a session that has come up since
        serial = self._desired.serial
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._desired.setup and (self._view.settled or 0) < serial:
                    await self._supervisor.reported.wait()
                return True
        return False

    async def close(self, keep_routes: bool) -> None:
        if not keep_routes:
            await self._withdraw()
            await self.configure(None)
        elif client := self._supervisor.client:
            self.heartbeat()  # the next daemon gets the whole of `linger`
            client.tell()
        if last := self._stopping or self._let_go():
            await asyncio.wait([last])

    @property
    def problem(self) -> str | None:
        """Why ExaBGP is not running, or not with the settings that it should have."""
        if client := self._supervisor.client:
            return client.problem
        return self._supervisor.last_error if self._desired.setup else None

    def status(self, drained: bool) -> BgpStatus:
        setup = self._desired.setup
        return BgpStatus(
            enabled=setup is not None,
            drained=drained,
            speaker_pid=self._supervisor.pid if setup else None,
            last_error=self._supervisor.last_error if setup else None,
            peers=self._view.peers(setup) if setup else [],
            routes=self._view.routes(setup) if setup else [],
        )

    async def _withdraw(self) -> None:
        if not (setup := self._desired.setup) or not (self._supervisor.pid or self._instance.pid()):
            return
        intents = self._desired.intents or {}
        self.update(dict.fromkeys(intents, RouteIntent("withdraw", "lbctl is stopping")))
        self.heartbeat()
        # Routes may stand unseen: before the relay's first report, or kept through a restart.
        unseen = not self._view.connected or setup.bgp.graceful_restart > 0
        if not await self.settled(_WITHDRAWAL_TIME):
            await self.configure(None)
            await self.settled(_WITHDRAWAL_TIME)
        waited = 0 if unseen else self._view.routeless_for()
        await asyncio.sleep(max(0, setup.bgp.converge - waited))

    def _let_go(self) -> asyncio.Task[None] | None:
        task, self._supervising = self._supervising, None
        if task:
            task.cancel()
        return task

    async def _supervise(self, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.wait([after])
        await self._supervisor.run()

    async def _stop(self, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.wait([after])
        try:
            pid = self._instance.pid()
            await self._instance.stop()
        except OSError as error:
            log(logging.ERROR, f"cannot stop ExaBGP: {error}", error=str(error))
        else:
            if pid:
                log(logging.INFO, f"stopped ExaBGP, process {pid}", pid=pid)
