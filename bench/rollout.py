"""Simulates a rolling deployment of balancers and backends at once, on the real decision code.

Each batch of backends is drained, restarted and put back, while the balancers are restarted one
after another with empty connection tables. A connection on a backend that restarts is over, not
broken. One breaks when a packet of it reaches no backend that owns it.
"""

import json
import random
from dataclasses import dataclass, field
from ipaddress import ip_address

import click

from lbctl.addresses import Address, Flow
from lbctl.config.service import Service
from lbctl.decide.membership import decide, with_history
from lbctl.placement import maglev
from lbctl.placement.history import History
from lbctl.placement.owners import MAX_CANDIDATES, Lineage, Owners
from lbctl.placement.recipe import Recipe

_VIP = ip_address("203.0.113.10")
_STEP_SECONDS = 30
_TURNOVER = 0.05  # the share of connections that end, and are replaced, at each step


def owners_of(owners: Owners, slot: int) -> list[Address]:
    row = owners.rows[slot * owners.depth : (slot + 1) * owners.depth]
    return [owners.backends[index - 1] for index in row if index]


@dataclass
class _Connection:
    slot: int
    route: int  # the router's hash of it
    owner: Address
    entries: dict[int, Address] = field(default_factory=dict)  # by a balancer's incarnation
    broken_without: bool = False
    broken_with: bool = False


class _Site:
    def __init__(self, balancers: int, backends: int, seed: int, slots: int) -> None:
        self._slots = slots
        self.chance = random.Random(seed)
        self.backends = [ip_address("10.0.0.1") + n for n in range(backends)]
        self.balancers = list(range(balancers))
        self._history: History | None = None
        self._lineage, self._now = Lineage(), 0.0

    def configure(self, draining: list[Address]) -> None:
        rows = [{"address": str(each), "drain": each in draining} for each in self.backends]
        service = Service.model_validate(
            {"vip": str(_VIP), "port": 80, "backends": rows, "table_size": self._slots}
        )
        self._now += _STEP_SECONDS
        decided = decide(service, {}, {}, 0, self._now)
        decided = with_history(service, decided, self._history, self._now)
        self._history, plan = decided.history, decided.plan
        recipes = [Recipe.of(plan.weights()), *plan.past]
        self.owners = self._lineage.owners(recipes, self.backends, 0, plan.table_size)

    def balancer_of(self, route: int) -> int:
        """By hash threshold (RFC 2992), as Linux routes."""
        return self.balancers[route * len(self.balancers) >> 32]

    def connect(self) -> _Connection:
        bits = self.chance.getrandbits
        flow = Flow("tcp", ip_address(bits(32)), bits(16), _VIP, 80)
        slot, route = maglev.slot_of(flow, 0, self._slots), bits(32)
        owner = owners_of(self.owners, slot)[0]
        return _Connection(slot, route, owner, {self.balancer_of(route): owner})

    def send(self, connection: _Connection) -> int:
        """Returns how many backends pass the packet on."""
        row = owners_of(self.owners, connection.slot)
        first = connection.entries.setdefault(self.balancer_of(connection.route), row[0])
        asked = list(dict.fromkeys([first, *row]))[:MAX_CANDIDATES]
        connection.broken_without |= first != connection.owner
        connection.broken_with |= connection.owner not in asked
        return asked.index(connection.owner) if connection.owner in asked else 0


def simulate(
    balancers: int,
    backends: int,
    batch: int,
    connections: int,
    seed: int,
    slots: int = maglev.DEFAULT_SIZE,
) -> dict[str, float]:
    site = _Site(balancers, backends, seed, slots)
    site.configure([])
    live = [site.connect() for _ in range(connections)]
    ever = list(live)
    hops: list[int] = []
    batches = [site.backends[first : first + batch] for first in range(0, backends, batch)]
    for number, draining in enumerate(batches):
        leaving = range(
            balancers * number // len(batches), balancers * (number + 1) // len(batches)
        )
        for phase in ("out", "back"):
            site.configure(draining if phase == "out" else [])
            if phase == "out":
                site.balancers = [each for each in site.balancers if each not in leaving]
            else:
                site.balancers = sorted(
                    [*site.balancers, *(each + balancers for each in leaving)],
                    key=lambda each: each % balancers,
                )
            over = set(draining if phase == "back" else ())
            live = [c for c in live if c.owner not in over and site.chance.random() > _TURNOVER]
            hops += map(site.send, live)
            ever += (fresh := [site.connect() for _ in range(connections - len(live))])
            live += fresh
    return {
        "connections": len(ever),
        "broken_without": sum(each.broken_without for each in ever),
        "broken_with": sum(each.broken_with for each in ever),
        "share_of_packets_relayed": round(sum(map(bool, hops)) / len(hops), 4),
        "most_hops": max(hops),
    }


@click.command(help=__doc__)
@click.option("--balancers", default=100)
@click.option("--backends", default=1000)
@click.option("--batch", default=20, help="Backends out at a time.")
@click.option("--connections", default=100_000, help="Open at any time.")
@click.option("--seed", default=1)
@click.option("--slots", default=maglev.DEFAULT_SIZE, help="The table's size.")
def main(**options: int) -> None:
    click.echo(json.dumps(simulate(**options)))


if __name__ == "__main__":
    main()
