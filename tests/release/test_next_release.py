"""An upgrade to a release whose maps are laid out differently, and back."""

from tests.e2e.helpers import VIPS, Stream, reached, reload, services, start
from tests.release.trees import ROOT, build_variant, install

CHANGES = {  # each moves everything behind it
    "bpf/balancer/layout.h": {
        "struct state {\n": "\tu64 novelty[8];\n",
        "struct counters {\n": "\tu64 novelty[8];\n",
        "struct service_record {\n": "\tu64 novelty[8];\n",
    },
    "lbctl/datapath/layout.py": {
        f"class {name}(c.Structure):\n    _fields_ = [": '("novelty", u64 * 8), '
        for name in ("State", "Counters", "ServiceRecord")
    },
}


def test_flows_and_counters_survive_a_change_of_layout(site, tmp_path):
    build_variant(tmp_path, CHANGES)
    one, two, new = (site.add_backend() for _ in range(3))
    balancer = start(site, [one.ipv4, two.ipv6])
    connections = [site.client.connect(VIPS[n % 2]) for n in range(20)]
    owners, stream = [each.backend() for each in connections], Stream(site)
    drained = [f'{{ address = "{address}", drain = true }}' for address in (one.ipv4, two.ipv6)]
    reload(balancer, services([*drained, new.ipv4]))

    def descriptions():
        return set(balancer.path("/sys/fs/bpf/lbctl/balancer/eth0").glob("layout_*"))

    with stream:
        for release in (tmp_path, ROOT):
            packets, before = balancer.api.service("web")["packets"], descriptions()
            balancer.stop_daemon()
            install(balancer, release)
            balancer.start_daemon()
            assert len(descriptions()) == len(descriptions() - before) == 2
            assert balancer.api.service("web")["packets"] >= packets
            assert [each.backend() for each in connections] == owners
            assert reached(site) == {"be3"}
    assert (stream.faults, stream.sent > 100) == ([], True)
