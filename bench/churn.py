"""Changes balancers and backends at random under real connections, and counts those that break.

A fleet of four balancers sits behind a BIRD router. A balancer that is started has no memory: no
connection table, and no state on disk. No backend dies, so no connection has an excuse.
"""

import json
import random
import resource
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import click

from lbctl.lab.etcd import Etcd
from lbctl.lab.fleet import start_together
from lbctl.lab.host import wait_for
from lbctl.lab.roles import Balancer, Connection
from lbctl.lab.routers import Bird, next_hops
from lbctl.lab.site import VIP4, VIP6, Site

_CONFIGURATION = """
[flows]
capacity = 65536

[service.web]
vip = ["{vip4}", "{vip6}"]
port = 80
backends = {backends}
second_chance = {second_chance}
check = {{ type = "http", path = "/healthz", interval = "250ms", timeout = "3s" }}

[bgp]
local_as = 65001
converge = "200ms"

[[bgp.peer]]
address = "192.0.2.1"
remote_as = 65000
"""
T = TypeVar("T")
_VIPS = VIP4, VIP6
_PATIENCE_SECONDS = 5  # a connection that stalls for longer counts as broken
_RENEWED = 0.05  # the share of the connections that is closed and opened anew at each step


class _Churn:
    def __init__(self, site: Site, balancers: int, backends: int, seed: int) -> None:
        self.site, self._chance = site, random.Random(seed)
        Bird(site.router)
        self._etcd = Etcd(site)
        self._etcd.start()
        pool = [site.add_backend() for _ in range(backends)]
        self._spare = [each.ipv6 if n % 2 else each.ipv4 for n, each in enumerate(pool)]
        self._serving = [self._spare.pop() for _ in range(backends // 2)]
        self._draining: list[str] = []
        self._active = [site.add_balancer() for _ in range(balancers)]
        self._drained: list[Balancer] = []
        self._stopped: list[Balancer] = []

    def start(self, second_chance: bool) -> None:
        fields = {"backends": self._serving, "second_chance": json.dumps(second_chance)}
        for balancer in self._active:
            balancer.configure(
                _CONFIGURATION.format(vip4=VIP4, vip6=VIP6, **fields) + self._etcd.table()
            )
        start_together(self._active)
        self._wait_for_routes()

    def step(self, number: int) -> str:
        """Backends and balancers by turns. A change of backends is not waited for."""
        choices: dict[Callable[[], None], object] = (
            {
                self.stop_balancer: self._active[1:],
                self.drain_balancer: self._active[1:],
                self.start_balancer: self._stopped,
                self.resume_balancer: self._drained,
            }
            if number % 2
            else {
                self.add_backend: self._spare,
                self.drain_backend: self._serving[1:],
                self.undrain_backend: self._draining,
                self.reweight_backend: True,
            }
        )
        (action := self._chance.choice([each for each, possible in choices.items() if possible]))()
        self._wait_for_routes()
        return action.__name__

    def stop_balancer(self) -> None:
        balancer = self._move(self._active, self._stopped)
        balancer.stop_daemon()
        self._wait_for_routes()
        balancer.lbctl("detach")

    def start_balancer(self) -> None:
        self._move(self._stopped, self._active).start_daemon()

    def drain_balancer(self) -> None:
        self._move(self._active, self._drained).api.drain_node(force=True)

    def resume_balancer(self) -> None:
        self._move(self._drained, self._active).api.resume_node()

    def add_backend(self) -> None:
        self._any().api.add_backend("web", self._move(self._spare, self._serving))

    def drain_backend(self) -> None:
        self._any().api.set_backend("web", self._move(self._serving, self._draining), drain=True)

    def undrain_backend(self) -> None:
        self._any().api.set_backend("web", self._move(self._draining, self._serving), drain=False)

    def reweight_backend(self) -> None:
        address, weight = self._chance.choice(self._serving), self._chance.randint(10, 400)
        self._any().api.set_backend("web", address, weight=weight)

    def _any(self) -> Balancer:
        return self._chance.choice(self._active)

    def _move(self, source: list[T], target: list[T]) -> T:
        target.append(source.pop(self._chance.randrange(len(source))))
        return target[-1]

    def _wait_for_routes(self) -> None:
        wanted = [{each.ipv4 for each in self._active}, {each.ipv6 for each in self._active}]
        wait_for(
            lambda: [next_hops(self.site.router, vip) for vip in _VIPS] == wanted, "the routes", 60
        )


class _Traffic:
    """Long-lived connections, and a stream of short ones that runs through the steps."""

    def __init__(self, site: Site, connections: int, seed: int) -> None:
        self._client, self._wanted, self._chance = site.client, connections, random.Random(seed)
        self._open: list[tuple[Connection, str | None]] = []
        self.tally: Counter[str] = Counter(long_lived=0, broken=0, short=0, short_failed=0)
        self.stopping = threading.Event()
        self.stream = threading.Thread(target=self._stream, daemon=True)

    def exercise(self) -> None:
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(lambda each: each[0].backend(), self._open))
        whole = [
            each
            for each, answer in zip(self._open, answers, strict=True)
            if answer and answer == each[1]
        ]
        self.tally["broken"] += len(self._open) - len(whole)
        self._chance.shuffle(whole)
        for _ in range(int(len(whole) * _RENEWED)):
            whole.pop()[0].close()
        for number in range(len(whole), self._wanted):
            self.tally["long_lived"] += 1
            try:
                connection = self._client.connect(_VIPS[number % 2], _PATIENCE_SECONDS)
            except OSError:
                self.tally["broken"] += 1
            else:
                whole.append((connection, connection.backend()))
        self._open = whole

    def _stream(self) -> None:
        while not self.stopping.wait(0.01):
            self.tally["short"] += 1
            vip = _VIPS[self.tally["short"] % 2]
            self.tally["short_failed"] += not self._client.fetch(vip, _PATIENCE_SECONDS)


def run(
    second_chance: bool,
    steps: int,
    connections: int,
    seed: int,
    balancers: int = 4,
    backends: int = 8,
) -> dict[str, object]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Site() as site:
        churn, traffic = _Churn(site, balancers, backends, seed), _Traffic(site, connections, seed)
        churn.start(second_chance)
        traffic.exercise()
        traffic.stream.start()
        done: Counter[str] = Counter()
        try:
            for number in range(steps):
                done[churn.step(number)] += 1
                traffic.exercise()
        finally:
            traffic.stopping.set()
            traffic.stream.join()
        agents = [each.report("agent", "status")["agents"][0]["counters"] for each in site.backends]
    packets = {
        key: sum(each[key] for each in agents) for key in ("opened", "relayed_here", "drop_unowned")
    }
    return {
        "second_chance": second_chance,
        **traffic.tally,
        "packets": packets,
        "steps": dict(done),
    }


@click.command(help=__doc__)
@click.option("--steps", default=50)
@click.option("--connections", default=1000)
@click.option("--seed", default=1)
def main(steps: int, connections: int, seed: int) -> None:
    results = []
    for second_chance in (True, False):
        results.append(run(second_chance, steps, connections, seed))
        click.echo(json.dumps(results[-1]))
    if results[0]["broken"] or results[0]["short_failed"] or not results[1]["broken"]:
        raise click.ClickException("connections must break without second chance, and only without")


if __name__ == "__main__":
    main()
