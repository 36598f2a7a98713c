"""Shares the health checks: probes this balancer's share, votes, and follows the majority."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from lbctl.decide import health
from lbctl.fleet import voters, votes
from lbctl.fleet.isolation import IsolationDetector
from lbctl.fleet.session import Session
from lbctl.fleet.voters import Ring, Vote, Voters
from lbctl.fleet.votes import Votes
from lbctl.health.checker import Checker
from lbctl.health.monitor import Monitor
from lbctl.health.target import printable

_TICK_SECONDS = 0.25
_TRAVEL_SECONDS = 2
_REVIEWS_AT_ONCE = 500

log = logging.getLogger("lbctl")


@dataclass(slots=True)
class _Case:
    key: str
    panel: Voters


class SharedHealth:
    def __init__(
        self, session: Session, monitor: Monitor, withdraw: Callable[[str | None], None]
    ) -> None:
        self._session, self._monitor, self._withdraw = session, monitor, withdraw
        self._ballots, self._isolation = Votes(session, self._hear), IsolationDetector()
        self._ring: Ring | None = None  # None while each balancer checks for itself
        self._generation = -1
        self._cases: dict[Checker, _Case] = {}
        self._by_key: dict[str, list[Checker]] = {}
        self._dirty: set[Checker] = set()
        self._undecided: dict[Checker, float] = {}  # until when the last verdict is held
        self._has_seen_a_pass = False
        self._wake = asyncio.Event()
        self.isolated = False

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
        self._set_isolated(None)

    async def _deliberate(self) -> None:
        session = self._session
        members = session.roster.nodes
        isolated = {name for name, about in members.items() if about.isolated}
        if (
            not session.presence.joined
            or session.name not in members
            or len(isolated) == len(members)
        ):
            self._adjourn()
            self._look_alone(given_up=session.presence.joined and len(isolated) == len(members))
            return
        self._seat(set(members), isolated)
        now = time.monotonic()
        self._dirty.update(w for w, until in self._undecided.items() if w.verdict and until < now)
        await self._review_all()
        self._dirty |= self._isolation.appoint()
        await self._review_all()
        self._look(len(members), isolated)

    def _adjourn(self) -> None:
        if self._ring:
            log.warning("this balancer now checks every backend itself", extra={"kind": "fleet"})
            for checker in list(self._cases):
                self._close(checker)
                if checker.services:
                    self._go_alone(checker)
            self._ballots.send()
        self._ring, self._generation, self._dirty = None, -1, set()

    def _seat(self, names: set[str], isolated: set[str]) -> None:
        ring, monitor = self._ring, self._monitor
        if not ring:
            log.info("the health checks are shared with the fleet", extra={"kind": "fleet"})
        if not ring or ring.names != names or ring.isolated != isolated:
            self._ring = ring = Ring(names, isolated)
        elif self._generation == monitor.generation:
            return
        self._generation, describe = monitor.generation, cache(votes.describe)
        for checker in [checker for checker in self._cases if not checker.services]:
            self._close(checker)
        panels = ring.panels({checker.subject.backend for checker in monitor.checkers})
        for checker in monitor.checkers:
            panel = panels[checker.subject.backend]
            if not (case := self._cases.get(checker)):
                key = votes.key_of(checker.subject, describe(checker.subject.check))
                self._cases[checker] = _Case(key, panel)
                self._by_key.setdefault(key, []).append(checker)
                monitor.impose(checker, checker.state)
            elif case.panel != panel:
                case.panel = panel
            else:
                continue
            self._dirty.add(checker)

    def _close(self, checker: Checker) -> None:
        key = self._cases.pop(checker).key
        self._by_key[key].remove(checker)
        if not self._by_key[key]:
            del self._by_key[key]
            self._ballots.cast(key, None)
        self._isolation.note(checker, False, 0)
        self._undecided.pop(checker, None)

    async def _review_all(self) -> None:
        dirty, self._dirty = self._dirty, set()
        for number, checker in enumerate(dirty, 1):
            if checker.services and (case := self._cases.get(checker)):
                self._review(checker, case, time.monotonic())
            if number % _REVIEWS_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._ballots.send()

    def _review(self, checker: Checker, case: _Case, now: float) -> None:
        votes = self._ballots.of(case.panel.voters, case.key)
        if vote := voters.majority(votes):
            self._undecided.pop(checker, None)
            self._follow(checker, vote)
        elif self._undecided.setdefault(checker, now + _time_to_vote(checker)) < now:
            # Its voters may not know this backend, or be unable to probe it.
            self._go_alone(checker)
        if checker.verdict:
            checker.set_pace(self._pace(checker, case.panel))
        self._isolation.note(checker, bool(checker.verdict and checker.verdict.health == "up"), now)
        if (
            self._session.name not in case.panel.voters
            or checker.fruitless > checker.subject.check.fall
        ):
            self._ballots.cast(case.key, None)
        elif (
            health.is_firsthand(checker.own, checker.subject.check)
            and checker.own.health != "unknown"
        ):
            self._ballots.cast(case.key, Vote(checker.own.health, checker.own.reason))

    def _follow(self, checker: Checker, vote: Vote) -> None:
        # Its routes wait until this balancer has itself reached some backend.
        verdict = health.after_verdict(
            checker.state, vote.health, printable(vote.reason, 160), time.time()
        )
        confirmed = verdict.health == "up" and (verdict.confirmed or self._has_seen_a_pass)
        self._monitor.impose(checker, verdict._replace(confirmed=confirmed))

    def _go_alone(self, checker: Checker) -> None:
        checker.set_pace(1)
        self._monitor.impose(checker, None)

    def _pace(self, checker: Checker, panel: Voters) -> int:
        name, isolation = self._session.name, self._isolation
        if name in panel.voters or name in panel.isolated or checker in isolation.witnesses:
            return 1
        # All the sentinels of a fleet together probe less often than one voter.
        return len(self._session.roster.nodes) if checker is isolation.sentinel else 0

    def _look(self, size: int, isolated: set[str]) -> None:
        """Overloaded backends fail for one balancer after another, so only half of the fleet
        may step aside for losing some of them."""
        lost, probed = self._isolation.lost(time.monotonic())
        ahead = [name for name in isolated if not self.isolated or name < self._session.name]
        if 2 * lost > probed and (lost == probed or len(ahead) < size // 2):
            self._set_isolated(
                "this balancer cannot reach backends that the rest of the fleet can; "
                "see: lbctl doctor"
            )
        else:
            self._set_isolated(None)

    def _look_alone(self, given_up: bool) -> None:
        """Losing etcd too is no sign of a cure."""
        if self.isolated:
            streaks = [checker.own.streak for checker in self._monitor.checkers]
            if given_up or sum(n > 0 for n in streaks) >= sum(n < 0 for n in streaks):
                self._set_isolated(None)

    def _set_isolated(self, reason: str | None) -> None:
        if self.isolated != bool(reason):
            self.isolated = bool(reason)
            news = reason or "this balancer is no longer set apart from the fleet by its checks"
            log.log(logging.ERROR if reason else logging.INFO, news, extra={"kind": "fleet"})
            self._withdraw(reason)

    def _after_round(self, checker: Checker, before: health.HealthState) -> None:
        self._dirty.add(checker)
        if checker.own.streak > 0 and not self._has_seen_a_pass:
            self._has_seen_a_pass = True
            self._dirty.update(self._cases)
        if checker.own.health != before.health or not before.streak:
            self._wake.set()

    def _hear(self, changed: Iterable[str]) -> None:
        self._dirty.update(checker for key in changed for checker in self._by_key.get(key, ()))
        self._wake.set()


def _time_to_vote(checker: Checker) -> float:
    check = checker.subject.check
    return (max(check.rise, check.fall) + 1) * max(check.interval, check.timeout) + _TRAVEL_SECONDS
