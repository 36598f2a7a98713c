"""Flows, captures, metrics, events, and the API against its description."""

import http.client
import json
import os
import pty
import re
import signal
import socket
import subprocess

import jsonschema
import pytest

from lbctl.lab.host import LBCTL, wait_for
from lbctl.lab.site import VIP4, VIP6
from lbctl.server import openapi
from tests.e2e.helpers import CHECK, echoed, reached, refused, start, wait_for_serving
from tests.unit.test_monitoring import DEPLOY


@pytest.fixture
def balancer(site):
    started = start(site, [site.add_backend().ipv4, site.add_backend().ipv6], CHECK)
    wait_for_serving(started, 2)
    wait_for_serving(started, 2, "echo")
    return started


def test_flows_are_listed_and_filtered(site, balancer):
    held = [site.client.connect(VIP4, client_port=30000 + n) for n in range(20)]
    on_first = {
        f"{site.client.ipv4}:{30000 + n}" for n, c in enumerate(held) if c.backend() == "be1"
    }
    echoed(site.client.udp(VIP6))

    def listed(*filters):
        lines = balancer.lbctl("flows", "--json", *filters).stdout.splitlines()
        return [json.loads(line) for line in lines]

    assert len(listed()) == len(balancer.lbctl("flows").stdout.splitlines()) - 1 == 21
    assert {
        row["client"] for row in listed("--backend", "10.0.1.11", "--service", "web")
    } == on_first
    assert [row["vip"] for row in listed("--protocol", "UDP")] == [f"[{VIP6}]:7"]
    assert len(listed("--client", "198.51.100.0/24", "--port", "80", "--limit", "7")) == 7
    assert 'client = "x": write an address' in refused(balancer, "flows", "--client", "x")
    assert [table["entries"] for table in balancer.api.status()["flow_tables"]] == [20, 1]


def capturing(balancer):
    """Reads the word that the data path tests, straight from its map."""
    code = (
        "from pathlib import Path; from lbctl.kernel.bpf import Map;"
        "from lbctl.datapath import layout;"
        "state = Map.pinned(Path('/sys/fs/bpf/lbctl/balancer/eth0/state')).memory;"
        "print(layout.State.from_buffer(state).settings.capturing)"
    )
    return balancer.run(LBCTL[0], "-c", code).stdout != "0\n"


def test_a_capture_has_the_chosen_packets_with_their_verdicts(site, balancer):
    file = site.directory / "seen.pcapng"
    options = ("--service", "echo", "--backend", "10.0.1.11", "--client", site.client.ipv6)
    capture = balancer.start("capture.log", *LBCTL, "capture", "-w", file, "--count", "5", *options)
    wait_for(lambda: capturing(balancer), "the capture")
    assert "another capture" in refused(balancer, "capture")
    reached(site, VIP6)
    for vip in (VIP4, VIP6) * 40:
        echoed(site.client.udp(vip))
    assert capture.wait(20) == 0
    lines = subprocess.check_output(["tcpdump", "-nr", "-"], input=file.read_bytes()).splitlines()
    assert [f"> {VIP6}.7: UDP, length 5".encode() in line for line in lines] == [True] * 5
    assert file.read_bytes().count(b"verdict=forwarded service=echo backend=10.0.1.11") == 5


@pytest.mark.parametrize("victim", ["reader", "daemon"])
def test_a_capture_stops_with_the_death_of_its(site, balancer, victim):
    reader = balancer.start("capture.log", *LBCTL, "capture", "-w", "/dev/null")
    wait_for(lambda: capturing(balancer), "the capture")
    (reader if victim == "reader" else balancer.daemon).send_signal(signal.SIGKILL)
    assert wait_for(lambda: site.client.fetch(VIP4) and not capturing(balancer), "its end")


def exchange(connected, method, path, body=None):
    connection = http.client.HTTPConnection("lbctl")
    connection.sock = connected
    connection.request(method, path, body)
    response = connection.getresponse()
    return response.status, response.read()


