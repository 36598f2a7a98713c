"""A backend with no agent and no tunnel, set up by the commands in docs/backends.md."""

from lbctl.lab.site import BALANCERS
from tests.conftest import SMALL_TABLES
from tests.vm import traffic
from tests.vm.test_tunnels import EXAMPLE_VIPS, commands


def test_direct_carries_traffic_and_checks(site):
    backend, balancer = site.add_backend(BALANCERS, agent=False), site.add_balancer()
    backend.sysctl({"ipv4/conf/all/rp_filter": 1})
    vips = list(EXAMPLE_VIPS.values())
    balancer.configure(SMALL_TABLES)
    balancer.start_daemon()
    site.route_vips(balancer)
    for address in (backend.ipv4, backend.ipv6):
        backend.ip("address flush dev lo scope global")
        balancer.configure(
            SMALL_TABLES + traffic.services("web", address, vips, 'forward = "direct"')
        )
        balancer.api.reload(force=True)
        traffic.wait_for_health(balancer, "web", "down")
        backend.sh(commands("A direct backend"))
        traffic.wait_for_health(balancer, "web", "up")
        for vip in vips:
            traffic.assert_tcp(site.client, vip, backend, traffic.UPLOAD)
            traffic.assert_udp(site.client, vip, backend, 1452)
    assert balancer.api.status()["events"]["too_big_sent"] == 0
