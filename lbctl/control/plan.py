"""From inputs to each service's table and each VIP's route. Pure; the reconciler calls it."""

from collections.abc import Iterable

from lbctl.addresses import Vip
from lbctl.config.service import same
from lbctl.control.state import Inputs, Memory, Plan, State
from lbctl.decide import difference
from lbctl.decide.health import HealthStates
from lbctl.decide.membership import Membership, decide, with_history
from lbctl.decide.routes import Readiness, RouteIntent, intent_for
from lbctl.placement.history import Epoch, History


def plan(inputs: Inputs, before: Plan, now: float) -> Plan:
    """A service keeps its membership from `before` unless its own inputs or the time have moved."""
    services = inputs.config.services
    former_names = difference.renamed(before.inputs.config.services, services)
    memberships = {
        name: before.memberships[name]
        if _still_holds(name, inputs, before, now)
        else _decide(name, former_names.get(name, name), inputs, before, now)
        for name in services
    }
    reviews = (each.review_at for each in memberships.values() if each.review_at)
    return Plan(inputs, memberships, review_at=min(reviews, default=None))


def route_intents(state: State) -> dict[Vip, RouteIntent]:
    """By the tables that are in the maps, and by the newest word on all else."""
    inputs, problem = state.inputs, state.problem or state.inputs.isolation
    if inputs.drained or inputs.stopping:
        problem = "the daemon is stopping" if inputs.stopping else "the node is drained"
    by_vip: dict[Vip, list[Readiness]] = {}
    for name, membership in state.plan.memberships.items():
        readiness = _readiness(name, membership, inputs)
        for vip in inputs.config.services[name].vip:
            by_vip.setdefault(vip, []).append(readiness)
    return {vip: intent_for(problem, services) for vip, services in by_vip.items()}


def _still_holds(name: str, inputs: Inputs, before: Plan, now: float) -> bool:
    old, membership = before.inputs, before.memberships.get(name)
    return (
        membership is not None
        and not (membership.review_at and membership.review_at <= now)
        and same(inputs.config.services[name], old.config.services[name])
        and inputs.config.node.hash_seed == old.config.node.hash_seed
        and _same_verdicts(inputs.health[name], old.health[name])
        and inputs.shared_history.get(name) == old.shared_history.get(name)
    )


def _same_verdicts(one: HealthStates, other: HealthStates) -> bool:
    """A new reason or streak changes no decision."""
    pairs = zip(one.values(), other.values(), strict=True)
    return one is other or all(a.health == b.health and a.since == b.since for a, b in pairs)


def _decide(name: str, former_name: str, inputs: Inputs, before: Plan, now: float) -> Membership:
    def shared(basis: str) -> Iterable[Epoch]:
        return (epoch for its, epoch in inputs.shared_history.get(name, ()) if its == basis)

    service, last = inputs.config.services[name], before.memberships.get(former_name)
    past = last or before.remembered.get(name) or Memory({}, {})
    decided = decide(service, inputs.health[name], past.good, inputs.config.node.hash_seed, now)
    if not service.second_chance:
        return decided
    # When second chance is switched on, the history begins with the table that ran until now.
    history = past.history or (History.of(last.plan, now) if last else None)
    return with_history(service, decided, history, now, shared)


def _readiness(name: str, membership: Membership, inputs: Inputs) -> Readiness:
    service, health = inputs.config.services[name], inputs.health[name]
    members = membership.plan.members
    return Readiness(
        name,
        service.announce,
        membership.condition,
        membership.reason,
        reachable=any(
            each.weight and not inputs.hops[each.address].by(service.forward).problem
            for each in members
        ),
        confirmed=not health or any(m.weight and health[m.address].confirmed for m in members),
    )
