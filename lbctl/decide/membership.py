"""Which backends of a service take new flows, and which keep the flows they have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lbctl.addresses import Address
from lbctl.config.service import Backend, Service
from lbctl.decide.health import Health, Standing
from lbctl.decide.plan import MemberPlan, ServicePlan

SLOW_START_STEPS = 10
LONG_AGO = 0.0

Condition = Literal["healthy", "starting", "failing", "empty"]
Role = Literal["serving", "warming", "standby", "draining", "out"]

# The backends that last took new flows by right, each with the time at which it began to.
GoodSet = Mapping[Address, float]


@dataclass(frozen=True)
class Membership:
    plan: ServicePlan
    condition: Condition
    reason: str
    roles: tuple[Role, ...]  # in the order of the service's backends
    good: GoodSet
    review_at: float | None  # when time alone will change the plan


@dataclass(frozen=True)
class _Selection:
    serving: list[Address]
    condition: Condition
    reason: str


def decide(
    service: Service,
    standings: Mapping[Address, Standing],
    good: GoodSet,
    hash_seed: int,
    now: float,
) -> Membership:
    """A backend that `standings` leaves out is up. `good` is from the last decision, if any."""
    health = {address: standing.health for address, standing in standings.items()}
    selection = _select(service, health, good, _last_to_fall(service, standings))
    if selection.condition == "healthy":
        # With nothing serving beside it, a backend has nothing to fade in against.
        joined = now if any(address in good for address in selection.serving) else LONG_AGO
        good = {address: good.get(address, joined) for address in selection.serving}
    steps = {
        address: _step(good.get(address, LONG_AGO), service.slow_start, now)
        for address in selection.serving
    }
    moves = service.protocol == "udp" or service.on_failure == "move"
    members, roles = [], []
    for backend in service.backends:
        step = steps.get(backend.address, 0)
        evicted = not step and health.get(backend.address) == "down"
        members.append(MemberPlan(backend.address, backend.weight * step, not (moves and evicted)))
        roles.append(_role(backend, step, health))
    plan = ServicePlan(
        service.protocol, service.frontends, tuple(members), hash_seed, service.table_size
    )
    next_steps = [
        good[address] + step * service.slow_start / (SLOW_START_STEPS - 1)
        for address, step in steps.items()
        if step < SLOW_START_STEPS
    ]
    review_at = min(next_steps, default=None)
    return Membership(plan, selection.condition, selection.reason, tuple(roles), good, review_at)


def _last_to_fall(service: Service, standings: Mapping[Address, Standing]) -> set[Address]:
    """Checks are staggered, so one fault fells backends one by one over a round. Without these,
    the last good set would be whichever backend happened to be checked last."""
    fallen = {address: each.since for address, each in standings.items() if each.fell}
    if not fallen or not service.check:
        return set()
    start = max(fallen.values()) - max(service.check.interval, service.check.timeout)
    return {address for address, since in fallen.items() if since >= start}


def _select(
    service: Service, health: Mapping[Address, Health], good: GoodSet, last_to_fall: set[Address]
) -> _Selection:
    willing = [backend for backend in service.backends if backend.weight and not backend.drain]
    if not willing:
        return _Selection([], "empty", "no backend takes new flows")
    primaries = [backend.address for backend in willing if not backend.backup]
    backups = [backend.address for backend in willing if backend.backup]
    first_choice = primaries or backups

    # Serving from the first backend to pass would send it everything, and would disagree with
    # the other balancers, so a new set of backends waits for every verdict.
    kept = [backend.address for backend in willing if backend.address in good]
    if not kept and any(health.get(address) == "unknown" for address in first_choice):
        hopeful = [address for address in first_choice if health.get(address) != "down"]
        return _Selection(hopeful, "starting", "waiting for the first checks")

    tier, passing = first_choice, [a for a in first_choice if health.get(a, "up") == "up"]
    if not passing and (spares := [a for a in backups if health.get(a, "up") == "up"]):
        tier, passing = backups, spares
    tally = f"{len(passing)} of {len(tier)} {'backups' if tier is backups else 'backends'} pass"
    if passing and len(passing) >= min(service.min_healthy, len(tier)):
        return _Selection(passing, "healthy", tally)
    if not service.min_healthy:
        return _Selection([], "failing", tally)

    kept += [address for address in first_choice if address in last_to_fall]
    serving = list(dict.fromkeys(kept + passing)) or first_choice
    return _Selection(serving, "failing", f"{tally}; fail static: forwarding to the last good set")


def _step(since: float, slow_start: float, now: float) -> int:
    if not slow_start or since == LONG_AGO or not 0 <= now - since < slow_start:
        return SLOW_START_STEPS
    return 1 + int((now - since) / slow_start * (SLOW_START_STEPS - 1))


def _role(backend: Backend, step: int, health: Mapping[Address, Health]) -> Role:
    if step:
        return "serving" if step == SLOW_START_STEPS else "warming"
    if backend.drain or not backend.weight:
        return "draining"
    return "standby" if backend.backup and health.get(backend.address, "up") == "up" else "out"
