"""Keeps a watch on every checked backend, and says when a verdict changes."""

import asyncio
import bisect
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lbctl.addresses import Address
from lbctl.config.check import Check, DnsCheck, GrpcCheck, HttpCheck
from lbctl.config.service import Service, same
from lbctl.decide.health import Standing
from lbctl.health.pacer import Pacer
from lbctl.health.stalls import StallMeter
from lbctl.health.target import Target
from lbctl.health.watch import Subject, Surroundings, Watch

LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)
_COMMANDS_AT_ONCE = 32
_OBSTACLE_QUIET_SECONDS = 60

log = logging.getLogger("lbctl")

Standings = Mapping[Address, Standing]


class Monitor:
    def __init__(
        self,
        aim: Callable[[Watch, Address], Target],
        on_change: Callable[[Iterable[str]], None],
        remembered: Mapping[str, Standings],
    ) -> None:
        self._on_change, self._remembered = on_change, remembered
        self._stalls = StallMeter()
        commands = asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._around = Surroundings(aim, self._report, self._stalls, commands, Pacer())
        self._watches: dict[Subject, Watch] = {}
        self._services: Mapping[str, Service] = {}
        self._obstacles_logged: dict[str, float] = {}
        self.by_service: dict[str, dict[Address, Watch]] = {}
        self.results: Counter[str] = Counter({"pass": 0, "fail": 0, "inconclusive": 0})
        self.latencies = [0] * (len(LATENCY_BUCKETS) + 1)
        self.latency_sum = 0.0
        # For a fleet, which shares the checks.
        self.watches = self._watches.values()
        self.generation = 0
        self.on_configure: Callable[[], None] | None = None
        self.on_round: Callable[[Watch, Standing], None] | None = None

    def standings(self, name: str, service: Service, former_name: str | None = None) -> Standings:
        """As they are, or as they would be under a new definition of the service."""
        if not service.check:
            return {}
        if same(service, self._services.get(name)):
            return {address: watch.standing for address, watch in self.by_service[name].items()}
        return {
            subject.backend: self._inherit(former_name or name, subject)
            for subject in _subjects(service)
        }

    def configure(
        self, services: Mapping[str, Service], standings: Mapping[str, Standings]
    ) -> None:
        """`standings` holds a first standing for each backend of each changed service."""
        crowd = sum(map(len, standings.values()))
        former = {
            n: self.by_service.pop(n) for n in self._services if n in standings or n not in services
        }
        for name, watches in former.items():
            for watch in watches.values():
                watch.services.remove(name)
        for name, first in standings.items():
            self.by_service[name] = {}
            for subject in _subjects(services[name]):
                watch = self._watches.get(subject) or self._watches.setdefault(
                    subject, Watch(subject, first[subject.backend], self._around, crowd)
                )
                watch.services.append(name)
                self.by_service[name][subject.backend] = watch
        for watch in {watch for watches in former.values() for watch in watches.values()}:
            if not watch.services:
                self._watches.pop(watch.subject).stop()
        self._services, self._remembered = services, {}
        self._stalls.run(bool(self._watches))
        if former or any(standings.values()):
            self.generation += 1
            if self.on_configure:
                self.on_configure()

    def impose(self, watch: Watch, verdict: Standing | None) -> None:
        """With None, the watch's own probes decide again."""
        before, watch.verdict = watch.standing, verdict
        self._tell(watch, before)

    def stop(self) -> None:
        for watch in self._watches.values():
            watch.stop()

    def _inherit(self, name: str, subject: Subject) -> Standing:
        """Health belongs to the backend, so it outlasts a change of check and a restart."""
        if watch := self._watches.get(subject):
            return watch.standing
        if watch := self.by_service.get(name, {}).get(subject.backend):
            return watch.standing._replace(streak=0)
        unchecked = self._services.get(name)
        if unchecked and not unchecked.check and subject.backend in unchecked.addresses:
            return Standing("up", time.time())
        return self._remembered.get(name, {}).get(subject.backend) or Standing(since=time.time())

    def _report(self, watch: Watch, before: Standing, seconds: float) -> None:
        now = watch.own
        if self.on_round:
            self.on_round(watch, before)
        if watch.obstacle:
            self._log_obstacle(watch, watch.obstacle)
        if now is before:
            self.results["inconclusive"] += 1
            return
        self.results["pass" if now.streak > 0 else "fail"] += 1
        self.latencies[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += 1
        self.latency_sum += seconds
        if not watch.verdict:
            self._tell(watch, before)

    def _tell(self, watch: Watch, before: Standing) -> None:
        now = watch.standing
        if now.health != before.health or now.confirmed != before.confirmed:
            self._on_change(watch.services)
        if now.health != before.health:
            _log_change(watch)

    def _log_obstacle(self, watch: Watch, obstacle: str) -> None:
        now = time.monotonic()
        if now >= self._obstacles_logged.get(obstacle, 0):
            self._obstacles_logged[obstacle] = now + _OBSTACLE_QUIET_SECONDS
            log.warning("cannot check %s: %s", watch.subject.backend, obstacle)


def _log_change(watch: Watch) -> None:
    backend, (health, _, reason, *_) = watch.subject.backend, watch.standing
    names = ", ".join(watch.services[:3]) + (", ..." if len(watch.services) > 3 else "")
    fields = {"services": list(watch.services), "backend": str(backend), "health": health}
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
