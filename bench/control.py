"""Times the daemon: how fast verdicts take effect, what checks cost, and a large configuration."""

import contextlib
import http.client
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from ipaddress import IPv4Address
from pathlib import Path

import click

from bench import traffic
from bench.datapath import attached_program
from lbctl import places
from lbctl.datapath import layout
from lbctl.kernel.bpf import Map
from lbctl.lab.host import LBCTL, wait_for
from lbctl.lab.roles import Backend, Balancer
from lbctl.lab.routers import Bird, next_hops
from lbctl.lab.site import VIP4, Site

Figures = dict[str, float]

_CHECK = 'check = { type = "http", path = "/healthz", interval = "50ms", max_hold = 0 }\n'
_BGP = '[bgp]\nlocal_as = 65001\n[[bgp.peer]]\naddress = "192.0.2.1"\nremote_as = 65000\n'
_ROUTE_CHANGES, _ROUTE_DELETED = 0x40, 25


def _service(name: str, vip: object, backends: list[str], extra: str = "") -> str:
    return f'[service.{name}]\nvip = "{vip}"\nport = 80\nbackends = {backends}\n{extra}'


def _started(site: Site, text: str) -> Balancer:
    balancer = site.add_balancer()
    balancer.configure(text)
    balancer.start_daemon()
    return balancer


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _memory_mib(pid: int) -> float:
    """Private memory, so without the maps."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _scrape(balancer: Balancer) -> dict[str, float]:
    connection = http.client.HTTPConnection("lab")
    connection.sock = balancer.socket("127.0.0.1")
    connection.sock.connect(("127.0.0.1", 9479))
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    return {
        k: float(v) for k, v in (n.split() for n in lines if n.startswith("lbctl_checks_total"))
    }


def _delays(
    balancer: Balancer, backend: Backend, ready: Callable[[], object], effect: Callable[[], None]
) -> Figures:
    """From the time that the daemon gives for a verdict until `effect` returns."""
    delays = []
    for _ in range(20):
        backend.set_healthy(True)
        wait_for(ready, "the backend to return")
        backend.set_healthy(False)
        effect()
        seen, verdict = time.time(), balancer.api.service("web")["backends"][0]["since"]
        delays.append(1000 * (seen - (verdict or 0)))
    return {"median ms": statistics.median(delays), "worst ms": max(delays)}


def verdict_to_table(site: Site) -> Figures:
    backends = [site.add_backend(), site.add_backend()]
    balancer = _started(site, _service("web", VIP4, [each.ipv4 for each in backends], _CHECK))
    pinned = Map.pinned(balancer.path(f"{places.PIN_DIR}/balancer/eth0/state"))
    assert pinned
    tables = layout.State.from_buffer(pinned.memory).tables

    def table_changes() -> None:
        before = tables[1]
        while tables[1] == before:
            time.sleep(0.0001)

    def both_serve() -> bool:
        service = balancer.api.service("web")
        return service["serving"] == 2 and service["condition"] == "healthy"

    return _delays(balancer, backends[0], both_serve, table_changes)


def verdict_to_withdrawal(site: Site) -> Figures:
    backend = site.add_backend()
    Bird(site.router)
    balancer = _started(site, _service("web", VIP4, [backend.ipv4], _CHECK) + _BGP)
    with site.router.network():
        routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    routes.bind((0, _ROUTE_CHANGES))
    routes.settimeout(10)

    def route_goes() -> None:
        while routes.recv(4096)[4] != _ROUTE_DELETED:
            pass

    return _delays(balancer, backend, lambda: next_hops(site.router, VIP4), route_goes)


def _accept_all(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            listener.accept()[0].close()


def checks(site: Site) -> Figures:
    """2,000 backends, which are addresses of one host, each checked once a second."""
    backend, addresses = site.add_backend(), [str(IPv4Address("10.8.0.1") + n) for n in range(2000)]
    backend.stop_servers()
    site.router.ip(f"route add 10.8.0.0/16 via {backend.ipv4}")
    with backend.socket(VIP4) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((VIP4, 80))
        listener.listen(4096)
        threading.Thread(target=_accept_all, args=(listener,), daemon=True).start()
        check = 'check = { type = "tcp", interval = "1s", fall = 1 }'
        balancer = _started(site, _service("web", VIP4, addresses, check))
        wait_for(
            lambda: balancer.api.status(brief=True)["services"][0]["condition"] == "healthy",
            "checks",
        )
        before, cpu, began = _scrape(balancer), _cpu_seconds(balancer.daemon.pid), time.monotonic()
        time.sleep(20)
        cpu, elapsed = _cpu_seconds(balancer.daemon.pid) - cpu, time.monotonic() - began
        after = _scrape(balancer)
    passed = 'lbctl_checks_total{result="pass"}'
    return {
        "checks a second": (after[passed] - before[passed]) / elapsed,
        "cores": cpu / elapsed,
        "false verdicts": balancer.log().count("is down"),
    }


def status(site: Site) -> Figures:
    """Beside `python -c pass`, turn and turn about."""
    balancer = _started(site, _service("web", VIP4, ["10.0.1.11", "10.0.1.12"]))
    config = site.directory / "outside.toml"
    config.write_text(f'[node]\nrun_dir = "{balancer.path(places.RUN_DIR)}"')
    lbctl = [str(Path(sys.executable).with_name("lbctl")), "-c", str(config), "status"]

    def run(command: list[str]) -> float:
        return _seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    pairs = [(run(lbctl), run([sys.executable, "-c", "pass"])) for _ in range(31)]
    return {
        "ms": 1000 * statistics.median(ours for ours, _ in pairs),
        "times bare Python": statistics.median(ours / bare for ours, bare in pairs),
    }


def flows(site: Site) -> Figures:
    balancer = _started(site, traffic.services())
    traffic.Driver(attached_program(balancer), True).open_flows(traffic.WORKLOADS["v4-1m"])
    before, began, peaks = _memory_mib(balancer.daemon.pid), time.monotonic(), [(0.0, 0.0)]
    listing = balancer.start("flows.log", *LBCTL, "flows", "--json")
    while listing.poll() is None:
        with contextlib.suppress(IndexError):  # it has just ended
            peaks.append((_memory_mib(balancer.daemon.pid), _memory_mib(listing.pid)))
        time.sleep(0.1)
    elapsed = time.monotonic() - began
    with (balancer.directory / "flows.log").open("rb") as listed:
        count = sum(1 for _ in listed)
    daemon, command = map(max, zip(*peaks, strict=True))
    return {
        "flows": count,
        "s": elapsed,
        "daemon's growth MiB": daemon - before,
        "command MiB": command,
    }


def _at_scale(site: Site, count: int) -> Figures:
    """Services of 100 backends each, drawn from 16,000."""
    first, balancer = IPv4Address("10.8.0.1"), site.add_balancer()
    pools = ([str(first + (97 * n + b) % 16_000) for b in range(100)] for n in range(count))
    balancer.configure(
        "".join(_service(f"s{n}", traffic.vip(4, n + 1), p) for n, p in enumerate(pools))
    )
    figures = {"cold start s": _seconds(balancer.start_daemon)}
    edits = [
        _seconds(lambda w=weight: balancer.api.set_backend("s0", str(first), weight=w))  # type: ignore[misc]
        for weight in range(1, 12)
    ]
    figures |= {
        "edit ms": 1000 * statistics.median(edits),
        "scrape s": _seconds(lambda: _scrape(balancer)),
    }
    figures["daemon MiB"] = _memory_mib(balancer.daemon.pid)
    balancer.stop_daemon(signal.SIGKILL)
    return figures | {"restart s": _seconds(balancer.start_daemon)}


BENCHMARKS: dict[str, Callable[[Site], Figures]] = {
    "verdict-to-table": verdict_to_table,
    "verdict-to-withdrawal": verdict_to_withdrawal,
    "checks": checks,
    "status": status,
    "flows": flows,
    "100-services": lambda site: _at_scale(site, 100),
    "1000-services": lambda site: _at_scale(site, 1000),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
def main(names: tuple[str, ...]) -> None:
    for name in names or BENCHMARKS:
        with Site() as site:
            figures = {key: round(value, 2) for key, value in BENCHMARKS[name](site).items()}
        click.echo(json.dumps({"benchmark": name, **figures}))


if __name__ == "__main__":
    main()
