"""Whether this balancer reaches the backends that the fleet holds to be up."""

import random
from collections.abc import Iterable

from lbctl.addresses import Address
from lbctl.health.watch import Watch

_WITNESSES = 8
_TRAVEL_SECONDS = 1


class Sight:
    """A share of the checks may be too small to judge by. So while most of it fails, a few more
    backends are probed as witnesses; and a balancer whose share has nothing up keeps a sentinel."""

    def __init__(self) -> None:
        self.witnesses: set[Watch] = set()
        self.sentinel: Watch | None = None
        self._unprobed: set[Watch] = set()  # each of these is of backends that are up by verdict
        self._probed: set[Watch] = set()
        self._failing: set[Watch] = set()
        self._disputed: dict[Watch, float] = {}  # with the time at which that counts

    def note(self, watch: Watch, up: bool, now: float) -> None:
        probed, own, check = up and watch.pace > 0, watch.own, watch.subject.check
        _include(self._unprobed, watch, up and not probed)
        _include(self._probed, watch, probed)
        _include(self._failing, watch, probed and own.streak < 0)
        if watch in self._failing and own.health == "down":
            # When a backend dies, the other checkers may be a round behind.
            self._disputed.setdefault(watch, now + check.interval + check.timeout + _TRAVEL_SECONDS)
        else:
            self._disputed.pop(watch, None)
        if not up:
            self.witnesses.discard(watch)
            self.sentinel = None if self.sentinel is watch else self.sentinel

    def appoint(self) -> set[Watch]:
        """Returns the watches whose part has changed."""
        before = {*self.witnesses, self.sentinel}
        if not self._failing:
            self.witnesses.clear()
        elif 2 * len(_backends(self._failing)) > len(sample := _backends(self._probed)):
            self.witnesses.update(self._draw(_WITNESSES - len(sample), sample))
        if not self._probed:
            self.sentinel = next(iter(self._draw(1, set())), None)
        elif len(self._probed) > 1 + len(self.witnesses):
            self.sentinel = None
        return {watch for watch in before ^ {*self.witnesses, self.sentinel} if watch}

    def lost(self, now: float) -> tuple[int, int]:
        """How many of the backends that it probes it has lost, and how many those are."""
        lost = _backends(watch for watch, due in self._disputed.items() if due <= now)
        return len(lost), len(_backends(self._probed)) if lost else 0

    def _draw(self, count: int, besides: set[Address]) -> list[Watch]:
        if count <= 0:
            return []
        fresh = {w.subject.backend: w for w in self._unprobed if w.subject.backend not in besides}
        return random.sample(list(fresh.values()), min(count, len(fresh)))


def _include(watches: set[Watch], watch: Watch, included: bool) -> None:
    (watches.add if included else watches.discard)(watch)


def _backends(watches: Iterable[Watch]) -> set[Address]:
    return {watch.subject.backend for watch in watches}
