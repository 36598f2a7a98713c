"""Shares the health checks: probes this balancer's share, votes, and follows the majority."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from lbctl.decide import health
from lbctl.fleet import ballots, checkers
from lbctl.fleet.ballots import Ballots
from lbctl.fleet.checkers import Panel, Ring, Vote
from lbctl.fleet.contact import Contact
from lbctl.fleet.sight import Sight
from lbctl.health.monitor import Monitor
from lbctl.health.target import printable
from lbctl.health.watch import Watch

_TICK_SECONDS = 0.25
_TRAVEL_SECONDS = 2
_REVIEWS_AT_ONCE = 500

log = logging.getLogger("lbctl")


@dataclass(slots=True)
class _Case:
    key: str
    panel: Panel


class Jury:
    def __init__(
        self, contact: Contact, monitor: Monitor, withdraw: Callable[[str | None], None]
    ) -> None:
        self._contact, self._monitor, self._withdraw = contact, monitor, withdraw
        self._ballots, self._sight = Ballots(contact, self._hear), Sight()
        self._ring: Ring | None = None  # None while each balancer checks for itself
        self._generation = -1
        self._cases: dict[Watch, _Case] = {}
        self._by_key: dict[str, list[Watch]] = {}
        self._dirty: set[Watch] = set()
        self._undecided: dict[Watch, float] = {}  # until when the last verdict is held
        self._has_seen_a_pass = False
        self._wake = asyncio.Event()
        self.blind = False

    @property
    def sharing(self) -> bool:
        return self._ring is not None

    async def run(self) -> None:
        self._monitor.on_round, self._monitor.on_configure = self._after_round, self._wake.set
        try:
            while True:
                self._wake.clear()
                began = time.thread_time()
                await self._deliberate()
                # When thousands of backends fail together, the probes need the time more.
                await asyncio.sleep(min(2 * (time.thread_time() - began), _TICK_SECONDS))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._wake.wait()
        finally:
            self._monitor.on_round = self._monitor.on_configure = None

    def dissolve(self) -> None:
        self._adjourn()
        self._set_blind(None)

    async def _deliberate(self) -> None:
        contact = self._contact
        members = contact.roster.members
        blind = {name for name, about in members.items() if about.blind}
        if not contact.presence.joined or contact.name not in members or len(blind) == len(members):
            self._adjourn()
            self._look_alone(given_up=contact.presence.joined and len(blind) == len(members))
            return
        self._seat(set(members), blind)
        now = time.monotonic()
        self._dirty.update(w for w, until in self._undecided.items() if w.verdict and until < now)
        await self._review_all()
        self._dirty |= self._sight.appoint()
        await self._review_all()
        self._look(len(members), blind)

    def _adjourn(self) -> None:
        if self._ring:
            log.warning("this balancer now checks every backend itself", extra={"kind": "fleet"})
            for watch in list(self._cases):
                self._close(watch)
                if watch.services:
                    self._go_alone(watch)
            self._ballots.send()
        self._ring, self._generation, self._dirty = None, -1, set()

    def _seat(self, names: set[str], blind: set[str]) -> None:
        ring, monitor = self._ring, self._monitor
        if not ring:
            log.info("the health checks are shared with the fleet", extra={"kind": "fleet"})
        if not ring or ring.names != names or ring.blind != blind:
            self._ring = ring = Ring(names, blind)
        elif self._generation == monitor.generation:
            return
        self._generation, describe = monitor.generation, cache(ballots.describe)
        for watch in [watch for watch in self._cases if not watch.services]:
            self._close(watch)
        panels = ring.panels({watch.subject.backend for watch in monitor.watches})
        for watch in monitor.watches:
            panel = panels[watch.subject.backend]
            if not (case := self._cases.get(watch)):
                key = ballots.key_of(watch.subject, describe(watch.subject.check))
                self._cases[watch] = _Case(key, panel)
                self._by_key.setdefault(key, []).append(watch)
                monitor.impose(watch, watch.standing)
            elif case.panel != panel:
                case.panel = panel
            else:
                continue
            self._dirty.add(watch)

    def _close(self, watch: Watch) -> None:
        key = self._cases.pop(watch).key
        self._by_key[key].remove(watch)
        if not self._by_key[key]:
            del self._by_key[key]
            self._ballots.cast(key, None)
        self._sight.note(watch, False, 0)
        self._undecided.pop(watch, None)

    async def _review_all(self) -> None:
        dirty, self._dirty = self._dirty, set()
        for number, watch in enumerate(dirty, 1):
            if watch.services and (case := self._cases.get(watch)):
                self._review(watch, case, time.monotonic())
            if number % _REVIEWS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._ballots.send()

    def _review(self, watch: Watch, case: _Case, now: float) -> None:
        votes = self._ballots.of(case.panel.voters, case.key)
        if vote := checkers.majority(votes):
            self._undecided.pop(watch, None)
            self._follow(watch, vote)
        elif self._undecided.setdefault(watch, now + _time_to_vote(watch)) < now:
            # Its checkers may not know this backend, or be unable to probe it.
            self._go_alone(watch)
        if watch.verdict:
            watch.set_pace(self._pace(watch, case.panel))
        self._sight.note(watch, bool(watch.verdict and watch.verdict.health == "up"), now)
        if (
            self._contact.name not in case.panel.voters
            or watch.fruitless > watch.subject.check.fall
        ):
            self._ballots.cast(case.key, None)
        elif health.is_firsthand(watch.own, watch.subject.check) and watch.own.health != "unknown":
            self._ballots.cast(case.key, Vote(watch.own.health, watch.own.reason))

    def _follow(self, watch: Watch, vote: Vote) -> None:
        # Its routes wait until this balancer has itself reached some backend.
        verdict = health.after_verdict(
            watch.standing, vote.health, printable(vote.reason, 160), time.time()
        )
        confirmed = verdict.health == "up" and (verdict.confirmed or self._has_seen_a_pass)
        self._monitor.impose(watch, verdict._replace(confirmed=confirmed))

    def _go_alone(self, watch: Watch) -> None:
        watch.set_pace(1)
        self._monitor.impose(watch, None)

    def _pace(self, watch: Watch, panel: Panel) -> int:
        name, sight = self._contact.name, self._sight
        if name in panel.voters or name in panel.blind or watch in sight.witnesses:
            return 1
        # All the sentinels of a fleet together probe less often than one checker.
        return len(self._contact.roster.members) if watch is sight.sentinel else 0

    def _look(self, size: int, blind: set[str]) -> None:
        """Overloaded backends fail for one balancer after another, so only half of the fleet
        may step aside for losing some of them."""
        lost, probed = self._sight.lost(time.monotonic())
        ahead = [name for name in blind if not self.blind or name < self._contact.name]
        if 2 * lost > probed and (lost == probed or len(ahead) < size // 2):
            self._set_blind(
                "this balancer cannot reach backends that the rest of the fleet can; "
                "see: lbctl doctor"
            )
        else:
            self._set_blind(None)

    def _look_alone(self, given_up: bool) -> None:
        """Losing etcd too is no sign of a cure."""
        if self.blind:
            streaks = [watch.own.streak for watch in self._monitor.watches]
            if given_up or sum(n > 0 for n in streaks) >= sum(n < 0 for n in streaks):
                self._set_blind(None)

    def _set_blind(self, reason: str | None) -> None:
        if self.blind != bool(reason):
            self.blind = bool(reason)
            news = reason or "this balancer is no longer set apart from the fleet by its checks"
            log.log(logging.ERROR if reason else logging.INFO, news, extra={"kind": "fleet"})
            self._withdraw(reason)

    def _after_round(self, watch: Watch, before: health.Standing) -> None:
        self._dirty.add(watch)
        if watch.own.streak > 0 and not self._has_seen_a_pass:
            self._has_seen_a_pass = True
            self._dirty.update(self._cases)
        if watch.own.health != before.health or not before.streak:
            self._wake.set()

    def _hear(self, changed: Iterable[str]) -> None:
        self._dirty.update(watch for key in changed for watch in self._by_key.get(key, ()))
        self._wake.set()


def _time_to_vote(watch: Watch) -> float:
    check = watch.subject.check
    return (max(check.rise, check.fall) + 1) * max(check.interval, check.timeout) + _TRAVEL_SECONDS
