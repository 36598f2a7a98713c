"""Forwarding modes, matching, hash modes, steering and client lists, on real sockets."""

import select
import socket

import pytest

from lbctl.lab.host import wait_for
from lbctl.lab.site import BALANCERS, VIP4, VIP6, Site
from tests.conftest import SMALL_TABLES, service
from tests.e2e.features import (
    MEGABYTE,
    PREFIXES,
    SOURCES,
    configure,
    explained,
    explained_connection,
    own_address,
)
from tests.e2e.helpers import (
    CHECK,
    VIPS,
    backend_status,
    echoed,
    reached,
    services,
    wait_for_health,
    wait_for_serving,
)

WRAPPINGS = {"gue": ("GUE over", 8), "gre": ("GRE over", 4)}
INSIDE = {VIP4: "203.0.113.77", VIP6: "2001:db8:f:1::77"}


@pytest.fixture(scope="module")
def lab():
    """Two balancers, with be1 and be2 on their link and be3 behind the router."""
    with Site() as site:
        for _ in range(2):
            balancer = site.add_balancer()
            balancer.configure(SMALL_TABLES)
            balancer.start_daemon()
            site.add_backend(BALANCERS, agent=False)
        site.add_backend(agent=False)
        for backend in site.backends:
            backend.attach_agent([*VIPS, *PREFIXES], SOURCES)
        first = site.balancers[0]
        for prefix, gateway in zip(PREFIXES, (first.ipv4, first.ipv6), strict=True):
            site.router.ip(f"route add {prefix} via {gateway}")
        yield site
        for balancer in site.balancers:
            assert "Traceback" not in balancer.log()


@pytest.fixture
def site(lab):
    lab.route_vips(lab.balancers[0])
    for balancer in lab.balancers:
        configure(balancer, SMALL_TABLES)
    for backend in lab.backends:
        backend.set_healthy(True)
    return lab


@pytest.fixture
def balancer(site):
    return site.balancers[0]


def names(site):
    return {address: each.name for each in site.backends for address in (each.ipv4, each.ipv6)}


@pytest.mark.parametrize("forward", ["gue", "gre", "direct"])
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_forwarding_mode_carries_traffic_and_checks(site, balancer, forward, family):
    backend = site.backends[0 if forward == "direct" else 2]
    address = getattr(backend, family)
    configure(balancer, services([address], f'forward = "{forward}"\n{CHECK}'))
    wait_for_serving(balancer, 1)
    before = balancer.api.status()["drops"]
    for vip in VIPS:
        connection = site.client.connect(vip)
        answer = backend.name, own_address(site.client, vip), len(MEGABYTE)
        assert connection.request(MEGABYTE) == answer
        assert echoed(site.client.udp(vip)) == backend.name
        words, shim = WRAPPINGS.get(forward, ("as it is", 0))
        room = 1500 - shim - (0 if forward == "direct" else 20 if family == "ipv4" else 40)
        last = explained_connection(balancer, connection.socket)["steps"][-1]
        assert words in last and f"up to {room} bytes" in last
    assert balancer.api.status()["drops"] == before

    backend.set_healthy(False)
    assert "503" in wait_for_health(balancer, address, "down")["reason"]


@pytest.mark.parametrize(
    ("forward", "match"), [("gue", "udp dport 6080"), ("gre", "meta l4proto gre")]
)
def test_checks_take_the_services_own_form(site, balancer, forward, match):
    backend = site.backends[2]
    addresses = [backend.ipv4, backend.ipv6]
    other = service("plain", addresses, port=81, extra=CHECK.replace("{", "{ port = 80,"))
    configure(balancer, services(addresses, f'forward = "{forward}"\n{CHECK}') + other)
    wait_for_serving(balancer, 2)
    chain = f"type filter hook forward priority 0; {match} drop;"
    site.router.run("nft", f"table inet t {{ chain c {{ {chain} }}; }}")
    try:
        for address in addresses:
            wait_for_health(balancer, address, "down")
        assert balancer.api.service("plain")["serving"] == 2
        assert {backend_status(balancer, a, "plain")["health"] for a in addresses} == {"up"}
    finally:
        site.router.run("nft", "delete table inet t")


