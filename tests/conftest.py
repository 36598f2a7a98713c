import json

import pytest
from hypothesis import HealthCheck, settings

from lbctl.lab.site import VIP4, VIP6, Site

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "fuzz", settings.get_profile("quick"), derandomize=False, max_examples=100_000
)
settings.load_profile("quick")

SMALL_TABLES = "[flows]\ncapacity = 16384\n"


def service(name, backends, *, vip=(VIP4, VIP6), port=80, extra=""):
    """A service's table. A backend is an address, or the text of an inline table."""
    entries = ", ".join(each if each.startswith("{") else f'"{each}"' for each in backends)
    return (
        f"[service.{name}]\nvip = {json.dumps(vip)}\nport = {json.dumps(port)}\n"
        f"backends = [{entries}]\n{extra}\n"
    )


@pytest.fixture
def site():
    with Site() as made:
        yield made
        for balancer in made.balancers:
            if (balancer.directory / "daemon.log").exists():
                print(f"--- {balancer.name}\n{balancer.log()[-4000:]}")
                assert "Traceback" not in balancer.log()
