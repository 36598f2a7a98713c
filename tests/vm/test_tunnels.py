"""Backends on the kernel's own tunnels, set up by the commands in docs/backends.md."""

import re
import socket
from pathlib import Path
from typing import NamedTuple

import pytest

from lbctl.lab.roles import Backend
from lbctl.lab.site import BACKENDS, Site
from tests.conftest import SMALL_TABLES
from tests.vm import traffic

MANUAL = Path(__file__).parents[2] / "docs" / "backends.md"
EXAMPLE_VIPS = {4: "203.0.113.10", 6: "2001:db8:f::10"}
EXAMPLE_HOST = 11
DEVICES = {(4, 4): "lbctl4", (6, 4): "lbctl64", (4, 6): "lbctl6", (6, 6): "lbctl6"}
TIMESTAMP_BYTES = 12
ARP, ARP_REQUEST = 0x0806, bytes.fromhex("0001 0800 06 04 0001")


class Tunnel(NamedTuple):
    site: Site
    backend: Backend
    vip: str
    device: str

    def wait_for_health(self, health):
        traffic.wait_for_health(self.site.balancers[0], self.service, health)

    @property
    def service(self):
        return "web6" if ":" in self.vip else "web4"


def commands(heading):
    section = MANUAL.read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    (block,) = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return block


@pytest.fixture(scope="module", params=[4, 6], ids="outer{}".format)
def outer(request):
    return request.param


@pytest.fixture(scope="module")
def tunnel_site(outer):
    with Site() as site:
        balancer = site.add_balancer()
        backend = site.add_machine(Backend, "be1", BACKENDS, EXAMPLE_HOST)
        address = backend.ipv4 if outer == 4 else backend.ipv6
        balancer.configure(
            SMALL_TABLES
            + "".join(traffic.services(f"web{v}", address, vip) for v, vip in EXAMPLE_VIPS.items())
        )
        # The strictest that a distribution might have left.
        backend.sysctl({"ipv4/conf/all/rp_filter": 1, "ipv4/conf/default/rp_filter": 1})
        backend.sh(commands(f"A backend with an IPv{outer} address"))
        backend.sh(commands("GUE") + commands(f"GRE to an IPv{outer} address"))
        backend.sh(commands("An IPv4 VIP") + commands("An IPv6 VIP"))
        backend.start_servers(*EXAMPLE_VIPS.values())
        site.route_vips(balancer)
        balancer.start_daemon()
        yield site, backend
        assert "Traceback" not in balancer.log()


@pytest.fixture(params=[4, 6], ids="inner{}".format)
def tunnel(request, tunnel_site, outer):
    made = Tunnel(*tunnel_site, EXAMPLE_VIPS[request.param], DEVICES[request.param, outer])
    made.wait_for_health("up")
    return made


def test_tcp(tunnel):
    traffic.assert_tcp(tunnel.site.client, tunnel.vip, tunnel.backend)


@pytest.mark.parametrize("size", [100, 1300])
def test_udp(tunnel, size):
    traffic.assert_udp(tunnel.site.client, tunnel.vip, tunnel.backend, size)


def test_a_large_upload_needs_no_icmp(tunnel):
    client, api = tunnel.site.client, tunnel.site.balancers[0].api
    with traffic.connect(client, tunnel.vip) as connection:
        assert connection.request(traffic.UPLOAD).uploaded == len(traffic.UPLOAD)
        segment = connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
    assert segment + TIMESTAMP_BYTES == (1392 if ":" in tunnel.vip else 1412)
    assert api.status()["events"]["too_big_sent"] == 0


def test_the_health_check_goes_through_the_tunnel(tunnel):
    tunnel.backend.ip(f"link set {tunnel.device} down")
    try:
        tunnel.wait_for_health("down")
    finally:
        tunnel.backend.ip(f"link set {tunnel.device} up")
    tunnel.wait_for_health("up")


@pytest.mark.parametrize("forward", ["gue", "gre"])
def test_gue_and_gre_carry_traffic_and_checks(tunnel_site, outer, forward):
    site, backend = tunnel_site
    balancer, address = site.balancers[0], backend.ipv4 if outer == 4 else backend.ipv6
    vips, extra = list(EXAMPLE_VIPS.values()), f'forward = "{forward}"'
    shut, reopen = {
        "gue": (f"ip -{outer} fou del port 6080", f"ip -{outer} fou add port 6080 gue"),
        "gre": (f"ip link set lbctlgre{outer} down", f"ip link set lbctlgre{outer} up"),
    }[forward]
    former = balancer.config.read_text()
    backend.sh(shut)
    try:
        balancer.configure(SMALL_TABLES + traffic.services(forward, address, vips, extra))
        balancer.api.reload(force=True)
        traffic.wait_for_health(balancer, forward, "down")
        backend.sh(reopen)
        traffic.wait_for_health(balancer, forward, "up")
        for vip in vips:
            traffic.assert_tcp(site.client, vip, backend, traffic.UPLOAD)
            traffic.assert_udp(site.client, vip, backend, 1300)
        assert balancer.api.status()["events"]["too_big_sent"] == 0
    finally:
        balancer.config.write_text(former)
        balancer.api.reload(force=True)


def test_the_backend_does_not_answer_arp_for_the_vip(tunnel_site):
    site, backend = tunnel_site
    with site.router.network():
        asker = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    with asker:
        asker.settimeout(traffic.SECONDS)
        asker.bind((BACKENDS.bridge, ARP))
        sender = asker.getsockname()[4] + socket.inet_aton(f"{BACKENDS.ipv4}1")
        for address in (EXAMPLE_VIPS[4], backend.ipv4):
            question = ARP_REQUEST + sender + bytes(6) + socket.inet_aton(address)
            asker.sendto(question, (BACKENDS.bridge, ARP, 0, 0, b"\xff" * 6))
        assert socket.inet_ntoa(asker.recv(64)[14:18]) == backend.ipv4
