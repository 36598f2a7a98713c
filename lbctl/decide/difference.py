"""What a change of services amounts to."""

from collections.abc import Iterator, Mapping

from lbctl.config.service import Backend, Service
from lbctl.placement import maglev
from lbctl.placement.plan import ServicePlan


def details(old: Service | None, new: Service | None) -> list[str]:
    if not old or not new:
        only = old or new
        assert only
        where = f"{_spell(only.vip)} port {_spell(only.port)}"
        found = f", and those of {only.discover}" if only.discover else ""
        return [f"{only.protocol} {where}", f"backends: {len(only.backends)}{found}"]
    lines = [
        f"{key}: {_spell(getattr(old, key))} -> {_spell(getattr(new, key))}"
        for key in Service.model_fields
        if key != "backends" and getattr(old, key) != getattr(new, key)
    ]
    return [*lines, *_backend_details(old, new)]


def moved_share(old: ServicePlan | None, new: ServicePlan | None) -> float:
    """The share of 5-tuples whose new flows would go to another backend."""
    if not old or not new:
        return 1.0
    recipes = [(plan.weights(), plan.hash_seed, plan.table_size) for plan in (old, new)]
    same_hash = old.policy.hash == new.policy.hash
    if recipes[0] == recipes[1] and same_hash:
        return 0.0
    before, after = (maglev.build(*recipe) for recipe in recipes)
    if not before or not after:
        return 1.0
    if recipes[0][1:] != recipes[1][1:] or not same_hash:  # the two choices are independent
        one, other = _shares(old), _shares(new)
        return 1 - sum(share * other.get(address, 0) for address, share in one.items())
    position = {address: index for index, address in enumerate(after.backends)}
    renumbered = [position.get(address) for address in before.backends]
    pairs = zip(before.slots, after.slots, strict=True)
    return sum(renumbered[was] != now for was, now in pairs) / new.table_size


def losses(old: Mapping[str, int], new: Mapping[str, Service]) -> list[str]:
    """What is more likely a truncated file than a wish. `old` counts each service's backends."""
    if old and not new:
        return ["every service"]
    emptied = (name for name, service in new.items() if not (service.backends or service.discover))
    return [f"every backend of {name}" for name in emptied if old.get(name)]


def _shares(plan: ServicePlan) -> dict[object, float]:
    total = sum(weights := plan.weights().values())
    return {a: weight / total for a, weight in zip(plan.weights(), weights, strict=True)}


def _backend_details(old: Service, new: Service) -> Iterator[str]:
    before = {backend.address: backend for backend in old.backends}
    for backend in new.backends:
        if (was := before.pop(backend.address, None)) is None:
            yield f"backend {backend.address} added"
        elif was is not backend:
            for key in Backend.model_fields:
                if (former := getattr(was, key)) != (value := getattr(backend, key)):
                    yield f"backend {backend.address} {key}: {_spell(former)} -> {_spell(value)}"
    yield from (f"backend {address} removed" for address in before)


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_spell, value)) or "none"
    if fields := getattr(value, "model_fields_set", None):
        return " ".join(f"{key}={getattr(value, key)}" for key in sorted(fields))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
