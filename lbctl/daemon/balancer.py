"""The one loop from desired state to actual state."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lbctl.addresses import Address
from lbctl.config.schema import Config
from lbctl.config.service import Service, same
from lbctl.daemon import access, probing
from lbctl.daemon.announcer import Announcer
from lbctl.daemon.network import Network, log_changes
from lbctl.daemon.path_mtu import PathMtus
from lbctl.daemon.store import Memory, Store
from lbctl.daemon.worker import Worker
from lbctl.datapath import programs
from lbctl.datapath.balancer import DataPath
from lbctl.datapath.hop import Hop
from lbctl.decide.history import History
from lbctl.decide.membership import GoodSet, Membership, decide, with_history
from lbctl.decide.plan import ServicePlan
from lbctl.decide.routes import Readiness
from lbctl.discovery.tracker import Tracker
from lbctl.errors import LbctlError
from lbctl.fleet.past import Own, Past
from lbctl.health.monitor import Monitor, Standings
from lbctl.health.target import Target
from lbctl.health.watch import Watch
from lbctl.kernel import netlink
from lbctl.kernel.hooks import Mode
from lbctl.kernel.netlink import Link

log = logging.getLogger("lbctl")


class Balancer:
    """Whatever may change the desired state calls `touch`, and `reconcile` does the rest."""

    def __init__(self, config: Config, datapath: DataPath, network: Network) -> None:
        self.config, self.datapath, self.network = config, datapath, network
        self.declared = config  # as written, where `config` is as it runs
        self.node_obstacles: dict[str, str] = {}  # why others want the VIPs withdrawn, by who
        self.store = Store(config.node.state_dir, config.node.interface)
        self.announcer = Announcer(Path(config.node.run_dir), self.store)
        self.path_mtus = PathMtus()
        self.writer = Worker("writer")
        self.lock = asyncio.Lock()  # held from deciding a change until it is in the maps
        self.discovery = Tracker(config, self._adopted)
        self._configuring = asyncio.Lock()  # an edit and a discovery take turns
        remembered = self.store.load_services()
        self.monitor = Monitor(
            self._aim, self.touch, {n: m.standings for n, m in remembered.items()}
        )
        self.memberships: dict[str, Membership] = {}
        self.hops: Mapping[Address, Hop] = {}
        self.interface: Link | None = None
        self.mode: Mode | None = None
        self.write_failure: str | None = None
        self.unsaved: set[str] = set(remembered)
        self.has_unsaved = asyncio.Event()
        self._good: dict[str, GoodSet] = {name: m.good for name, m in remembered.items()}
        self._histories = {name: m.history for name, m in remembered.items() if m.history}
        self.past: Past | None = None  # in a fleet
        self._readiness: dict[str, Readiness] = {}
        self._reviews: dict[str, asyncio.TimerHandle] = {}
        self._dirty: set[str] = set()
        self._wake = asyncio.Event()

    def touch(self, services: Iterable[str] = ()) -> None:
        self._dirty.update(services)
        self._wake.set()

    @property
    def obstacle(self) -> str | None:
        """Why this node cannot serve at all."""
        name = self.config.node.interface
        if self.interface is None:
            return f"{name} no longer exists; run lbctl reload when it is back"
        if self.mode is None:
            return f"the XDP program is no longer attached to {name}; run: lbctl reload"
        return None if self.interface.up else f"{name} is down"

    def preview(self, config: Config) -> tuple[dict[str, Standings], dict[str, Membership]]:
        """The decisions for the services that a configuration would change."""
        return self._decisions(self.discovery.merge(config).running)

    def _decisions(self, config: Config) -> tuple[dict[str, Standings], dict[str, Membership]]:
        old, now = self.config, time.time()
        leaving = {
            frontend: name
            for name in old.services.keys() - config.services.keys()
            for frontend in old.services[name].frontends
        }
        current = old.services if self.memberships else {}  # nothing is, until the first change
        reseeded = old.node.hash_seed != config.node.hash_seed
        standings, decided = {}, {}
        for name, service in config.services.items():
            if not reseeded and same(service, current.get(name)):
                continue
            renamed = (leaving[key] for key in service.frontends if key in leaving)
            former = name if name in current else next(renamed, name)
            standings[name] = self.monitor.standings(name, service, former)
            decided[name] = self._decide(former, service, standings[name], config, now)
        return standings, decided

    def _decide(
        self, name: str, service: Service, standings: Standings, config: Config, now: float
    ) -> Membership:
        decided = decide(service, standings, self._good.get(name, {}), config.node.hash_seed, now)
        if not service.second_chance:
            return decided
        before = self._histories.get(name)
        if not before and name in self.memberships:  # it is being switched on
            before = History.of(self.memberships[name].plan, now)
        past = self.past
        return with_history(
            service, decided, before, now, lambda basis: past.of(name, basis) if past else ()
        )

    def vet(self, config: Config) -> Link:
        """Returns the interface, or raises if this host cannot run the configuration."""
        interface = netlink.xdp_interface(self.network.links, config.node.interface)
        probing.require_probeable(config, self.network.links)
        Announcer.check(config, self.network.links)
        access.group_id(config)
        return interface

    async def configure(self, config: Config) -> None:
        """Returns once the configuration is live. If it raises, the old one still is."""
        async with self._configuring:
            try:
                await self.discovery.consult(config)
                await self._change(config, services_only=False)
            finally:
                self.discovery.prune()

    async def _rediscover(self) -> None:
        async with self._configuring:
            if self.discovery.is_stale():
                await self._change(self.declared, services_only=True)

    async def _change(self, declared: Config, services_only: bool) -> None:
        merger = self.discovery.merge(declared)
        config = merger.running
        try:
            await self.network.track(config, config.backend_addresses.union(self.hops))
            interface = None if services_only else self.vet(declared)
            async with self.lock:
                standings, decided = self._decisions(config)
                plans = self._plans(config, decided)
                await self._reroute()
                if services_only:
                    await self.writer.run(self.datapath.apply, plans, self.hops)
                else:
                    await self.writer.run(
                        self.datapath.configure, config, plans, self.hops, interface
                    )
                gone = self.memberships.keys() - config.services.keys()
                self.config, self.declared = config, declared
                self.discovery.commit(merger)
                self.monitor.configure(config.services, standings)
                self._commit(decided, gone)
                for name, seen in standings.items():  # a verdict may have come meanwhile
                    if self.monitor.standings(name, config.services[name]) != seen:
                        self.touch([name])
                self.look_at_interface()
        finally:
            await self.network.track(self.config, self.config.backend_addresses)
            self.touch()

    async def reconcile(self) -> None:
        await asyncio.gather(self._follow_touches(), self.discovery.follow(self._rediscover))

    async def _follow_touches(self) -> None:
        while True:
            await self._wake.wait()
            async with self.lock:
                self._wake.clear()
                self.look_at_interface()
                await self._reroute()
                await self._redecide()
                self.announce()
            await self.announcer.follow(self.config, self.network.links)

    def announce(self) -> None:
        obstacle = self.obstacle or next(iter(self.node_obstacles.values()), None)
        self.announcer.update(self.config, obstacle, self._readiness)

    def look_at_interface(self) -> None:
        before, name = self.obstacle, self.config.node.interface
        self.interface = interface = netlink.named(self.network.links, name)
        # Being out of descriptors is no sign that the program has gone.
        with contextlib.suppress(OSError):
            directory = self.datapath.maps.directory
            self.mode = programs.hook(interface, directory).mode() if interface else None
        if self.obstacle != before:
            level = logging.ERROR if self.obstacle else logging.INFO
            news = self.obstacle or f"forwarding on {name}, in {self.mode} mode"
            log.log(level, "%s", news, extra={"kind": "node"})
            self.touch()

    def warnings(self) -> Iterator[str | None]:
        yield from (self.obstacle, *self.node_obstacles.values(), self.write_failure)
        yield from self.discovery.warnings()

    def memory_of(self, name: str) -> Memory | None:
        service = self.config.services.get(name)
        if not service or not (service.check or service.slow_start or service.second_chance):
            return None
        return Memory(
            self.monitor.standings(name, service), self._good[name], self._histories.get(name)
        )

    def histories(self) -> Own:
        services = self.config.services
        return {
            n: (h, services[n].second_chance_history)
            for n, h in self._histories.items()
            if n in services
        }

    def _adopted(self, name: str) -> Iterable[Address]:
        members = self.datapath.writer.members
        return (
            dict(members.listed(members.service_ids[name])) if name in members.service_ids else ()
        )

    async def _reroute(self) -> None:
        before, hops = self.hops, self.path_mtus.narrow(self.network.hops)
        if hops is before:
            return
        changed = {address: hop for address, hop in hops.items() if before.get(address) != hop}
        # A new address is routed with the plan that brings it.
        if known := {address: hop for address, hop in changed.items() if address in before}:
            await self.writer.run(self.datapath.writer.reroute, known)
        log_changes(before, changed)
        self.hops = hops
        if any(a in before and before[a].trouble != hop.trouble for a, hop in changed.items()):
            self._readiness = {name: self._ready(name) for name in self.memberships}

    async def _redecide(self) -> None:
        names, self._dirty = self._dirty & self.memberships.keys(), set()
        now, decided = time.time(), {}
        for name in names:
            service = self.config.services[name]
            standings = self.monitor.standings(name, service)
            decided[name] = self._decide(name, service, standings, self.config, now)
            if len(decided) % 16 == 0:
                await asyncio.sleep(0)  # a backend of every service has changed; let probes run
        try:
            if any(new.plan != self.memberships[name].plan for name, new in decided.items()):
                plans = self._plans(self.config, decided)
                await self.writer.run(self.datapath.apply, plans, self.hops)
        except (LbctlError, OSError) as error:
            if self.write_failure != (failure := f"the tables cannot be updated: {error}"):
                log.error("%s", failure, extra={"kind": "node"})
            self.write_failure = failure
            asyncio.get_running_loop().call_later(1, self.touch, names)
        else:
            self.write_failure = None if names else self.write_failure
            self._commit(decided, set())

    def _plans(self, config: Config, decided: Mapping[str, Membership]) -> dict[str, ServicePlan]:
        return {n: (decided.get(n) or self.memberships[n]).plan for n in config.services}

    def _commit(self, decided: Mapping[str, Membership], gone: set[str]) -> None:
        for name in gone:
            del self.memberships[name], self._readiness[name], self._good[name]
            self._histories.pop(name, None)
        for name, membership in decided.items():
            _log_condition(name, self.memberships.get(name), membership)
            self.memberships[name], self._good[name] = membership, membership.good
            self._readiness[name] = self._ready(name)
            self._note_history(name, membership.history)
            self._review(name, membership.review_at)
        self.unsaved.update(decided, gone)
        if self.unsaved:
            self.has_unsaved.set()

    def _note_history(self, name: str, history: History | None) -> None:
        before = self._histories.pop(name, None)
        if history:
            self._histories[name] = history
            if self.past and history is not before:
                self.past.stale.set()

    def _review(self, name: str, at: float | None) -> None:
        if timer := self._reviews.pop(name, None):
            timer.cancel()
        if at:
            delay = max(0.001, at - time.time())
            self._reviews[name] = asyncio.get_running_loop().call_later(delay, self.touch, [name])

    def _ready(self, name: str) -> Readiness:
        service, membership = self.config.services[name], self.memberships[name]
        serving = [member.address for member in membership.plan.members if member.weight]
        watches = self.monitor.by_service.get(name)
        return Readiness(
            name,
            service.announce,
            membership.condition,
            membership.reason,
            reachable=any(
                not self.hops[address].by(service.forward).trouble for address in serving
            ),
            confirmed=not watches or any(watches[a].standing.confirmed for a in serving),
        )

    def _aim(self, watch: Watch, vip: Address) -> Target:
        service, members = self.config.services[watch.services[0]], self.datapath.writer.members
        return probing.aim(watch, vip, self.interface, service, self.hops, self.network, members)


def _log_condition(name: str, old: Membership | None, new: Membership) -> None:
    if new.condition != (old.condition if old else "healthy") and new.condition != "starting":
        level = logging.INFO if new.condition == "healthy" else logging.WARNING
        extra = {"kind": "service", "fields": {"service": name, "condition": new.condition}}
        log.log(level, "service %s is %s: %s", name, new.condition, new.reason, extra=extra)
