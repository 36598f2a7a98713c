"""Keeps an ExaBGP running and connected: adopts one, or starts one, again and again."""

import asyncio
import errno
import logging
import time

from lbctl.announce.exabgp import dial
from lbctl.announce.exabgp.client import Client, Desired
from lbctl.announce.exabgp.instance import Instance
from lbctl.announce.exabgp.setup import PeerSetup, Setup
from lbctl.announce.exabgp.view import View, log
from lbctl.bgp.protocol import Report
from lbctl.errors import LbctlError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_STEADY = 30.0  # a run this long resets the pause
_DIAL_AFTER, _DIAL_AGAIN = 2.0, 15.0


class Supervisor:
    def __init__(self, instance: Instance, desired: Desired, view: View) -> None:
        self.last_error: str | None = None
        self.pid: int | None = None
        self.client: Client | None = None
        self.reported = asyncio.Event()
        self._instance, self._desired, self._view = instance, desired, view
        self._heard = time.monotonic()
        self._beat = asyncio.Event()
        self._logged: str | None = None

    def heartbeat(self) -> None:
        self._heard = time.monotonic()
        self._beat.set()

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            self._fail(await self._attempt())
            if time.monotonic() - began > _STEADY:
                pause = _FIRST_PAUSE
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            await self._until_daemon_is_well()

    async def _attempt(self) -> str:
        """Returns why it is over. ExaBGP is ended, unless the fault is the daemon's own."""
        try:
            reason = await self._serve()
        except (LbctlError, OSError) as error:
            reason = str(error)
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                return reason
        except Exception as error:
            logging.getLogger("lbctl").exception("the BGP speaker failed")
            reason = repr(error)
        try:
            await self._instance.kill()
        except OSError as error:
            reason += f", and it cannot be ended: {error}"
        return reason

    async def _serve(self) -> str:
        assert self._desired.setup
        if not (adopted := self._instance.pid()):
            await self._instance.kill()  # a relay may have outlived its ExaBGP
            self._instance.start(self._desired.setup)
        streams = await self._instance.connect()
        self.pid = pid = self._instance.pid()
        self._logged = None
        log(logging.INFO, f"{'adopted' if adopted else 'started'} ExaBGP, process {pid}", pid=pid)
        self.client = Client(self._instance, streams, self._desired)
        dialling = asyncio.create_task(self._keep_dialling())
        try:
            return await self.client.run(self._take)
        finally:
            dialling.cancel()
            self.pid = self.client = None
            self._view.lose()

    def _take(self, report: Report) -> None:
        self._view.take(report)
        self.reported.set()
        self.reported.clear()

    def _fail(self, reason: str) -> None:
        self.last_error = f"ExaBGP stopped: {reason}"
        if self._logged != reason:
            log(logging.ERROR, self.last_error, error=reason)
        self._logged = reason

    async def _until_daemon_is_well(self) -> None:
        """Or the routes that the relay withdrew for want of a heartbeat would come right back."""
        setup = self._desired.setup
        if setup and time.monotonic() - self._heard >= setup.bgp.linger:
            self._beat.clear()
            await self._beat.wait()

    async def _keep_dialling(self) -> None:
        due: dict[PeerSetup, float] = {}
        while setup := self._desired.setup:
            now = time.monotonic()
            stuck = [peer for peer in setup.peers if self._state(setup, peer) != "established"]
            due = {peer: due.get(peer, now + _DIAL_AFTER) for peer in stuck}
            ripe = [p for p in stuck if due[p] <= now and self._state(setup, p) == "connecting"]
            due.update(dict.fromkeys(ripe, now + _DIAL_AGAIN))
            await asyncio.gather(asyncio.sleep(0.5), *(self._dial(setup, peer) for peer in ripe))

    def _state(self, setup: Setup, peer: PeerSetup) -> str | None:
        session = self._view.sessions.get(setup.session(peer))
        return session["state"] if session else None

    async def _dial(self, setup: Setup, peer: PeerSetup) -> None:
        problem = await dial.problem(peer)
        if problem and self._state(setup, peer) in ("connecting", "opening"):
            self._view.note_error(setup.session(peer), problem)
