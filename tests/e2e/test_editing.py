"""Live edits, from the command line."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lbctl import LbctlError
from lbctl.api.client import Client
from lbctl.config import schema
from lbctl.lab.host import LBCTL, wait_for
from lbctl.lab.site import VIP4
from tests.conftest import SMALL_TABLES, service
from tests.e2e.helpers import reached, refused, start


def test_a_service_from_nothing_to_nothing(site):
    one, two, balancer = site.add_backend(), site.add_backend(), site.add_balancer()
    balancer.configure("# mine\n" + SMALL_TABLES)
    balancer.start_daemon()
    site.route_vips(balancer)
    for command, expected in (
        (f"service add web --vip {VIP4} --port 80 81 --backend {one.ipv4}", {"be1"}),
        (f"backend add web {two.ipv6}", {"be1", "be2"}),
        (f"backend drain web {one.ipv4}", {"be2"}),
        (f"backend undrain web {one.ipv4}", {"be1", "be2"}),
        (f"backend set web {two.ipv6.upper()} --weight 0", {"be1"}),
        (f"service set web --backend {two.ipv4} --slow-start 1s", {"be2"}),
        (
            f"service set web --second-chance --steer clients='::/0',backends='{two.ipv4}'",
            {"be2"},
        ),
        ("service set web --unset slow-start steer --check type='tcp',rise=1", {"be2"}),
    ):
        balancer.lbctl(*command.split())
        assert reached(site) == expected, command
        assert balancer.report("reload", "--dry-run")["changes"] == []  # the file agrees
    assert [row["address"] for row in balancer.report("backend", "list")] == [two.ipv4]
    assert "tcp/80,81" in balancer.lbctl("service", "list").stdout

    before = balancer.config.read_text()
    assert "--force" in refused(balancer, "backend", "remove", "web", two.ipv4)
    assert "--force" in refused(balancer, "service", "remove", "web")
    assert "0 to 65535" in refused(balancer, "backend", "add", "web", one.ipv4, "--weight", "70000")
    assert "write an IP address" in refused(balancer, "backend", "add", "web", "x/../y\n")
    assert "is empty" in refused(balancer, "backend", "remove", "web", "", "--force")
    assert "no such file" in refused(balancer, "-c", "/typo", "backend", "drain", "web", two.ipv4)
    assert "did you mean web" in refused(balancer, "backend", "list", "wbe")
    assert balancer.config.read_text() == before
    balancer.lbctl("service", "remove", "web", "--force")
    assert site.client.fetch(VIP4, timeout=0.3) is None
    assert "# mine" in balancer.config.read_text()


def test_apply_and_its_dry_run(site):
    addresses = [site.add_backend().ipv4 for _ in range(2)]
    balancer = start(site, addresses[:1])
    (wanted := site.directory / "wanted.toml").write_text(service("web", addresses))
    before = balancer.config.read_text()
    assert balancer.lbctl("apply", wanted, "--dry-run").stdout == (
        "Service web changed; 50.0% of its table would move\n  backend 10.0.1.12 added\n"
        "Service echo removed\n  udp 203.0.113.10, 2001:db8:f::10 port 7\n  backends: 1\n"
        "Dry run: nothing was applied.\n"
    )
    assert (balancer.config.read_text(), reached(site)) == (before, {"be1"})
    balancer.lbctl("apply", wanted)
    assert reached(site) == {"be1", "be2"}
    assert list(schema.load(balancer.config).services) == ["web"]


def test_drain_waits_for_the_flows(site):
    one, two = site.add_backend(), site.add_backend()
    balancer = start(site, [one.ipv4, two.ipv4])
    held = [c for c in (site.client.connect(VIP4) for _ in range(30)) if c.backend() == "be1"]
    drain = ("backend", "drain", "web", one.ipv4, "--wait")
    assert f"still has {len(held)} flows" in refused(balancer, *drain, "--timeout", "0")
    waiting, output = balancer.start("drain.log", *LBCTL, *drain), balancer.directory / "drain.log"
    wait_for(lambda: f"{len(held)} flows left" in output.read_text(), "the first count")
    for connection in held:
        assert connection.backend() == "be1"
        connection.close()
    assert waiting.wait(20) == 0
    assert output.read_text().endswith(": 0 flows left\n")


def test_an_edit_says_what_it_costs_in_flows_and_a_table_too_small_needs_force(site):
    one, two = site.add_backend(), site.add_backend()
    balancer = start(site, [one.ipv4, two.ipv4])
    held = [site.client.connect(VIP4) for _ in range(300)]
    owners = [connection.backend() for connection in held]
    original = balancer.config.read_text()

    def dry_run(old, new):
        balancer.config.write_text(original.replace(old, new))
        return balancer.report("reload", "--dry-run")

    for old, new, lost in (
        (f'"{one.ipv4}", ', "", owners.count("be1")),
        (f'"{one.ipv4}"', f'{{ address = "{one.ipv4}", drain = true }}', 0),
        ("port = 80", "port = 81", 300),
        ("port = 80", 'port = 80\ndeny = "198.51.100.0/24"', 300),
        ("port = 80", 'port = 80\ndeny = "10.0.0.0/8"', 0),
        ("service.web", "service.www", 0),
    ):
        assert sum(change["flows"] for change in dry_run(old, new)["changes"]) == lost, new
    outcome = dry_run("16384", "128")
    assert outcome["settings"] == ["flows.capacity: 16384 -> 128"]
    assert "open flows" in outcome["warnings"][0]
    assert outcome["warnings"][0] + "; if that is meant, add --force" in refused(balancer, "reload")
    balancer.stop_daemon()
    assert "--force" in refused(balancer, "run")
    balancer.start_daemon("--force")
    assert outcome["warnings"][0] in balancer.log()
    assert [connection.backend() for connection in held] == owners  # no slot has moved
    wait_for(lambda: "table is full" in balancer.lbctl("status").stdout, "the warning")
    assert "this ends or may move: " in balancer.lbctl("backend", "remove", "web", one.ipv4).stdout


def test_concurrent_edits_are_all_kept(site):
    balancer = start(site, ["10.0.1.1"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: balancer.api.add_backend("web", f"10.0.1.{n}"), range(2, 41)))
    assert len(schema.load(balancer.config).services["web"].backends) == 40
    assert balancer.api.service("web")["serving"] == 40


def test_a_hand_edit_is_neither_overwritten_nor_applied(site):
    balancer = start(site, ["10.0.1.1"])
    balancer.config.write_text(edited := balancer.config.read_text().replace(".1.1", ".1.2"))
    assert "has changed since" in refused(balancer, "backend", "add", "web", "10.0.1.3")
    assert "not applied" in balancer.lbctl("status").stdout
    assert balancer.config.read_text() == edited
    assert [b["address"] for b in balancer.api.service("web")["backends"]] == ["10.0.1.1"]
    balancer.lbctl("reload")
    balancer.lbctl("backend", "add", "web", "10.0.1.3")


def test_a_full_disk_changes_nothing(site):
    balancer = start(site, ["10.0.1.1"])
    balancer.stop_daemon()
    balancer.sh(
        f"mkdir /run/disk; mount -t tmpfs -o size=4k none /run/disk; cp {balancer.config} /run/disk"
    )
    balancer.start_daemon("-c", "/run/disk/lbctl.toml")
    assert "No space left" in refused(balancer, "backend", "add", "web", "10.0.1.3")
    assert (
        balancer.sh("cat /run/disk/* ; ls -A /run/disk")
        == balancer.config.read_text() + "lbctl.toml\n"
    )
    assert balancer.api.service("web")["configured"] == 1


def as_user(balancer, groups, action):
    """What the action returns, or its refusal, in a child that is `nobody`."""
    run_dir, (ours, theirs) = balancer.api.path.rpartition("/")[0], socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            os.chdir(run_dir)
            os.setgroups(groups)
            os.setresgid(65534, 65534, 65534)
            os.setresuid(65534, 65534, 65534)
            theirs.send(json.dumps(action(Client("lbctl.sock"))).encode())
        except LbctlError as error:
            theirs.send(str(error).encode())
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(child, 0)
    return ours.recv(9999).decode()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_only_root_and_the_group_may_use_the_api(site):
    adm = 4
    balancer = start(site, ["10.0.1.1"], node='api_group = "adm"\n')
    command = {"type": "command", "command": ["true"]}
    assert "not permitted" in as_user(balancer, [], lambda api: api.bgp())
    assert "added" in as_user(balancer, [adm], lambda api: api.add_backend("web", "10.0.1.2"))
    assert "only root" in as_user(
        balancer, [adm], lambda api: api.set_service("web", check=command)
    )
    assert "only root" in as_user(
        balancer, [adm], lambda api: api.stream("capture", verdict="passed")
    )
    for values in ({"check": {"type": "https", "ca_file": "/etc/shadow"}}, {"vip": balancer.ipv4}):
        assert "only root" in as_user(
            balancer, [adm], lambda a, v=values: a.set_service("web", **v)
        )
    planting = service("web", ["10.0.1.3"]) + '["\\u0066leet"]\netcd = "http://127.0.0.1"\n'
    assert "10.0.1.3 added" in as_user(balancer, [adm], lambda api: api.apply(planting))
    assert "etcd" not in balancer.config.read_text()
