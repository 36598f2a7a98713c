"""Doctor, with a backend on the kernel's own tunnels."""

from tests.conftest import SMALL_TABLES, service
from tests.doctor.conftest import Report, changed, configured
from tests.vm.test_tunnels import EXAMPLE_VIPS, outer, tunnel_site

__all__ = ["outer", "tunnel_site"]


def test_every_tunnel_passes_and_second_chance_wants_the_agent(tunnel_site, outer):
    site, backend = tunnel_site
    balancer, address = site.balancers[0], backend.ipv4 if outer == 4 else backend.ipv6
    vips = list(EXAMPLE_VIPS.values())
    text = (
        SMALL_TABLES
        + service("web", [address], vip=vips, extra="second_chance = true")
        + service("gue", [address], vip=vips, port="81-90", extra='forward = "gue"')
        + service("gre", [address], vip=vips, port="91-99", extra='forward = "gre"')
    )
    with configured(balancer, text):
        report = Report(balancer)
        assert report.broken == {"second chance"}
        assert f"on {address}, run lbctl agent attach" in report.text("second chance")
        for name in ("tunnel", "GUE", "GRE"):
            assert f"{name} packets are opened" in report.text("decapsulation", "ok")
        assert not Report(backend, "--forward", "gre").broken

        fou = f"ip -{outer} fou"
        with changed(backend, f"{fou} del port 6080", f"{fou} add port 6080 gue"):
            report = Report(balancer, "web")
        assert f"{address}: it lacks the agent" in report.text("second chance")
