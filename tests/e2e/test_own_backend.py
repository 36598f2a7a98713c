"""Balancers that are among their own backends."""

import pytest

from lbctl.lab.site import BALANCERS, Site
from tests.conftest import SMALL_TABLES
from tests.e2e.features import (
    MEGABYTE,
    SOURCES,
    Both,
    configure,
    explained_connection,
    own_address,
)
from tests.e2e.helpers import (
    CHECK,
    VIPS,
    echoed,
    reached,
    services,
    wait_for_health,
    wait_for_serving,
)


@pytest.fixture(scope="module")
def pair():
    with Site() as site:
        for number in (1, 2):
            both = site.add_machine(Both, f"lb{number}", BALANCERS, 10 + number)
            site.balancers.append(both)
            both.start_servers(*VIPS)
            both.attach_agent(VIPS, SOURCES)
            both.configure(SMALL_TABLES)
            both.start_daemon()
        yield site
        for balancer in site.balancers:
            assert "Traceback" not in balancer.log()


@pytest.fixture
def site(pair):
    for both in pair.balancers:
        both.set_healthy(True)
    return pair


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_lone_balancer_serves_its_own_clients(site, family):
    both = site.balancers[0]
    configure(both, services([getattr(both, family)], CHECK))
    site.route_vips(both)
    wait_for_serving(both, 1)
    for vip in VIPS:
        connection = site.client.connect(vip)
        assert connection.request(MEGABYTE) == ("lb1", own_address(site.client, vip), len(MEGABYTE))
        assert echoed(site.client.udp(vip)) == "lb1"
        assert "is this balancer" in explained_connection(both, connection.socket)["steps"][-1]
    both.set_healthy(False)
    assert "503" in wait_for_health(both, getattr(both, family), "down")["reason"]


@pytest.mark.parametrize("extra", ["", 'forward = "direct"', "second_chance = true"])
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_two_balancers_are_each_others_backends(site, extra, family):
    names = {getattr(each, family): each.name for each in site.balancers}
    for both in site.balancers:
        configure(both, services(names, f"{extra}\n{CHECK}"))
    for both in site.balancers:
        wait_for_serving(both, 2)
    site.route_vips(site.balancers[0])
    connections = [site.client.connect(VIPS[n % 2]) for n in range(40)]
    owners = [each.backend() for each in connections]
    assert set(owners[0::2]) == set(owners[1::2]) == {"lb1", "lb2"}

    for both in site.balancers:
        site.route_vips(both)
        assert [each.backend() for each in connections] == owners
        samples = {
            (each.socket.family, owner): each
            for each, owner in zip(connections, owners, strict=True)
        }
        for (_, owner), connection in samples.items():
            assert connection.request(MEGABYTE).uploaded == len(MEGABYTE)
            assert names[explained_connection(both, connection.socket)["backend"]] == owner
        for vip in VIPS:
            assert {echoed(site.client.udp(vip)) for _ in range(20)} == {"lb1", "lb2"}

    if family == "ipv4":
        report = site.balancers[0].lbctl("doctor", check=False)
        assert report.stdout.endswith("Nothing is broken.\n"), report.stdout

    site.balancers[1].set_healthy(False)
    for both in site.balancers:
        wait_for_serving(both, 1)
    for vip in VIPS:
        assert reached(site, vip, 10) == {"lb1"}
    assert [each.backend() for each in connections] == owners
