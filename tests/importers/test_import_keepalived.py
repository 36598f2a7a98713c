import pytest

from lbctl.errors import LbctlError

from .running import SAMPLES, Import, keepalived, real, virtual


def grouped(*entries):
    group = "\n".join(["virtual_server_group g {", *entries, "}\n"])
    return Import("keepalived", group + virtual(real(), header="group g"))


def test_a_whole_file():
    result = Import("keepalived", SAMPLES / "keepalived.conf")
    assert list(result.services) == ["shop", "udp-203-0-113-53-53"]
    assert result.services["shop"] == {
        "vip": ["203.0.113.10", "203.0.113.11", "2001:db8::10"],
        "port": 443,
        "protocol": "tcp",
        "backends": [
            {"address": "10.0.1.11", "weight": 3},
            {"address": "10.0.1.12", "weight": 0},
            {"address": "10.0.1.99", "weight": 1, "backup": True},
        ],
        "check": {
            "type": "https",
            "path": "/healthz",
            "host": "shop.example.com",
            "status": [200, "301-302"],
            "verify": False,
            "via": "address",
            "interval": "6s",
            "timeout": "2s",
            "rise": 1,
            "fall": 3,
        },
        "on_failure": "move",
        "forward": "direct",
        "hash": "source",
    }
    assert [note["line"] for note in result.notes] == [2, 6, 20, 23, 25, 53]


@pytest.mark.parametrize(
    ("entry", "vips"),
    [
        ("192.0.2.255-192.0.3.0", ["192.0.2.255", "192.0.3.0"]),
        ("192.0.2.8/31", ["192.0.2.8", "192.0.2.9"]),
        ("2001:DB8::f-10", ["2001:db8::f", "2001:db8::10"]),
        ("2001:db8::/32", "2001:db8::/32"),
        ("192.0.2.31-64", ["192.0.2.31", "192.0.2.32/27", "192.0.2.64"]),
    ],
)
def test_ranges(entry, vips):
    assert grouped(f"{entry} 80").service["vip"] == vips


def test_a_group_gains_no_pair_that_it_does_not_list():
    result = grouped("192.0.2.1-2 80", "192.0.2.1-2 443", "192.0.2.1 25", "fwmark 3")
    assert {name: each["port"] for name, each in result.services.items()} == {
        "g": [80, 443],
        "g-25": 25,
    }
    assert "marks" in result.said(5)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [("192.0.2.9-1 80", "lower"), ("192.0.2.1/24 80", "host bits")],
)
def test_bad_ranges(entry, cause):
    with pytest.raises(LbctlError, match=f":2: .*{cause}"):
        grouped(entry)


def test_a_prefix_keeps_its_port_from_a_wildcard_within_it():
    group = "virtual_server_group g {\n192.0.2.0/24 80\n}\n"
    wide = virtual(real(), real(at="192.0.2.200 80"), header="group g")
    result = Import("keepalived", group + wide + virtual(real(), header="192.0.2.7 0"))
    assert result.services["g"]["vip"] == ["192.0.2.0/24", "192.0.2.7"]
    assert result.services["tcp-192-0-2-7-any"]["port"] == "any"
    assert "announced whole" in result.said(2)
    assert "left out" in result.said_of("real_server 192.0.2.200")


def test_a_check_of_any_port_needs_a_port():
    def imported(*lines):
        return keepalived(real("TCP_CHECK {", *lines, "}", at="10.0.0.1 0"), header="192.0.2.1 0")

    assert imported("connect_port 22").service["check"]["port"] == 22
    assert "check" not in imported().service
    assert "connect_port" in imported().said(1)


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        (["lb_kind DR"], "forward", "direct"),
        (["lvs_method TUN type gue port 6080"], "forward", "gue"),
        (["lvs_method tun type GRE nocsum"], "forward", "gre"),
        (["lb_algo sh", "sh-fallback"], "hash", "source"),
        (["lb_algo mh", "mh-port"], "hash", None),
        (["persistence_timeout"], "hash", "source"),
        (["persistence_timeout 0"], "hash", None),
        (["persistence_granularity 255.255.255.255"], "hash", "source"),
    ],
)
def test_methods_schedulers_and_persistence(lines, key, value):
    assert keepalived(real(), *lines).service.get(key) == value


@pytest.mark.parametrize("options", ["type", "type vxlan", "type gue port x", "gue"])
def test_bad_tunnels(options):
    with pytest.raises(LbctlError, match=": lvs_method TUN"):
        keepalived(real(), f"lvs_method TUN {options}")


def test_defaults_are_keepaliveds():
    result = Import("keepalived", "virtual_server 192.0.2.1 80 {\nreal_server 10.0.0.1\n}")
    assert (result.service["protocol"], result.weights) == ("udp", {"10.0.0.1": 1})
    for words in ("as UDP", "uses NAT", "wlc", "no health check"):
        assert words in result.said(1)


def test_quorum_becomes_the_fewest_backends_that_reach_it():
    servers = [real(f"weight {weight}", at=f"10.0.0.{weight}") for weight in (1, 2, 3)]
    result = keepalived("quorum 5", *servers)
    assert result.service["min_healthy"] == 2
    assert result.said_of("quorum")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('quorum_up "/bin/up # now"', "notify scripts"),
        ("persistence_granularity 255.255.255.0", "persistence"),
        ("lb_alog rr", "spelling"),
        ("sorry_server 127.0.0.1 80", "left out"),
        ("real_server 10.0.1.11 81", "lists an address once"),
        ("real_server 10.0.1.12 8080", "port 80, not 8080"),
        ("lb_algo rr weight 3", "own line"),
        ("lvs_method TUN type gue port 5555", "port 6080 only"),
        ("lvs_method TUN type gue port 6080 remcsum", "no checksum"),
        ("persistence_engine sip", "engines"),
    ],
)
def test_noted(line, words):
    assert words in keepalived(real(), line).said_of(line)


@pytest.mark.parametrize(
    "options",
    [
        {"header": "fwmark 1"},
        {"header": "group x"},
        {"protocol": "SCTP"},
    ],
)
def test_services_that_are_left_out(options):
    result = keepalived(real(), **options)
    assert not result.services
    assert "left out" in result.said(1)


def test_what_is_given_twice_is_noted():
    result = Import("keepalived", virtual(real("weight 2", "weight 3")) + virtual(real()))
    assert result.weights == {"10.0.1.11": 3}
    assert "later line" in result.said_of("weight 2")
    assert "<stdin>:1 already" in result.said(9)
