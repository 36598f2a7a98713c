"""Runs examples/nginx as it stands."""

import http.client
import os
import sys
from pathlib import Path

from lbctl.lab.host import wait_for
from lbctl.lab.roles import Backend
from lbctl.lab.site import BACKENDS
from tests.e2e.features import own_address
from tests.e2e.helpers import VIPS, wait_for_serving

EXAMPLE = Path(__file__).parents[2] / "examples" / "nginx"


def page(site, vip):
    connection = http.client.HTTPConnection(vip, 80, timeout=5)
    with site.client.network():
        connection.connect()
    connection.request("GET", "/")
    text = connection.getresponse().read().decode()
    connection.close()
    return text


def test_both_nginx_hosts_serve_and_see_the_clients_own_address(site):
    hosts = [site.add_machine(Backend, f"web{n}", BACKENDS, 10 + n) for n in (1, 2)]
    for host in hosts:
        host.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        host.sh("mount -t tmpfs tmpfs /var/lib/nginx")
        named = f"echo {host.name} > /proc/sys/kernel/hostname; exec {EXAMPLE}/backend.sh"
        host.start("nginx.log", "unshare", "--uts", "sh", "-ec", named)
    for host in hosts:
        wait_for(host.path("/run/nginx.pid").exists, "nginx")
    balancer = site.add_balancer()
    balancer.sh("mount -t tmpfs tmpfs /var/lib")  # for the default state_dir
    balancer.config.write_text((EXAMPLE / "lbctl.toml").read_text())
    balancer.start_daemon()
    site.route_vips(balancer)

    for serving in (["web1", "web2"], ["web1"]):
        if "web2" not in serving:
            hosts[1].path("/run/nginx.leaving").touch()
        wait_for_serving(balancer, len(serving))
        for vip in VIPS:
            pages = {f"{n} sees {own_address(site.client, vip)} at {vip}\n" for n in serving}
            assert {page(site, vip) for _ in range(30)} == pages
