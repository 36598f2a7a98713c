"""The one loop from desired state to actual state."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lbctl.addresses import Address
from lbctl.announce.announcer import Announcer
from lbctl.config.schema import Config
from lbctl.control import access, probing
from lbctl.control.plan import Decisions
from lbctl.control.store import Store
from lbctl.datapath import programs
from lbctl.datapath.balancer import DataPath
from lbctl.datapath.hop import Hop
from lbctl.decide.membership import Membership
from lbctl.decide.routes import Readiness
from lbctl.discovery.tracker import Tracker
from lbctl.errors import LbctlError
from lbctl.health.checker import Checker
from lbctl.health.monitor import Monitor
from lbctl.health.target import Target
from lbctl.kernel import netlink
from lbctl.kernel.hooks import Mode
from lbctl.kernel.netlink import Link
from lbctl.network.path_mtu import PathMtus
from lbctl.network.watcher import Network, log_changes
from lbctl.placement.plan import ServicePlan
from lbctl.worker import Worker

log = logging.getLogger("lbctl")


class Balancer:
    """Whatever may change the desired state calls `touch`, and `reconcile` does the rest."""

    def __init__(self, config: Config, datapath: DataPath, network: Network) -> None:
        self.config, self.datapath, self.network = config, datapath, network
        self.declared = config  # as written, where `config` is as it runs
        self.node_problems: dict[str, str] = {}  # why others want the VIPs withdrawn, by who
        self.store = Store(config.node.state_dir, config.node.interface)
        self.announcer = Announcer(Path(config.node.run_dir), self.store)
        self.path_mtus = PathMtus()
        self.writer = Worker("writer")
        self.lock = asyncio.Lock()  # held from deciding a change until it is in the maps
        self.discovery = Tracker(config, self._adopted)
        self._configuring = asyncio.Lock()  # an edit and a discovery take turns
        remembered = self.store.load_services()
        self.monitor = Monitor(self._aim, self.touch, {n: m.states for n, m in remembered.items()})
        self.decisions = Decisions(self.monitor, remembered, self.touch)
        self.memberships: Mapping[str, Membership] = self.decisions.memberships
        self.hops: Mapping[Address, Hop] = {}
        self.interface: Link | None = None
        self.mode: Mode | None = None
        self.write_problem: str | None = None
        self.unstored_drain: str | None = None
        self._readiness: dict[str, Readiness] = {}
        self._dirty: set[str] = set()
        self._wake = asyncio.Event()

    def touch(self, services: Iterable[str] = ()) -> None:
        self._dirty.update(services)
        self._wake.set()

    @property
    def problem(self) -> str | None:
        """Why this node cannot serve at all."""
        name = self.config.node.interface
        if self.interface is None:
            return f"{name} no longer exists; run lbctl reload when it is back"
        if self.mode is None:
            return f"the XDP program is no longer attached to {name}; run: lbctl reload"
        return None if self.interface.up else f"{name} is down"

    @property
    def own_addresses(self) -> list[Address]:
        """The interface's first address of each family that is not a VIP."""
        link = netlink.named(self.network.links, self.config.node.interface)
        found = (link and link.address(version, self.config.vips) for version in (4, 6))
        return [address for address in found if address]

    async def preview(self, config: Config) -> dict[str, Membership]:
        """The decisions for the services that a configuration would change."""
        running = self.discovery.merge(config).running
        return (await self.decisions.make(running, self.decisions.changed(self.config, running)))[1]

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
                changed = self.decisions.changed(self.config, config)
                standings, decided = await self.decisions.make(config, changed)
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
                    if self.monitor.states(name, config.services[name]) != seen:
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
        problem = self.problem or next(iter(self.node_problems.values()), None)
        self.announcer.update(self.config, problem, self._readiness)

    def look_at_interface(self) -> None:
        before, name = self.problem, self.config.node.interface
        self.interface = interface = netlink.named(self.network.links, name)
        # Being out of descriptors is no sign that the program has gone.
        with contextlib.suppress(OSError):
            directory = self.datapath.maps.directory
            self.mode = programs.hook(interface, directory).mode() if interface else None
        if self.problem != before:
            level = logging.ERROR if self.problem else logging.INFO
            news = self.problem or f"forwarding on {name}, in {self.mode} mode"
            log.log(level, "%s", news, extra={"kind": "node"})
            self.touch()

    def warnings(self) -> Iterator[str | None]:
        yield from (self.problem, *self.node_problems.values(), self.write_problem)
        yield from self.discovery.warnings()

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
        if any(a in before and before[a].problem != hop.problem for a, hop in changed.items()):
            self._readiness = {name: self._ready(name) for name in self.memberships}

    async def _redecide(self) -> None:
        names, self._dirty = self._dirty & self.memberships.keys(), set()
        _, decided = await self.decisions.make(self.config, zip(names, names, strict=True))
        try:
            if any(new.plan != self.memberships[name].plan for name, new in decided.items()):
                plans = self._plans(self.config, decided)
                await self.writer.run(self.datapath.apply, plans, self.hops)
        except (LbctlError, OSError) as error:
            if self.write_problem != (failure := f"the tables cannot be updated: {error}"):
                log.error("%s", failure, extra={"kind": "node"})
            self.write_problem = failure
            asyncio.get_running_loop().call_later(1, self.touch, names)
        else:
            self.write_problem = None if names else self.write_problem
            self._commit(decided, set())

    def _plans(self, config: Config, decided: Mapping[str, Membership]) -> dict[str, ServicePlan]:
        return {n: (decided.get(n) or self.memberships[n]).plan for n in config.services}

    def _commit(self, decided: Mapping[str, Membership], gone: set[str]) -> None:
        self.decisions.commit(decided, gone)
        self._readiness.update({name: self._ready(name) for name in decided})
        for name in gone:
            del self._readiness[name]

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
                not self.hops[address].by(service.forward).problem for address in serving
            ),
            confirmed=not watches or any(watches[a].state.confirmed for a in serving),
        )

    def _aim(self, watch: Checker, vip: Address) -> Target:
        service, members = self.config.services[watch.services[0]], self.datapath.writer.members
        return probing.aim(watch, vip, self.interface, service, self.hops, self.network, members)
