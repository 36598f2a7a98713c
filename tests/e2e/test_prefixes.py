"""A VIP that is a prefix, from the agent to the router."""

from lbctl.lab.host import wait_for
from lbctl.lab.routers import Bird, next_hops
from lbctl.native import compiled
from tests.conftest import SMALL_TABLES, service
from tests.e2e.features import PREFIXES, SOURCES
from tests.e2e.helpers import CHECK
from tests.e2e.test_announcing import BGP

ENDS = ("203.0.113.64", "203.0.113.127", "2001:db8:f:1::1", "2001:db8:f:1:ffff:ffff:ffff:ffff")


def test_a_prefix_is_announced_whole_and_served_throughout(site):
    config = site.directory / "bird.conf"
    shipped = compiled("bird.conf").read_text()
    widened = shipped.replace("net.len = 32", "net ~ [ 203.0.113.0/24+ ]")
    config.write_text(widened.replace("net.len = 128", "net ~ [ 2001:db8:f::/48+ ]"))
    Bird(site.router, config)
    backend, balancer = site.add_backend(agent=False), site.add_balancer()
    before = backend.sh("ip route show table local; ip -6 route show table local dev lo")
    backend.attach_agent(PREFIXES, SOURCES)
    web = service(
        "web", [backend.ipv4], vip=PREFIXES, port="1-1000", extra=CHECK.replace("{", "{ port = 80,")
    )
    balancer.configure(SMALL_TABLES + web + BGP % "30s")
    balancer.start_daemon()

    def routed(*hops):
        wait_for(
            lambda: [next_hops(site.router, each) for each in PREFIXES] == list(hops), "routes"
        )

    routed({balancer.ipv4}, {balancer.ipv6})
    assert [route["vip"] for route in balancer.report("bgp")["routes"]] == list(PREFIXES)
    assert [site.client.fetch(vip) for vip in ENDS] == ["be1"] * len(ENDS)

    backend.lbctl("agent", "detach")
    routed(set(), set())
    assert backend.sh("ip route show table local; ip -6 route show table local dev lo") == before
