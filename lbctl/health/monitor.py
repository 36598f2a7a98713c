"""Keeps a checker on every checked backend, and says when a verdict changes."""

import asyncio
import bisect
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lbctl.addresses import Address
from lbctl.config.check import Check, DnsCheck, GrpcCheck, HttpCheck
from lbctl.config.service import Service, same
from lbctl.decide.health import HealthState
from lbctl.health.checker import Checker, Subject, Surroundings
from lbctl.health.pacer import Pacer
from lbctl.health.stalls import StallMeter
from lbctl.health.target import Target

LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)
_COMMANDS_AT_ONCE = 32
_PROBLEM_QUIET_SECONDS = 60

log = logging.getLogger("lbctl")

HealthStates = Mapping[Address, HealthState]


class Monitor:
    def __init__(
        self,
        aim: Callable[[Checker, Address], Target],
        on_change: Callable[[Iterable[str]], None],
        remembered: Mapping[str, HealthStates],
    ) -> None:
        self._on_change, self._remembered = on_change, remembered
        self._stalls = StallMeter()
        commands = asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._around = Surroundings(aim, self._report, self._stalls, commands, Pacer())
        self._checkers: dict[Subject, Checker] = {}
        self._services: Mapping[str, Service] = {}
        self._problems_logged: dict[str, float] = {}
        self.by_service: dict[str, dict[Address, Checker]] = {}
        self.results: Counter[str] = Counter({"pass": 0, "fail": 0, "inconclusive": 0})
        self.latencies = [0] * (len(LATENCY_BUCKETS) + 1)
        self.latency_sum = 0.0
        # For a fleet, which shares the checks.
        self.checkers = self._checkers.values()
        self.generation = 0
        self.on_configure: Callable[[], None] | None = None
        self.on_round: Callable[[Checker, HealthState], None] | None = None

    def states(self, name: str, service: Service, former_name: str | None = None) -> HealthStates:
        """As they are, or as they would be under a new definition of the service."""
        if not service.check:
            return {}
        if same(service, self._services.get(name)):
            return {address: checker.state for address, checker in self.by_service[name].items()}
        return {
            subject.backend: self._inherit(former_name or name, subject)
            for subject in _subjects(service)
        }

    def configure(
        self, services: Mapping[str, Service], states: Mapping[str, HealthStates]
    ) -> None:
        """`states` holds a first state for each backend of each changed service."""
        crowd = sum(map(len, states.values()))
        former = {
            n: self.by_service.pop(n) for n in self._services if n in states or n not in services
        }
        for name, checkers in former.items():
            for checker in checkers.values():
                checker.services.remove(name)
        for name, first in states.items():
            self.by_service[name] = {}
            for subject in _subjects(services[name]):
                checker = self._checkers.get(subject) or self._checkers.setdefault(
                    subject, Checker(subject, first[subject.backend], self._around, crowd)
                )
                checker.services.append(name)
                self.by_service[name][subject.backend] = checker
        for checker in {checker for checkers in former.values() for checker in checkers.values()}:
            if not checker.services:
                self._checkers.pop(checker.subject).stop()
        self._services, self._remembered = services, {}
        self._stalls.run(bool(self._checkers))
        if former or any(states.values()):
            self.generation += 1
            if self.on_configure:
                self.on_configure()

    def impose(self, checker: Checker, verdict: HealthState | None) -> None:
        """With None, the checker's own probes decide again."""
        before, checker.verdict = checker.state, verdict
        self._tell(checker, before)

    def stop(self) -> None:
        for checker in self._checkers.values():
            checker.stop()

    def _inherit(self, name: str, subject: Subject) -> HealthState:
        """Health belongs to the backend, so it outlasts a change of check and a restart."""
        if checker := self._checkers.get(subject):
            return checker.state
        if checker := self.by_service.get(name, {}).get(subject.backend):
            return checker.state._replace(streak=0)
        unchecked = self._services.get(name)
        if unchecked and not unchecked.check and subject.backend in unchecked.addresses:
            return HealthState("up", time.time())
        return self._remembered.get(name, {}).get(subject.backend) or HealthState(since=time.time())

    def _report(self, checker: Checker, before: HealthState, seconds: float) -> None:
        now = checker.own
        if self.on_round:
            self.on_round(checker, before)
        if checker.problem:
            self._log_problem(checker, checker.problem)
        if now is before:
            self.results["inconclusive"] += 1
            return
        self.results["pass" if now.streak > 0 else "fail"] += 1
        self.latencies[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
        self.latency_sum += seconds
        if not checker.verdict:
            self._tell(checker, before)

    def _tell(self, checker: Checker, before: HealthState) -> None:
        now = checker.state
        if now.health != before.health or now.confirmed != before.confirmed:
            self._on_change(checker.services)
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
