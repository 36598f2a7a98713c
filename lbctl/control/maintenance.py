"""What the daemon does by the clock."""

import asyncio
import contextlib
import logging
import time
from array import array

from lbctl import caches, libc, systemd
from lbctl.api.types import Rates
from lbctl.control.reconciler import Balancer
from lbctl.datapath import layout
from lbctl.datapath.balancer import Census
from lbctl.datapath.crowding import Crowding
from lbctl.errors import LbctlError
from lbctl.kernel.bpf import RingReader
from lbctl.worker import Worker

_BEAT_SECONDS = 0.5
_SWEEP_SECONDS = 30
_HUNG_SECONDS = 60
_REPORTS_A_BEAT = 256


log = logging.getLogger("lbctl")


class Maintenance:
    def __init__(self, balancer: Balancer) -> None:
        self._balancer, self._datapath = balancer, balancer.datapath
        self._sweeper, self._saver = Worker("sweeper"), Worker("saver")
        self._sweeping = asyncio.Lock()
        self._census = Census({4: 0, 6: 0}, array("I", bytes(4 * layout.MEMBER_IDS)))
        self._census_basis: object = None
        self._totals = time.monotonic(), self._read_totals()
        self._mtu_reports = RingReader(self._datapath.maps.mtu_reports, self._hear_of_mtu)
        self._reports_left = _REPORTS_A_BEAT
        self._writer_seen = time.monotonic()
        self.rates = Rates(packets=0, bytes=0, drops=0, new_flows=0)
        self.save_problem: str | None = None
        self.crowding = Crowding.of(self._datapath.writer.counters.events())

    async def vouch(self) -> None:
        """Tells BGP and systemd that the daemon works. A large change may hold the writer for
        seconds, which must not cost the routes; one that holds it for a minute has hung."""
        while True:
            if (
                time.monotonic() - max(self._writer_seen, self._datapath.writer.active_at)
                < _HUNG_SECONDS
            ):
                self._balancer.announcer.speaker.heartbeat()
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(_BEAT_SECONDS)

    async def beat(self) -> None:
        balancer, loop = self._balancer, asyncio.get_running_loop()
        while True:
            async with balancer.lock:
                balancer.look_at_interface()
                await balancer.writer.run(self._tidy)
            self._writer_seen = time.monotonic()
            if balancer.path_mtus.expire(time.monotonic()):
                balancer.touch()
            self._reports_left = _REPORTS_A_BEAT
            loop.add_reader(self._mtu_reports.ring.fd, self._mtu_reports.drain)
            self._measure_rates()
            events = self._datapath.writer.counters.events()
            self.crowding = self.crowding.after(events, time.monotonic())
            await asyncio.sleep(_BEAT_SECONDS)

    async def sweep(self) -> None:
        """Reads the tables without the lock, and takes it only to free the IDs."""
        balancer = self._balancer
        while True:
            async with self._sweeping:
                async with balancer.lock:
                    mark = self._datapath.writer.members.mark()
                self._census = await self._sweeper.run(self._datapath.census, mark)
                async with balancer.lock:
                    await balancer.writer.run(self._datapath.release, mark)
                    self._datapath.writer.settle(self._census.open_flows)
                    await balancer.writer.run(self._datapath.writer.arena.shrink)
            caches.trim(len(balancer.hops) + len(balancer.config.vips))
            await self._sweeper.run(_return_free_memory)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def census(self) -> Census:
        """Counted afresh if a packet has been forwarded since the last count, or it has aged."""
        async with self._sweeping:
            forwarded = self._datapath.writer.counters.verdicts()["forwarded"]
            period = self._census.entries[4] + self._census.entries[6] and time.monotonic() // 2
            if (basis := (forwarded, period, id(self._balancer.config))) != self._census_basis:
                self._census = await self._sweeper.run(self._datapath.census)
                self._census_basis = basis
            return self._census

    async def save(self) -> None:
        while True:
            await self._balancer.decisions.has_unsaved.wait()
            await self.save_now()
            await asyncio.sleep(5 if self.save_problem else 0.05)

    async def save_now(self) -> None:
        balancer, decisions = self._balancer, self._balancer.decisions
        names, decisions.unsaved = decisions.unsaved, set()
        decisions.has_unsaved.clear()
        try:
            memories = {name: decisions.memory_of(balancer.config, name) for name in names}
            await self._saver.run(balancer.store.save_services, memories)
        except (LbctlError, OSError) as error:
            if not self.save_problem:
                log.error("health will not survive a restart: %s", error)
            self.save_problem = f"health will not survive a restart: {error}"
            decisions.unsaved |= names
            decisions.has_unsaved.set()
        else:
            self.save_problem = None

    def _tidy(self) -> None:
        self._datapath.writer.arena.reclaim_if_short()
        if self._balancer.mode and (interface := self._balancer.interface):
            with contextlib.suppress(
                LbctlError, OSError
            ):  # the interface is going; that is reported
                if self._datapath.programs.restore_filters(interface):
                    log.warning("the TC filters were taken off %s, and are back", interface.name)

    def _hear_of_mtu(self, record: bytes) -> bool:
        balancer = self._balancer
        if balancer.path_mtus.learn(record, balancer.config, balancer.network.hops):
            balancer.touch()
        self._reports_left -= 1
        if self._reports_left <= 0:  # a flood of forged reports waits for the next beat
            asyncio.get_running_loop().remove_reader(self._mtu_reports.ring.fd)
        return self._reports_left > 0

    def _read_totals(self) -> tuple[int, int, int, int]:
        writer = self._datapath.writer
        verdicts = writer.counters.verdicts()
        return (
            verdicts["forwarded"] + verdicts["fragmented"],
            sum(writer.counters.members(writer.members.high_water)[1::2]),
            sum(count for name, count in verdicts.items() if name.startswith("drop_")),
            writer.counters.events()["flow_miss"],
        )

    def _measure_rates(self) -> None:
        (then, before), now = self._totals, time.monotonic()
        if now - then < 1:
            return
        self._totals = now, (totals := self._read_totals())
        packets, size, drops, flows = (
            round(max(0, new - old) / (now - then), 1)
            for old, new in zip(before, totals, strict=True)
        )
        self.rates = Rates(packets=packets, bytes=size, drops=drops, new_flows=flows)


def _return_free_memory() -> None:
    """glibc keeps each thread's peak otherwise."""
    if trim := getattr(libc.LIBRARY, "malloc_trim", None):
        trim(0)
