"""Spans, and the choice among overlapping frontends, against plain searches."""

from ipaddress import ip_address
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbctl.addresses import Flow
from lbctl.config import schema
from lbctl.config.problems import ConfigError
from lbctl.placement import matching
from lbctl.placement.matching import Frontend
from lbctl.placement.spans import Spans
from tests.conftest import service

NODE = '[node]\ninterface = "eth0"\n'
BASE = ip_address("203.0.113.0")
blocks = st.tuples(st.integers(0, 15), st.integers(0, 4)).map(
    lambda b: (b[0] >> b[1] << b[1], b[1])
)
frontends = st.builds(
    lambda block, protocol, port, more: Frontend(BASE + block[0], protocol, port, more, block[1]),
    blocks,
    st.sampled_from(["tcp", "udp"]),
    st.integers(1, 5),
    st.integers(0, 4),
)


@given(st.sets(blocks), st.sampled_from([32, 128]), st.booleans())
def test_the_longest_prefix_wins(chosen, bits, at_the_top):
    base = (1 << bits) - 16 if at_the_top else 0
    intervals = [(base + a, base + a + (1 << n) - 1, v) for v, (a, n) in enumerate(chosen, 1)]
    spans = Spans.of(intervals, bits, outside=99)
    for key in (*range(base, base + 16), 1 << 20):
        around = [(last - first, value) for first, last, value in intervals if first <= key <= last]
        assert spans[key] == min(around, default=(0, 99))[1]


def points(frontend):
    addresses = range(int(frontend.vip), int(frontend.vip) + (1 << frontend.host_bits))
    ports = range(frontend.port, frontend.last_port + 1)
    return frozenset((a, frontend.protocol, port) for a in addresses for port in ports)


@given(st.sets(frontends, max_size=5))
def test_what_is_accepted_has_one_most_specific_match(chosen):
    areas = {frontend: points(frontend) for frontend in chosen}
    if any(matching.ambiguities(chosen)):
        assert any(a & b and not a <= b and not b <= a for a, b in combinations(areas.values(), 2))
        return
    numbers = {frontend: number for number, frontend in enumerate(chosen, 1)}
    ranges = matching.ranges({each: n for each, n in numbers.items() if not each.exact})
    for point in frozenset().union(*areas.values()):
        address, protocol, port = point
        best = matching.most_specific(chosen, Flow(protocol, BASE, 1, ip_address(address), port))
        assert all(areas[best] <= area for area in areas.values() if point in area)
        key = ranges.ipv4[address] << 17 | (protocol == "udp") << 16 | port
        assert best.exact or ranges.ports[key] == numbers[best]


def two(one, other):
    pairs = zip("ab", (one, other), strict=True)
    return "".join(service(name, ["10.0.1.1"], vip=vip, port=port) for name, (vip, port) in pairs)


def alone(extra, backends=("10.0.1.1",), **fields):
    return service("a", backends, extra=extra, **fields)


QUIC = 'protocol = "udp"\nquic = { server_id_length = 1 }'
NUMBERED = '{ address = "10.0.1.%d", server_id = %d }'
REFUSALS = {
    "neither is the more specific": two(("203.0.113.1", "10-20"), ("203.0.113.1", "15-30")),
    "or give tcp 203.0.113.1:80 to": two(("203.0.113.1", "any"), ("203.0.113.0/24", 80)),
    "belongs to service a too": two(("203.0.113.1/32", "80-80"), ("203.0.113.1", 80)),
    "this is a VIP": alone("", vip="10.0.0.0/16"),
    "host bits set": alone("", vip="203.0.113.1/24"),
    "at least 8 bits": alone("", vip="0.0.0.0/0"),
    "a rising range": alone("", port="90-80"),
    "set check.port": alone('check = { type = "tcp" }', port="any"),
    "needs a header": alone('second_chance = true\nforward = "direct"'),
    "table_size under": alone("second_chance = true\ntable_size = 655373"),
    "runs over UDP": alone("quic = { server_id_length = 1 }"),
    "exceeds quic.server_id_length": alone(QUIC, [NUMBERED % (1, 256)]),
    "both have server_id 7": alone(QUIC, [NUMBERED % (1, 7), NUMBERED % (2, 7)]),
    "which flows are new": alone('protocol = "udp"\nstateless = true\nnew_flow_limit = 5'),
    "10.0.0.0/8 is in two": alone('allow = "10.0.0.0/8"\ndeny = ["10.0.0.0/8"]'),
    "'10.1.2.3/8': it has host bits": alone('deny = ["10.1.2.3/8"]'),
    "'7': write an address": alone("deny = [7]"),
    "where no backend is": alone('steer = { clients = "10.0.0.0/8", backends = "10.0.1.2" }'),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_work_is_refused(cause):
    with pytest.raises(ConfigError) as refusal:
        schema.parse(NODE + REFUSALS[cause], "test")
    assert cause in str(refusal.value)
