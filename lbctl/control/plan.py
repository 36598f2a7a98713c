"""The decision in force for each service, and what the next one is made from."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

from lbctl import clock
from lbctl.config.schema import Config
from lbctl.config.service import same
from lbctl.control.store import Memory
from lbctl.decide.membership import GoodSet, Membership, decide, with_history
from lbctl.fleet.shared_history import Own, SharedHistory
from lbctl.health.monitor import HealthStates, Monitor
from lbctl.placement.history import Epoch, History

_AT_A_TIME = 16  # services; in between, probes and BGP get their turn

log = logging.getLogger("lbctl")


class Decisions:
    def __init__(
        self,
        monitor: Monitor,
        remembered: Mapping[str, Memory],
        touch: Callable[[Iterable[str]], None],
    ) -> None:
        self._monitor, self._touch = monitor, touch
        self.memberships: dict[str, Membership] = {}
        self.past: SharedHistory | None = None  # in a fleet
        self.unsaved: set[str] = set(remembered)
        self.has_unsaved = asyncio.Event()
        self._good: dict[str, GoodSet] = {name: each.good for name, each in remembered.items()}
        self._histories = {name: each.history for name, each in remembered.items() if each.history}
        self._reviews: dict[str, asyncio.TimerHandle] = {}

    def changed(self, old: Config, new: Config) -> Iterator[tuple[str, str]]:
        """The services that need a new decision, each with the name that it has had so far."""
        leaving = {
            frontend: name
            for name in old.services.keys() - new.services.keys()
            for frontend in old.services[name].frontends
        }
        current = old.services if self.memberships else {}  # nothing is, until the first change
        reseeded = old.node.hash_seed != new.node.hash_seed
        for name, service in new.services.items():
            if reseeded or not same(service, current.get(name)):
                renamed = (leaving[key] for key in service.frontends if key in leaving)
                yield name, name if name in current else next(renamed, name)

    async def make(
        self, config: Config, names: Iterable[tuple[str, str]]
    ) -> tuple[dict[str, HealthStates], dict[str, Membership]]:
        """Nothing is in force until it is committed."""
        standings, decided, now = {}, {}, clock.now()
        for name, former in names:
            standings[name] = self._monitor.states(name, config.services[name], former)
            decided[name] = self._decide(config, name, former, standings[name], now)
            if len(decided) % _AT_A_TIME == 0:
                await asyncio.sleep(0)
        return standings, decided

    def commit(self, decided: Mapping[str, Membership], gone: set[str]) -> None:
        for name in gone:
            del self.memberships[name], self._good[name]
            self._note_history(name, None)
        for name, membership in decided.items():
            _log_condition(name, self.memberships.get(name), membership)
            self.memberships[name], self._good[name] = membership, membership.good
            self._note_history(name, membership.history)
            self._review(name, membership.review_at)
        self.unsaved.update(decided, gone)
        if self.unsaved:
            self.has_unsaved.set()

    def memory_of(self, config: Config, name: str) -> Memory | None:
        service = config.services.get(name)
        if not service or not (service.check or service.slow_start or service.second_chance):
            return None
        standings = self._monitor.states(name, service)
        return Memory(standings, self._good[name], self._histories.get(name))

    def histories(self, config: Config) -> Own:
        return {
            name: (history, config.services[name].second_chance_history)
            for name, history in self._histories.items()
            if name in config.services
        }

    def _decide(
        self, config: Config, name: str, former: str, standings: HealthStates, now: float
    ) -> Membership:
        def shared(basis: str) -> Iterable[Epoch]:
            return self.past.of(name, basis) if self.past else ()

        service = config.services[name]
        decided = decide(service, standings, self._good.get(former, {}), config.node.hash_seed, now)
        if not service.second_chance:
            return decided
        before = self._histories.get(former)
        if not before and former in self.memberships:  # it is being switched on
            before = History.of(self.memberships[former].plan, now)
        return with_history(service, decided, before, now, shared)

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
            delay = max(0.001, at - clock.now())
            self._reviews[name] = asyncio.get_running_loop().call_later(delay, self._touch, [name])


def _log_condition(name: str, old: Membership | None, new: Membership) -> None:
    if new.condition != (old.condition if old else "healthy") and new.condition != "starting":
        level = logging.INFO if new.condition == "healthy" else logging.WARNING
        extra = {"kind": "service", "fields": {"service": name, "condition": new.condition}}
        log.log(level, "service %s is %s: %s", name, new.condition, new.reason, extra=extra)
