"""Several lab balancers at once."""

import contextlib
from collections.abc import Iterator, Sequence

from lbctl.api.types import FleetStatus
from lbctl.lab.host import wait_for
from lbctl.lab.roles import Balancer
from lbctl.lab.site import Site


def start_together(balancers: Sequence[Balancer]) -> None:
    """All from this thread, because a lab's process dies with the thread that started it."""
    for balancer in balancers:
        balancer.launch()
    for balancer in balancers:
        wait_for(balancer.answers, f"{balancer.name}'s daemon", 120)


def wait_for_agreement(balancers: Sequence[Balancer], seconds: float = 30) -> FleetStatus:
    """Until each says that these are the fleet, and that they agree."""

    def agreed() -> FleetStatus | None:
        reports = [balancer.api.fleet() for balancer in balancers]
        whole = all(len(each["balancers"]) == len(balancers) for each in reports)
        return reports[0] if whole and all(r["agree"] and r["current"] for r in reports) else None

    return wait_for(agreed, "the fleet to agree", seconds)


@contextlib.contextmanager
def cut_off(site: Site, balancer: Balancer, *networks: str) -> Iterator[None]:
    """The router silently drops what the balancer sends to these IPv4 networks."""
    rules = [f"from {balancer.ipv4} to {network} blackhole" for network in networks]
    site.router.ip(*(f"rule add {rule}" for rule in rules))
    try:
        yield
    finally:
        site.router.ip(*(f"rule del {rule}" for rule in rules))
