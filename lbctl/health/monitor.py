"""Owns a checker for every checked backend. The reconciler takes its health from here."""

import asyncio
import bisect
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

from lbctl.addresses import Address
from lbctl.config.check import Check, DnsCheck, GrpcCheck, HttpCheck
from lbctl.config.service import Service, same
from lbctl.decide import difference
from lbctl.decide.health import HealthState, HealthStates
from lbctl.health.checker import Checker, Subject, Surroundings
from lbctl.health.pacer import Pacer
from lbctl.health.stalls import StallMeter
from lbctl.health.target import Target

LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)
_COMMANDS_AT_ONCE = 32
_SERVICES_AT_A_TIME = 16  # in between, probes and BGP get their turn
_PROBLEM_QUIET_SECONDS = 60

log = logging.getLogger("lbctl")

Health = Mapping[str, HealthStates]  # by service, each in the order of its backends


class Statistics(NamedTuple):
    results: Mapping[str, int]
    latencies: list[int]  # by LATENCY_BUCKETS
    latency_sum: float


class Observer(Protocol):
    def after_round(self, checker: Checker, before: HealthState) -> None:
        """`before` is the checker's own state before the round."""

    def after_configure(self) -> None:
        """Checkers may have come or gone."""


class Monitor:
    def __init__(
        self,
        aim: Callable[[Checker, Address], Target],
        on_verdict: Callable[[], None],
        remembered: Health,
    ) -> None:
        self._on_verdict, self._remembered = on_verdict, remembered
        self._stalls, commands = StallMeter(), asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._around = Surroundings(
            aim, self._report, self._changed, self._stalls, commands, Pacer()
        )
        self._checkers: dict[Subject, Checker] = {}
        self._services: Mapping[str, Service] = {}
        self._by_service: dict[str, dict[Address, Checker]] = {}
        self._health: Health = {}
        self._stale: set[Checker] = set()  # whose part of that is out of date
        self._observers: list[Observer] = []
        self._problems_logged: dict[str, float] = {}
        self._results = {"pass": 0, "fail": 0, "inconclusive": 0}
        self._latencies, self._latency_sum = [0] * (len(LATENCY_BUCKETS) + 1), 0.0

    @property
    def checkers(self) -> Collection[Checker]:
        return self._checkers.values()

    def statistics(self) -> Statistics:
        return Statistics(dict(self._results), list(self._latencies), self._latency_sum)

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    async def health(self, services: Mapping[str, Service]) -> Health:
        """As it is, or as it would be with other services. Nothing in it changes afterwards."""
        if self._stale:
            names = {name for checker in self._stale for name in checker.services}
            fresh = {name: {**self._health[name]} for name in names}
            for checker in self._stale:
                for name in checker.services:
                    fresh[name][checker.subject.backend] = checker.state
            self._health, self._stale = {**self._health, **fresh}, set()
        if services is self._services:
            return self._health
        health, former_names = {}, difference.renamed(self._services, services)
        for name, service in services.items():
            if same(service, self._services.get(name)):
                health[name] = self._health[name]
                continue
            former = former_names.get(name, name)
            health[name] = {
                each.backend: self._inherit(former, each) for each in _subjects(service)
            }
            if len(health) % _SERVICES_AT_A_TIME == 0:
                await asyncio.sleep(0)
        return health

    def configure(self, services: Mapping[str, Service], health: Health) -> None:
        """Starts and stops checkers. A new one begins from its state in `health`."""
        old = self._services
        changed = [name for name, service in services.items() if not same(service, old.get(name))]
        ending = {*changed, *(old.keys() - services.keys())} & old.keys()
        former = [(name, each) for name in ending for each in self._by_service.pop(name).values()]
        for name, checker in former:
            checker.release(name)
        crowd = sum(len(health[name]) for name in changed)
        for name in changed:
            self._by_service[name] = {}
            for subject in _subjects(services[name]):
                if subject in self._checkers:
                    self._stale.add(checker := self._checkers[subject])  # it may have a new verdict
                else:
                    first = health[name][subject.backend]
                    checker = self._checkers[subject] = Checker(subject, first, self._around, crowd)
                checker.serve(name)
                self._by_service[name][subject.backend] = checker
        for checker in {checker for _, checker in former if not checker.services}:
            self._checkers.pop(checker.subject).stop()
        newer = {
            n: self._health[n] for n in old.keys() - ending if self._health[n] is not health[n]
        }
        self._health = {**health, **newer} if newer else health
        self._services, self._remembered = services, {}
        self._on_verdict()
        self._stalls.run(bool(self._checkers))
        for observer in self._observers if former or crowd else ():
            observer.after_configure()

    def stop(self) -> None:
        for checker in self._checkers.values():
            checker.stop()

    def _inherit(self, name: str, subject: Subject) -> HealthState:
        """Health belongs to the backend, so it outlasts a change of check and a restart."""
        if checker := self._checkers.get(subject):
            return checker.state
        if checker := self._by_service.get(name, {}).get(subject.backend):
            return checker.state._replace(streak=0)
        unchecked = self._services.get(name)
        if unchecked and not unchecked.check and subject.backend in unchecked.addresses:
            return HealthState("up", time.time())
        return self._remembered.get(name, {}).get(subject.backend) or HealthState(since=time.time())

    def _report(self, checker: Checker, before: HealthState, seconds: float) -> None:
        now = checker.own
        for observer in self._observers:
            observer.after_round(checker, before)
        if checker.problem:
            self._log_problem(checker, checker.problem)
        if now is before:
            self._results["inconclusive"] += 1
            return
        self._results["pass" if now.streak > 0 else "fail"] += 1
        self._latencies[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
        self._latency_sum += seconds

    def _changed(self, checker: Checker, before: HealthState) -> None:
        """Only a verdict is worth a turn of the reconciler. A new reason waits for the next."""
        now = checker.state
        if now.health != before.health or now.confirmed != before.confirmed:
            self._stale.add(checker)
            self._on_verdict()
        elif now.reason != before.reason or now.problem != before.problem:
            self._stale.add(checker)
        if now.health != before.health:
            _log_change(checker)

    def _log_problem(self, checker: Checker, problem: str) -> None:
        now = time.monotonic()
        if now >= self._problems_logged.get(problem, 0):
            self._problems_logged[problem] = now + _PROBLEM_QUIET_SECONDS
            log.warning("cannot check %s: %s", checker.subject.backend, problem)


def _log_change(checker: Checker) -> None:
    backend, (health, _, reason, *_) = checker.subject.backend, checker.state
    names = ", ".join(checker.services[:3]) + (", ..." if len(checker.services) > 3 else "")
    fields = {"services": list(checker.services), "backend": str(backend), "health": health}
    log.log(
        logging.INFO if health == "up" else logging.WARNING,
        "backend %s of %s is %s: %s",
        *(backend, names, health, reason),
        extra={"kind": "health", "fields": fields | {"reason": reason}},
    )


def _subjects(service: Service) -> list[Subject]:
    if not (check := service.check):
        return []
    vips = service.sample_vips if check.via == "tunnel" else service.sample_vips[:1]
    protocol = service.protocol if isinstance(check, DnsCheck) else "tcp"
    port, shows_vip = service.check_port, _shows_vip(check)
    way = service.forward, service.second_chance
    return [
        Subject(
            check, backend.address, vips if shows_vip else (backend.address,), port, protocol, *way
        )
        for backend in service.backends
    ]


def _shows_vip(check: Check) -> bool:
    """Whether the backend can tell one VIP's probe from another's. If not, one probe serves all."""
    if check.via == "tunnel" or check.type == "command":
        return True
    if isinstance(check, HttpCheck):
        return not check.host
    return isinstance(check, GrpcCheck) and not check.sni
