"""Runs a daemon under traffic and constant change, and reports whether it grows."""

import contextlib
import json
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, cycle
from pathlib import Path

import click

from bench import meter, traffic, usage
from lbctl import places
from lbctl.lab import servers
from lbctl.lab.host import wait_for
from lbctl.lab.roles import Backend, Balancer, Client
from lbctl.lab.routers import Bird
from lbctl.lab.site import VIP4, VIP6, Site

Sample = dict[str, float]

_CHECK = 'check = { type = "http", path = "/healthz", interval = "200ms", max_hold = 0 }\n'
_PAUSE, _REQUESTS_A_SECOND, _LASTING_CONNECTIONS = 0.4, 20, 20
_WARM_UP = 0.2  # of the run


def _configuration(backends: list[Backend]) -> str:
    """What is remembered for a time is remembered briefly, so that it levels off in the warm-up."""
    keys = {"vip": [VIP4, VIP6], "backends": [each.ipv4 for each in backends]}
    web = traffic.service("web", **keys, slow_start="1s", second_chance_history="30s")
    echo = traffic.service("echo", **keys, protocol="udp", port=servers.UDP_PORT)
    return web + _CHECK + echo + traffic.BGP


def _send(client: Client, stopping: threading.Event, outcomes: Counter[str]) -> None:
    lasting = [client.connect((VIP4, VIP6)[n % 2]) for n in range(_LASTING_CONNECTIONS)]
    for vip, connection in zip(cycle((VIP4, VIP6)), cycle(lasting)):
        if stopping.wait(1 / _REQUESTS_A_SECOND):
            break
        answers = [bool(client.fetch(vip, timeout=2)), bool(connection.backend()), False]
        with client.udp(vip) as datagrams, contextlib.suppress(OSError):
            datagrams.send(b"soak")
            answers[-1] = bool(datagrams.recv(100))
        outcomes.update("answered" if answer else "unanswered" for answer in answers)
    for connection in lasting:
        connection.close()


def _changes(balancer: Balancer, backend: Backend, turn: int) -> Iterator[object]:
    """One round, with a pause at each yield. Names and addresses are new in each, to show leaks."""
    api, name = balancer.api, f"passing{turn}"
    first, *others, last = (str(traffic.backend(4, (20 * turn + n) % 60_000)) for n in range(20))
    vip = str(traffic.vip(4, 1 + turn % 60_000))

    def health() -> str:
        rows = api.service("web")["backends"]
        return next(row["health"] for row in rows if row["address"] == backend.ipv4)

    yield api.add_service(name, vip=vip, port=traffic.PORT, backends=[first, *others])
    yield api.add_backend(name, last)
    yield api.remove_backend(name, first)
    yield api.set_service("web", second_chance=turn % 4 != 3)
    yield api.add_backend("web", last)  # which never passes its check
    yield api.set_backend("web", backend.ipv4, weight=50 + turn % 100)
    for drain in (True, False):
        yield api.set_backend("web", backend.ipv4, drain=drain)
    for healthy, verdict in ((False, "down"), (True, "up")):
        backend.set_healthy(healthy)
        yield wait_for(lambda v=verdict: health() == v, f"the verdict {verdict}")  # type: ignore[misc]
    yield usage.scrape(balancer), api.status(), api.bgp()
    yield api.explain("tcp", f"198.51.100.2:{1024 + turn % 60_000}", f"{VIP4}:{traffic.PORT}")
    yield sum(1 for _ in api.flows())
    yield api.remove_backend("web", last)
    yield api.remove_service(name)
    yield api.reload()


def _sample(balancer: Balancer) -> Sample:
    pid = balancer.daemon.pid
    files = [usage.descriptor(pid, fd.name) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    maps = {each["map_id"]: int(each["memlock"]) for each in files if "map_id" in each}
    helpers = set(balancer.processes()) - {pid, balancer.pid}
    return {
        "daemon MiB": round(usage.memory_mib(pid), 2),
        "BGP MiB": round(sum(map(usage.memory_mib, helpers)), 2),
        "descriptors": len(files),
        "threads": len(list(Path(f"/proc/{pid}/task").iterdir())),
        "maps": len(maps),
        "maps MiB": round(sum(maps.values()) / 2**20, 2),
        "programs": len({each["prog_id"] for each in files if "prog_id" in each}),
        "links": len({each["link_id"] for each in files if "link_id" in each}),
        "pins": sum(path.is_file() for path in balancer.path(places.PIN_DIR).rglob("*")),
    }


def growth(samples: list[Sample]) -> Sample:
    """After the warm-up, the median of the last third less that of the first."""
    settled = samples[int(_WARM_UP * len(samples)) :]
    third = max(1, len(settled) // 3)
    early, late = (
        {key: statistics.median(sample[key] for sample in part) for key in samples[0]}
        for part in (settled[:third], settled[-third:])
    )
    return {key: round(late[key] - early[key], 2) for key in early}


def _soak(balancer: Balancer, backends: list[Backend], seconds: float) -> list[Sample]:
    """Samples are taken between rounds, when the services are as they were."""
    began, samples = time.monotonic(), []
    for turn in count():
        for _ in _changes(balancer, backends[turn % len(backends)], turn):
            time.sleep(_PAUSE)
        samples.append(_sample(balancer))
        click.echo(json.dumps({"s": round(elapsed := time.monotonic() - began), **samples[-1]}))
        if elapsed >= seconds:
            break
    return samples


@click.command(help=__doc__)
@click.option("--minutes", default=15.0, type=click.FloatRange(0, 24 * 60))
def main(minutes: float) -> None:
    stopping, outcomes = threading.Event(), Counter(answered=0, unanswered=0)
    with Site() as site:
        backends = [site.add_backend() for _ in range(3)]
        Bird(site.router)
        balancer = meter.started(site, _configuration(backends))
        wait_for(lambda: all(site.client.fetch(vip, 0.5) for vip in (VIP4, VIP6)), "the routes")
        sender = threading.Thread(target=_send, args=(site.client, stopping, outcomes))
        sender.start()
        try:
            samples = _soak(balancer, backends, 60 * minutes)
            if not sender.is_alive():
                raise click.ClickException("the traffic ended early")
        finally:
            stopping.set()
            sender.join()
        totals = {
            "rounds": len(samples),
            **outcomes,
            "tracebacks": balancer.log().count("Traceback"),
        }
    click.echo(json.dumps({"benchmark": "soak", **totals, "growth": growth(samples)}))


if __name__ == "__main__":
    main()