def test_direct_leaves_out_a_backend_behind_a_router(site, balancer):
    near, _, far = site.backends
    configure(balancer, services([near.ipv4, far.ipv4, far.ipv6], f'forward = "direct"\n{CHECK}'))
    for address in (far.ipv4, far.ipv6):
        assert "needs it on-link" in wait_for_health(balancer, address, "down")["reason"]
    wait_for_serving(balancer, 1)
    assert reached(site, VIP4) == reached(site, VIP6) == {near.name}


def test_connections_outlive_a_change_of_forwarding(site, balancer):
    addresses = [site.backends[0].ipv4, site.backends[1].ipv6]
    configure(balancer, services(addresses))
    connections = [site.client.connect(VIPS[n % 2]) for n in range(12)]
    owners = [each.backend() for each in connections]
    for forward in ("gue", "direct", "gre", "ipip"):
        configure(balancer, services(addresses, f'forward = "{forward}"'))
        assert [each.backend() for each in connections] == owners


def accepted_by(site, vip, port):
    """The backend where a new connection arrives, and the client's end of it."""
    listeners = {backend.socket(vip): backend.name for backend in site.backends}
    for listener in listeners:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen()
    client = site.client.socket(vip)
    client.connect((vip, port))
    (ready,), _, _ = select.select(list(listeners), [], [], 5)
    with ready.accept()[0] as accepted:
        assert accepted.getsockname()[:2] == (vip, port)
    for listener in listeners:
        listener.close()
    return listeners[ready], client


@pytest.mark.parametrize("vip", VIPS)
def test_the_most_specific_service_gets_the_connection(site, balancer, vip):
    one, two, three = site.backends
    inside = INSIDE[vip]
    configure(
        balancer,
        SMALL_TABLES
        + service("any", [one.ipv4], port="any")
        + service("range", [two.ipv6], port=["8000-8100", "65000-65535"])
        + service("single", [three.ipv4], port=8050)
        + service(
            "prefix",
            [one.ipv6],
            vip=PREFIXES,
            port="8000-8100",
            extra=CHECK.replace("{", "{ port = 80,"),
        )
        + service("host", [three.ipv6], vip=list(INSIDE.values()), port=8001),
    )
    wait_for_serving(balancer, 1, "prefix")
    for address, port, name, backend in (
        (vip, 1, "any", one),
        (vip, 7999, "any", one),
        (vip, 8000, "range", two),
        (vip, 8050, "single", three),
        (vip, 8100, "range", two),
        (vip, 8101, "any", one),
        (vip, 65535, "range", two),
        (inside, 8000, "prefix", one),
        (inside, 8001, "host", three),
        (inside[:-1] + "8", 8001, "prefix", one),
    ):
        owner, client = accepted_by(site, address, port)
        answer = explained_connection(balancer, client)
        assert owner == backend.name == names(site)[answer["backend"]]
        assert answer["service"] == name
    assert (
        explained(balancer, "tcp", (own_address(site.client, vip), 1), (inside, 81))["service"]
        is None
    )


@pytest.mark.parametrize("vip", VIPS)
def test_source_hashing_keeps_a_client_on_one_backend_across_balancers(site, vip):
    addresses = [each.ipv4 for each in site.backends]
    for balancer, order in zip(site.balancers, (addresses, addresses[::-1]), strict=True):
        configure(balancer, services(order, 'hash = "source"'))
    site.route_vips(*site.balancers)
    before = [each.api.service("web")["new_flows"] for each in site.balancers]
    owners = reached(site, vip, 100) | {echoed(site.client.udp(vip)) for _ in range(20)}
    for balancer, count in zip(site.balancers, before, strict=True):
        assert balancer.api.service("web")["new_flows"] > count + 10
        answer = explained(balancer, "tcp", (own_address(site.client, vip), 9), (vip, 80))
        assert {names(site)[answer["backend"]]} == owners


@pytest.mark.parametrize("vip", VIPS)
def test_destination_port_hashing_gives_each_port_a_backend(site, balancer, vip):
    addresses = [each.ipv4 for each in site.backends]
    extra = 'hash = "destination-port"'
    configure(balancer, SMALL_TABLES + service("web", addresses, port="any", extra=extra))
    owners = set()
    for port in range(9000, 9012):
        answer = explained(balancer, "tcp", (own_address(site.client, vip), 9), (vip, port))
        owners.add(owner := names(site)[answer["backend"]])
        assert {accepted_by(site, vip, port)[0] for _ in range(4)} == {owner}
    assert len(owners) > 1


