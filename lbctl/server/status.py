"""Describes the running balancer, in the API's terms."""

import asyncio
import os
import time
from collections.abc import Iterator

from lbctl import __version__
from lbctl.api import types
from lbctl.control.changes import Changes
from lbctl.control.maintenance import Maintenance
from lbctl.control.reconciler import Balancer
from lbctl.fleet.fleet import Fleet
from lbctl.server.snapshot import Snapshot


class Reports:
    def __init__(
        self, balancer: Balancer, changes: Changes, upkeep: Maintenance, fleet: Fleet
    ) -> None:
        self._fleet = fleet
        self._balancer, self._changes, self._upkeep = balancer, changes, upkeep
        self.started = time.time()
        self.listener_problems: dict[str, str] = {}

    async def snapshot(self) -> Snapshot:
        self._file_is_applied = await asyncio.to_thread(self._changes.file_is_applied)
        census = await self._upkeep.census()
        async with self._balancer.lock:
            return Snapshot(self._balancer, census)

    def bgp(self) -> types.BgpStatus:
        announcer = self._balancer.announcer
        status = announcer.speaker.status(announcer.drained)
        status["warnings"] = list(filter(None, [self._balancer.unstored_drain]))
        return status

    def status(self, snapshot: Snapshot) -> types.Status:
        """Without the services, which are long enough to be worth another thread."""
        balancer = self._balancer
        balancer.look_at_interface()
        return types.Status(
            release=__version__,
            pid=os.getpid(),
            time=time.time(),
            started=self.started,
            config=str(self._changes.path),
            interface=balancer.config.node.interface,
            mode=balancer.mode,
            programmed=balancer.mode is not None and not balancer.write_problem,
            warnings=[warning for warning in self._warnings(snapshot) if warning],
            last_reload=self._changes.last_reload,
            rates=self._upkeep.rates,
            verdicts={k: n for k, n in snapshot.verdicts.items() if not k.startswith("drop_")},
            drops=snapshot.drops,
            events=snapshot.events,
            flow_tables=snapshot.flow_tables,
            filters=balancer.datapath.filters.status(),
            bgp=self.bgp(),
            fleet=self._fleet_summary(),
            services=[],
        )

    def _fleet_summary(self) -> types.FleetSummary | None:
        if not self._fleet.member:
            return None
        fleet = self._fleet.status()
        return types.FleetSummary(
            name=fleet["name"],
            revision=fleet["revision"],
            balancers=len(fleet["balancers"]),
            connected=fleet["connected"],
            agree=fleet["agree"],
        )

    def _warnings(self, snapshot: Snapshot) -> Iterator[str | None]:
        balancer, changes = self._balancer, self._changes
        yield from (*balancer.warnings(), self._upkeep.save_problem)
        yield from (generic_mode_warning(balancer), balancer.announcer.problem)
        yield from (balancer.announcer.speaker.problem, balancer.unstored_drain, changes.unstored)
        yield self._upkeep.crowding.warning(snapshot.events, time.monotonic())
        yield from (*self.listener_problems.values(), *self._fleet.warnings())
        if balancer.announcer.drained:
            yield "the node is drained; undo that with: lbctl node resume"
        if not self._file_is_applied:
            yield f"{changes.path} has changes that are not applied; see: lbctl reload --dry-run"


def generic_mode_warning(balancer: Balancer) -> str | None:
    if balancer.mode != "generic":
        return None
    refusal = balancer.datapath.native_refusal
    cause = f"native mode failed: {refusal}" if refusal else "it was attached that way"
    warning = f"XDP runs in GENERIC mode, which is several times slower; {cause}"
    index = balancer.interface.index if balancer.interface else 0
    if ports := [link.name for link in balancer.network.links.values() if link.master == index]:
        cure = "; ".join(f"ethtool -K {port} gro off" for port in ports[:4])
        warning += f". GRO on its ports merges packets that are then too big to forward: {cure}"
    return warning
