"""Describes this balancer to the fleet, and the fleet in the API's terms."""

import time
from collections.abc import Mapping

from lbctl import __version__
from lbctl.api import types
from lbctl.config import vocabulary
from lbctl.control.reconciler import Balancer
from lbctl.fleet import agreement
from lbctl.fleet.agreement import Digests, Tables
from lbctl.fleet.held_revision import HeldRevision
from lbctl.fleet.roster import NodeReport, one_line

_REPORTS_HEARD_A_SECOND = 1000


class Reporter:
    def __init__(self, balancer: Balancer, held: HeldRevision) -> None:
        self._balancer, self._held = balancer, held
        self._digests, self._started = Digests(), time.time()
        self._moment: object = None
        self.fleet_size = 1

    def tables(self) -> Tables:
        """Every balancer hears every other's digest, so the cost of a change grows with the square
        of the fleet. Between revisions, a large one takes its digests less often, and all its
        balancers do so at the same times."""
        period = self.fleet_size**2 / _REPORTS_HEARD_A_SECOND
        if (moment := (self._held.number, time.time() // period)) != self._moment:
            plans = {name: each.plan for name, each in self._balancer.memberships.items()}
            self._digests.update(plans, self._balancer.config.node.hash_seed)
            self._moment = moment
        return self._digests.tables

    def about(
        self,
        identity: str = "",
        leaving: bool = False,
        isolated: bool = False,
        problem: str | None = None,
    ) -> NodeReport:
        balancer = self._balancer
        return NodeReport(
            identity=identity,
            release=__version__,
            started=self._started,
            revision=self._held.number,
            digest=self.tables().digest,
            hash_seed=balancer.config.node.hash_seed,
            bgp=_in_a_word(balancer.announcer.speaker.status(balancer.announcer.drained)),
            drained=balancer.announcer.drained,
            leaving=leaving,
            isolated=isolated,
            node_problem=one_line(
                balancer.problem or next(iter(balancer.node_problems.values()), None)
            ),
            revision_problem=one_line(problem or balancer.write_problem),
            words=tuple(sorted(vocabulary.added())),
        )


def _in_a_word(bgp: types.BgpStatus) -> str:
    if not bgp["enabled"]:
        return "off"
    if not any(peer["state"] == "established" for peer in bgp["peers"]):
        return "down"
    return "announcing" if any(route["announced"] for route in bgp["routes"]) else "withdrawn"


def balancers(
    members: Mapping[str, NodeReport], tables: Mapping[str, Tables]
) -> list[types.FleetBalancer]:
    """`tables` holds those that are known, by their digest."""
    norm = agreement.camps(members)[0]
    model = next(about for about in members.values() if agreement.stance(about) == norm)
    differences = {
        digest: agreement.differences(tables[model.digest], each)
        for digest, each in tables.items()
        if model.digest in tables and digest != model.digest
    }
    return [
        types.FleetBalancer(
            name=name,
            release=about.release,
            started=about.started,
            revision=about.revision,
            bgp=about.bgp,
            drained=about.drained,
            digest=about.digest,
            agrees=agreement.stance(about) == norm,
            differences=differences.get(about.digest, {}),
            note=_note(about, model, differences.get(about.digest, {})),
        )
        for name, about in sorted(members.items())
    ]


def _note(about: NodeReport, model: NodeReport, differences: Mapping[str, object]) -> str:
    notes = [about.revision_problem, about.node_problem]
    if about.hash_seed != model.hash_seed:
        notes.append("its node.hash_seed differs")
    elif about.revision != model.revision:
        notes.append(f"it has not applied revision {model.revision}")
    elif about.digest != model.digest:
        names = [*list(differences)[:3], *["..."] * (len(differences) > 3)]
        notes.append(f"its tables differ{': ' * bool(names)}{', '.join(names)}")
    return "; ".join(filter(None, notes))
