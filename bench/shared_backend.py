"""How soon a backend that every service lists is out of all tables, and what waits meanwhile."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from itertools import pairwise

from bench import listeners, traffic, usage
from lbctl.datapath import layout
from lbctl.lab.host import wait_for
from lbctl.lab.roles import Balancer
from lbctl.lab.routers import Bird
from lbctl.lab.site import VIP4, Site

_POOL, _FIRST = 1009, IPv4Address("10.8.0.1")  # a prime, so that no two services share a table
_CANARY_PORT, _PATIENCE = 81, 120
_CHECK = 'check = {{ type = "tcp", via = "address", interval = "{}", rise = 1, fall = 1 }}\n'


def _configuration(count: int, shared: list[str]) -> str:
    """The canary's backend is probed so often that the gaps show any stall of the daemon's loop."""
    pools = ([str(_FIRST + (97 * n + b) % _POOL) for b in range(99)] for n in range(count))
    services = (
        traffic.service(f"s{n}", vip=str(traffic.vip(4, n + 1)), backends=pool + shared)
        + _CHECK.format("2s")
        for n, pool in enumerate(pools)
    )
    canary = traffic.service("canary", vip=VIP4, port=_CANARY_PORT, backends=[str(_FIRST)])
    return "".join(services) + canary + _CHECK.format("10ms") + traffic.BGP


def _settle(balancer: Balancer, count: int) -> None:
    def all_serve() -> bool:
        time.sleep(1)  # a status of this size is work for the daemon
        status = balancer.api.status(brief=True)
        serving = sum(service["serving"] for service in status["services"])
        announced = sum(route["announced"] for route in status["bgp"]["routes"])
        return status["programmed"] and (serving, announced) == (100 * count + 1, count + 1)

    wait_for(all_serve, "every backend to serve and every VIP to be announced", _PATIENCE)
    time.sleep(1)


def _rebuilt(balancer: Balancer, count: int, cause: Callable[[], object]) -> tuple[float, float]:
    """When `cause` began, and when the kernel had `count` new tables."""
    state = usage.pinned_map(balancer, "state")
    tables = layout.State.from_buffer(state.memory).tables
    before = tables[: 2 * count]

    def all_new() -> bool:
        return sum(a != b for a, b in zip(before, tables[: 2 * count], strict=True)) >= count

    with ThreadPoolExecutor(1) as pool:
        began, caused = time.time(), pool.submit(cause)
        wait_for(all_new, "every table to be replaced", _PATIENCE)
        ended = time.time()
        caused.result()
    return began, ended


def _longest_gap_ms(arrivals: list[float], began: float) -> float:
    """From `began` until a little later than now, since a change has an aftermath."""
    time.sleep(1)
    times = [began, *(each for each in arrivals if each > began), time.time()]
    return 1000 * max(later - earlier for earlier, later in pairwise(times))


def measure(site: Site, count: int) -> dict[str, float]:
    others, shared = site.add_backend(agent=False), site.add_backend(agent=False)
    others.stop_servers()
    others.ip("route add local 10.8.0.0/16 dev lo")
    site.router.ip(f"route add 10.8.0.0/16 via {others.ipv4}")
    Bird(site.router)
    (balancer := site.add_balancer()).configure(_configuration(count, [shared.ipv4]))
    with (
        listeners.accepting(others, "0.0.0.0", traffic.PORT),
        listeners.accepting(others, str(_FIRST), _CANARY_PORT) as probes,
    ):
        balancer.start_daemon()
        _settle(balancer, count)
        figures = {"gap in probes at rest ms": _longest_gap_ms(probes, time.time())}
        with listeners.route_changes(site.router) as routes:
            began, ended = _rebuilt(balancer, count, shared.stop_servers)
            figures["gap in probes, check ms"] = _longest_gap_ms(probes, began)
            backends = balancer.api.service("s0")["backends"]
            (verdict,) = (each["since"] for each in backends if each["address"] == shared.ipv4)
            figures["out by check s"] = ended - (verdict or 0)

            shared.start_servers()
            _settle(balancer, count)
            balancer.configure(_configuration(count, []))
            began, ended = _rebuilt(balancer, count, balancer.api.reload)
            figures["gap in probes, reload ms"] = _longest_gap_ms(probes, began)
            figures["out by reload s"] = ended - began
            figures["routes lost"] = listeners.count_withdrawals(routes)
        return figures | {"false verdicts": balancer.log().count("is down") - 1}
