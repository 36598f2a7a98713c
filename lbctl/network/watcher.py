"""The daemon's live view of the network: its interface, and the hop to each backend."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Self

from lbctl.addresses import Address
from lbctl.config.schema import Config
from lbctl.datapath.hop import Hop
from lbctl.kernel import netlink
from lbctl.kernel.netlink import Link, Route
from lbctl.network.nexthops import NextHops
from lbctl.worker import Worker

_TEND_SECONDS = 1

log = logging.getLogger("lbctl")


class Network:
    def __init__(self, worker: Worker, next_hops: NextHops) -> None:
        self._worker, self._next_hops = worker, next_hops
        self._finder = netlink.RouteFinder()  # the event loop's own
        self._routes: dict[tuple[Address, int], Route | str] = {}
        self._generation = -1

    @classmethod
    async def open(cls) -> Self:
        worker = Worker("network")
        return cls(worker, await worker.run(NextHops))

    @property
    def links(self) -> dict[int, Link]:
        return self._next_hops.links

    @property
    def hops(self) -> Mapping[Address, Hop]:
        return self._next_hops.hops

    def route_to(self, address: Address, device: int = 0) -> Route | str:
        if self._generation != self._next_hops.generation:
            self._routes, self._generation = {}, self._next_hops.generation
        if (address, device) not in self._routes:
            self._routes[address, device] = self._finder.find(address, device)
        return self._routes[address, device]

    async def track(self, config: Config, addresses: frozenset[Address]) -> None:
        await self._worker.run(self._next_hops.track, config, addresses)

    async def follow(self, on_change: Callable[[], None]) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        events, tend_at = self._next_hops.events.fileno(), 0.0
        links, hops = self.links, self.hops
        while True:
            loop.add_reader(events, readable.set)
            timer = loop.call_at(tend_at, readable.set)
            await readable.wait()
            loop.remove_reader(events)
            timer.cancel()
            readable.clear()
            began = time.monotonic()
            await self._worker.run(self._next_hops.poll)
            if self.links is not links or self.hops is not hops:
                links, hops = self.links, self.hops
                on_change()
            if loop.time() >= tend_at:
                tend_at = loop.time() + _TEND_SECONDS
                await self._worker.run(self._next_hops.tend)
            # A storm of routing changes may take a third of a core, and no more.
            await asyncio.sleep(min(1, 2 * (time.monotonic() - began)))


def log_changes(before: Mapping[Address, Hop], changed: Mapping[Address, Hop]) -> None:
    """One line for each kind of change, however many backends it touches."""
    groups: dict[tuple[int, str], list[Address]] = {}
    for address, hop in changed.items():
        old = before.get(address)
        if hop.problem and hop.problem != (old and old.problem):
            groups.setdefault((logging.WARNING, hop.problem), []).append(address)
        elif old and hop.mac and (old.neighbour, old.mac) != (hop.neighbour, hop.mac):
            news = f"now {hop.neighbour} at {hop.mac.hex(':')} on {hop.device}"
            groups.setdefault((logging.INFO, news), []).append(address)
    for (level, news), addresses in groups.items():
        others = f" and {len(addresses) - 1} more" if len(addresses) > 1 else ""
        log.log(
            level, "next hop to %s%s: %s", addresses[0], others, news, extra={"kind": "next_hop"}
        )
