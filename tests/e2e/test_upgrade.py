"""An upgrade to a release whose maps are laid out differently, and back."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.e2e.helpers import VIPS, Stream, reached, reload, services, start

ROOT = Path(__file__).parents[2]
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


def build_next_release(directory):
    for name in ("lbctl", "bpf", "native", "bgp"):
        shutil.copytree(ROOT / name, directory / name)
    for file, insertions in CHANGES.items():
        text = (directory / file).read_text()
        for anchor, field in insertions.items():
            assert anchor in text
            text = text.replace(anchor, anchor + field)
        (directory / file).write_text(text)
    subprocess.run([sys.executable, shutil.copy(ROOT / "hatch_build.py", directory)], check=True)


def test_flows_and_counters_survive_a_change_of_layout(site, tmp_path):
    build_next_release(tmp_path)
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
            balancer.environment["PYTHONPATH"] = str(release)
            balancer.start_daemon()
            assert len(descriptions()) == len(descriptions() - before) == 2
            assert balancer.api.service("web")["packets"] >= packets
            assert [each.backend() for each in connections] == owners
            assert reached(site) == {"be3"}
    assert (stream.faults, stream.sent > 100) == ([], True)
