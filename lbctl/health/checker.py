"""Probes one backend with one check, again and again."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lbctl.addresses import Address, Protocol
from lbctl.config.check import Check
from lbctl.decide import health
from lbctl.decide.health import HealthState
from lbctl.health.pacer import Pacer
from lbctl.health.probes import probe
from lbctl.health.stalls import StallMeter
from lbctl.health.target import Inconclusive, Target, Unhealthy
from lbctl.placement.plan import Forward

VIPS_A_ROUND = 4
_FIRST_PROBES_A_SECOND = 2000
_GRID_SECONDS = 0.01
_NO_LIMIT = contextlib.nullcontext()

log = logging.getLogger("lbctl")


class Subject(NamedTuple):
    """Services whose subjects are equal share one checker."""

    check: Check
    backend: Address
    vips: tuple[Address, ...]
    port: int
    protocol: Protocol
    forward: Forward = "ipip"
    second_chance: bool = False


@dataclass(frozen=True)
class Surroundings:
    aim: Callable[["Checker", Address], Target]  # may raise Unhealthy or Inconclusive
    # After each round: the checker's own state before it, and the seconds taken.
    report: Callable[["Checker", HealthState, float], None]
    changed: Callable[["Checker", HealthState], None]  # its state may differ from this one
    stalls: StallMeter
    commands: asyncio.Semaphore
    pacer: Pacer


class Checker:
    """The Monitor owns it. A fleet may set its verdict and its pace."""

    __slots__ = (
        *("_around", "_next", "_offset", "fruitless", "problem"),
        *("own", "pace", "services", "subject", "verdict"),
    )

    def __init__(
        self, subject: Subject, state: HealthState, around: Surroundings, crowd: int
    ) -> None:
        """Starts are staggered; the first result comes within a second unless `crowd` is large."""
        self.subject, self._around = subject, around
        self.own = state  # by this balancer's probes
        self.verdict: HealthState | None = None  # the fleet's
        self.pace = 1  # intervals from a pass to the next probe; 0 while others do the probing
        self.fruitless = 0  # rounds in a row with no result
        self.services: list[str] = []
        self.problem: str | None = None  # why the last round could not probe some VIP
        self._offset = 0
        self._next: asyncio.TimerHandle | asyncio.Task[None]
        self._begin(max(1, crowd / _FIRST_PROBES_A_SECOND))

    @property
    def state(self) -> HealthState:
        state = self.verdict or self.own
        return state if state.problem == self.problem else state._replace(problem=self.problem)

    def serve(self, service: str) -> None:
        self.services.append(service)

    def release(self, service: str) -> None:
        self.services.remove(service)

    def set_verdict(self, verdict: HealthState | None) -> None:
        """With None, its own probes decide again."""
        before, self.verdict = self.state, verdict
        self._around.changed(self, before)

    def set_pace(self, pace: int) -> None:
        before, self.pace = self.pace, pace
        if not pace:
            self.stop()
            state, self.problem, self.fruitless = self.state, None, 0
            self._around.changed(self, state)
        elif not before or (pace == 1 and before > 1):
            self.stop()
            self.own = self.own if before else self.state._replace(streak=0)
            self._begin(math.inf if pace == 1 else 1)

    def stop(self) -> None:
        self._next.cancel()

    def _begin(self, within: float) -> None:
        wait = random.uniform(0, min(self.subject.check.interval, within))
        self._next = asyncio.get_running_loop().call_later(wait, self._start, True)

    def _start(self, first: bool = False) -> None:
        self._next = asyncio.create_task(self._round(first))

    async def _round(self, first: bool) -> None:
        loop, check = asyncio.get_running_loop(), self.subject.check
        began, before = loop.time(), self.own
        try:
            results, state = await self._probe_some(), self.state
            self._conclude(results)
            self.fruitless = self.fruitless + 1 if self.own is before else 0
            self._around.report(self, before, loop.time() - began)
            self._around.changed(self, state)
        except Exception:
            log.exception("the check of %s failed unexpectedly", self.subject.backend)
        # The second probe spreads the checkers over the whole of a long interval.
        spread = random.uniform(0.1, 1) if first and check.interval > 1 else 1
        if self.own.streak > 0:
            spread *= self.pace
        # Probes that are due at nearly the same time share one waking of the loop.
        grid = min(_GRID_SECONDS, check.interval / 10)
        self._next = loop.call_at(
            round((began + check.interval * spread) / grid) * grid, self._start
        )

    async def _probe_some(self) -> list[str | Exception]:
        vips = self.subject.vips
        if len(vips) == 1:
            return [await self._probe(vips[0])]
        chosen = (vips[self._offset :] + vips[: self._offset])[:VIPS_A_ROUND]
        results = await asyncio.gather(*map(self._probe, chosen))
        if all(isinstance(result, Unhealthy) for result in results):
            return results
        return [
            Unhealthy(f"{result}, on VIP {vip}") if isinstance(result, Unhealthy) else result
            for vip, result in zip(chosen, results, strict=True)
        ]

    async def _probe(self, vip: Address) -> str | Exception:
        check, around = self.subject.check, self._around
        try:
            async with around.commands if check.type == "command" else _NO_LIMIT, around.pacer:
                return await self._probe_fairly(around.aim(self, vip))
        except (Unhealthy, Inconclusive) as setback:
            return setback.with_traceback(None)  # which would keep the probe's frames in a cycle

    async def _probe_fairly(self, target: Target) -> str:
        check, stalls = self.subject.check, self._around.stalls
        before = stalls.total()
        try:
            return await probe(check, target)
        except Unhealthy:
            if stalls.total() - before > check.timeout / 2:
                raise Inconclusive("the balancer stalled during the probe") from None
            raise

    def _conclude(self, results: list[str | Exception]) -> None:
        """One VIP that fails fails the backend, and stays among those probed until it passes."""
        check, now = self.subject.check, time.time()
        self.problem = next((str(r) for r in results if isinstance(r, Inconclusive)), None)
        if failure := next((r for r in results if isinstance(r, Unhealthy)), None):
            self.own = health.after_failure(self.own, check, str(failure), now)
            return
        if detail := next((r for r in results if isinstance(r, str)), None):
            self.own = health.after_pass(self.own, check, detail, now)
        if self.own.health != "down":
            self._offset = (self._offset + VIPS_A_ROUND) % len(self.subject.vips)
