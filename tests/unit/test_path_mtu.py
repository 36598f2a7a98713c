"""What a router's "too big", which anybody can forge, may do to a backend's MTU."""

import time
from ipaddress import ip_address

import pytest

from lbctl.addresses import pad
from lbctl.config import schema
from lbctl.datapath.hop import Hop
from lbctl.network.path_mtu import PathMtus
from tests.conftest import service

OURS, BACKEND, OTHER = map(ip_address, ("192.0.2.11", "10.0.1.11", "10.9.9.9"))
HOPS = {BACKEND: Hop(source=OURS, mtu=1500)}


def hear(mtus, mtu, source=OURS, backend=BACKEND, vip="203.0.113.10"):
    config = schema.parse('[node]\ninterface = "eth0"\n' + service("web", [], vip=vip), "test")
    mtus.learn(pad(source) + pad(backend) + mtu.to_bytes(8, "little"), config, HOPS)
    return mtus.narrow(HOPS)[BACKEND].mtu


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ({"mtu": 1400}, 1400),
        ({"mtu": 9000}, 1500),
        ({"mtu": 68}, 576),
        ({"mtu": 68, "vip": "2001:db8::10"}, 1300),
        ({"mtu": 1400, "source": OTHER}, 1500),
        ({"mtu": 1400, "backend": OTHER}, 1500),
    ],
)
def test_a_report_is_believed_within_bounds(report, expected):
    assert hear(PathMtus(), **report) == expected


def test_a_lowered_mtu_never_rises_by_report_and_lapses_by_time():
    mtus = PathMtus()
    assert [hear(mtus, mtu) for mtu in (1400, 1450, 1300)] == [1400, 1400, 1300]
    assert not mtus.expire(time.monotonic() + 500)
    assert mtus.expire(time.monotonic() + 601)
    assert mtus.narrow(HOPS) == HOPS