def test_metrics_pass_promtool_and_tcp_changes_nothing(site, balancer):
    def over_tcp(method, path):
        (connection := balancer.socket("127.0.0.1")).connect(("127.0.0.1", 9479))
        return exchange(connection, method, path)

    reached(site)
    page = over_tcp("GET", "/metrics")[1].decode()
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    samples = dict(line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    assert samples['lbctl_drops_total{reason="no_backend"}'] == "0"
    assert samples['lbctl_backend_up{service="web",backend="2001:db8:b::12"}'] == "1"
    assert samples['lbctl_service_new_flows_total{service="web"}'] == "30"
    assert int(samples["lbctl_flow_table_misses_total"]) >= 30  # with any late resets of probes
    assert int(samples['lbctl_service_packets_total{service="web"}']) > 90
    shipped = "".join((DEPLOY / name).read_text() for name in ("alerts.yml", "dashboard.json"))
    used = {name.removesuffix("_bucket") for name in re.findall(r"lbctl_\w+", shipped)}
    assert used <= set(re.findall(r"# TYPE (\w+)", page))
    assert over_tcp("POST", "/v1/reload")[0] == 404
    assert {line.split()[3] for line in balancer.sh("ss -Hltn").splitlines()} == {"127.0.0.1:9479"}


def test_events_arrive_as_they_happen(site, balancer):
    events = balancer.api.events()
    site.backends[0].set_healthy(False)
    event = next(event for event in events if event["kind"] == "health")
    assert (event["fields"]["backend"], event["fields"]["health"]) == ("10.0.1.11", "down")


def test_the_log_can_be_json(site, balancer):
    balancer.stop_daemon()
    (balancer.directory / "daemon.log").unlink()
    balancer.start_daemon("--log-format", "json")
    assert "node" in {json.loads(line)["kind"] for line in balancer.log().splitlines()}


def test_every_answer_fits_the_description(site, balancer):
    description, new = openapi.describe(), {"values": {"vip": VIP4, "port": 9}}
    service, backend = "/v1/services/{service}", "/v1/services/{service}/backends/{address}"
    echoed(site.client.udp(VIP4))
    for method, path, query, body, expected in (
        ("GET", "/v1/status", "", None, 200),
        ("GET", "/v1/services", "", None, 200),
        ("GET", service, "", None, 404),
        ("POST", service, "", new, 200),
        ("POST", backend, "", {}, 200),
        ("PATCH", backend, "", {"values": {"weight": 3}, "dry_run": True}, 200),
        ("GET", backend + "/flows", "", None, 200),
        ("GET", service, "", None, 200),
        ("DELETE", backend, "", {"froce": True}, 400),
        ("DELETE", backend, "", {"force": "no"}, 400),
        ("DELETE", backend, "", {"force": True}, 200),
        ("PATCH", service, "", [], 400),
        ("DELETE", service, "", {}, 200),
        ("POST", "/v1/reload", "", {}, 200),
        ("POST", "/v1/apply", "", {"text": "["}, 400),
        ("GET", "/v1/explain", f"protocol=tcp&client=1.1.1.1:1&vip={VIP4}:80", None, 200),
        ("GET", "/v1/explain", "protocol=tcp", None, 400),
        ("GET", "/v1/flows", "limit=1", None, 200),
        ("GET", "/v1/bgp", "", None, 200),
        ("POST", "/v1/node/drain", "", None, 400),
        ("POST", "/v1/node/resume", "", None, 200),
        ("GET", "/v1/openapi.json", "", None, 200),
    ):
        (connection := socket.socket(socket.AF_UNIX)).connect(balancer.api.path)
        url = path.format(service="new", address="10.0.1.99") + "?" + query
        status, answer = exchange(
            connection, method, url, None if body is None else json.dumps(body)
        )
        assert status == expected, (method, url, answer)
        responses = description["paths"][path][method.lower()]["responses"]
        (content,) = responses["200" if status == 200 else "default"]["content"].values()
        jsonschema.validate(json.loads(answer), description | content["schema"])


def on_terminal(balancer, *command):
    ours, theirs = pty.openpty()
    balancer.run("sh", "-c", f'exec "$@" > {os.ttyname(theirs)}', "sh", *command)
    return os.read(ours, 1 << 16)


def test_colour_on_a_terminal_and_nowhere_else(balancer):
    green, terminal = b"\x1b[32m", ("env", "-u", "NO_COLOR", "TERM=xterm", "COLUMNS=120")
    assert green in on_terminal(balancer, *terminal, *LBCTL, "status")
    assert green not in on_terminal(balancer, *terminal, "NO_COLOR=1", *LBCTL, "status")
    for command in ("status", "top"):
        assert "\x1b" not in (piped := balancer.lbctl(command).stdout) and "10.0.1.11" in piped


def test_completion_knows_the_running_services(balancer):
    def complete(line):
        words = (f"COMP_WORDS={line}", f"COMP_CWORD={line.count(' ')}")
        return balancer.run("env", "_LBCTL_COMPLETE=bash_complete", *words, *LBCTL).stdout.split()

    assert complete("lbctl backend drain w") == ["plain,web"]
    assert complete("lbctl backend drain web 10") == ["plain,10.0.1.11"]
    assert "_LBCTL_COMPLETE" in balancer.lbctl("completion", "bash").stdout
