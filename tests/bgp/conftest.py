import pytest

from lbctl.lab.routers import Bird
from lbctl.lab.site import Site
from tests.bgp.lab import Node


@pytest.fixture
def site():
    with Site() as made:
        yield made


@pytest.fixture
def bird(site):
    return Bird(site.router)


@pytest.fixture
def node(site):
    made = Node(site.add_balancer())
    yield made
    print(made.log())