def test_connections_outlive_changes_of_hash_and_stateless(site, balancer):
    addresses = [each.ipv4 for each in site.backends]
    held, own = [], {each.name: each.ipv4 for each in site.backends}
    for extra in (
        "",
        'hash = "source"',
        'hash = "source"\nstateless = true',
        'hash = "destination-port"',
        "stateless = true",
        "",
    ):
        configure(balancer, services(addresses, extra))
        for connection, owner in held:
            steps = " ".join(explained_connection(balancer, connection.socket)["steps"])
            assert own[owner] in steps, extra
            assert connection.backend() == owner, extra
            assert explained_connection(balancer, connection.socket)["backend"] == own[owner], extra
        fresh = [site.client.connect(VIPS[n % 2]) for n in range(12)]
        held += [(each, each.request().backend) for each in fresh]


def test_a_stateless_service_leaves_the_connection_table_alone(site, balancer):
    addresses = [each.ipv4 for each in site.backends]
    configure(balancer, SMALL_TABLES + service("bare", addresses, extra="stateless = true"))
    for connection in [site.client.connect(VIPS[n % 2]) for n in range(12)]:
        owner, answer = connection.backend(), explained_connection(balancer, connection.socket)
        assert (names(site)[answer["backend"]], answer["decided_by"]) == (owner, "maglev")
    assert "bare" not in balancer.lbctl("flows").stdout


def test_steering_falls_back_while_its_backends_are_down(site, balancer):
    canary, addresses = site.backends[2], [each.ipv4 for each in site.backends]

    def steer(clients, more=""):
        rule = f'steer = {{ clients = {clients}, backends = "{canary.ipv4}"{more} }}'
        configure(balancer, services(addresses, f"{CHECK}\n{rule}"))
        wait_for_serving(balancer, 3)

    def says(words):
        flows = [((own_address(site.client, vip), 9), (vip, 80)) for vip in VIPS]
        return all(words in " ".join(explained(balancer, "tcp", *f)["steps"]) for f in flows)

    steer(["198.51.100.0/24", "2001:db8:c::/48"])
    assert reached(site, VIP4) == reached(site, VIP6) == {"be3"} and says("only its backends")
    canary.set_healthy(False)
    wait_for_serving(balancer, 2)
    assert reached(site, VIP4) == reached(site, VIP6) == {"be1", "be2"}
    assert says("none of its backends serves")
    canary.set_healthy(True)
    wait_for_serving(balancer, 3)
    assert reached(site, VIP4) == reached(site, VIP6) == {"be3"}

    steer(["198.18.0.0/15"])
    assert reached(site, VIP4, 60) == {"be1", "be2", "be3"}
    steer(["198.18.0.0/15"], ", exclusive = true")
    assert reached(site, VIP4) == reached(site, VIP6) == {"be1", "be2"}


@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        ('deny = ["198.51.100.0/24", "2001:db8:c::/64"]', "denied"),
        ('allow = ["198.18.0.0/15"]', "not_allowed"),
        ('deny = ["0.0.0.0/0", "::/0"]\nallow = ["198.51.100.2", "2001:db8:c::2"]', None),
    ],
)
def test_client_lists_decide_who_is_served_and_spare_the_checks(site, balancer, lists, reason):
    configure(balancer, services([site.backends[0].ipv4], f"{CHECK}\n{lists}"))
    wait_for_serving(balancer, 1)
    for vip in VIPS:
        before = balancer.api.status()["drops"]
        assert site.client.fetch(vip, 0.1 if reason else 5) == (None if reason else "be1")
        answer = explained(balancer, "tcp", (own_address(site.client, vip), 9), (vip, 80))
        assert answer["verdict"] == (f"drop_{reason}" if reason else "forwarded")
        if reason:
            wait_for(lambda b=before: balancer.api.status()["drops"][reason] > b[reason], "a drop")


@pytest.mark.parametrize("vip", VIPS)
def test_a_limit_on_new_flows_spares_open_ones(site, balancer, vip):
    configure(balancer, services([site.backends[0].ipv4], "new_flow_limit = 2"))
    held, flood = site.client.udp(vip), [site.client.udp(vip) for _ in range(40)]
    assert echoed(held) == "be1"
    before = balancer.api.status()["drops"]["over_limit"]
    for each in flood:
        each.send(b"hello")
    assert {echoed(held) for _ in range(10)} == {"be1"}
    wait_for(lambda: balancer.api.status()["drops"]["over_limit"] > before + 20, "drops")
