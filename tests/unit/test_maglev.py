"""The choice of backend is a format. The reference here follows docs/hashing.md line by line."""

import random
import subprocess
import sys
from collections import Counter
from ipaddress import ip_address
from itertools import zip_longest

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh64_intdigest

from lbctl import backend_for
from lbctl.addresses import Flow
from lbctl.placement import maglev


def reference(weights, seed, size):
    backends = sorted((a for a in weights if weights[a]), key=lambda a: (a.version, a.packed))
    total = sum(weights.values())
    quota = {a: weights[a] * size // total for a in backends}
    for a in sorted(backends, key=lambda a: -(weights[a] * size % total))[
        : size - sum(quota.values())
    ]:
        quota[a] += 1
    slot = {a: xxh64_intdigest(b"\0" + a.packed, seed) % size for a in backends}
    skip = {a: xxh64_intdigest(b"\1" + a.packed, seed) % (size - 1) + 1 for a in backends}
    table = [None] * size

    def turns(a, at, step):
        for _ in range(quota[a]):
            while table[at] is not None:
                at = (at + step) % size
            table[at] = a
            yield

    list(zip_longest(*(turns(a, slot[a], skip[a]) for a in backends)))
    return table


def owners(weights, seed=0, size=65537):
    table = maglev.build(weights, seed, size)
    return [table.backends[index] for index in table.slots] if table else [None] * size


def pool(*weights):
    return {ip_address("10.0.0.1") + number: weight for number, weight in enumerate(weights)}


def test_the_papers_example():
    b0, b1, b2 = (3, 4), (0, 2), (3, 1)
    assert list(maglev.fill([b0, b1, b2], [1, 1, 1], 7)) == [1, 0, 1, 0, 2, 2, 0]
    assert list(maglev.fill([b0, b1, b2], [1, 0, 1], 7)) == [0, 0, 0, 0, 2, 2, 2]


@given(
    st.dictionaries(st.ip_addresses(), st.integers(0, 65535), max_size=30),
    st.integers(0, 2**64 - 1),
    st.sampled_from([2, 7, 251, 1009]),
)
def test_the_native_builder_equals_the_reference(weights, seed, size):
    assert owners(weights, seed, size) == reference(weights, seed, size)


@pytest.mark.parametrize("size", [maglev.DEFAULT_SIZE, maglev.MAX_SIZE])
def test_they_are_equal_at_full_size_too(size):
    weights = pool(*range(1, 101))
    assert owners(weights, size=size) == reference(weights, 0, size)


@pytest.mark.parametrize("weights", [(1, 10), (100, 1000), (1, 65535), (0, 7, 7), (100,) * 4096])
def test_shares_are_in_proportion_to_within_a_slot(weights):
    slots = Counter(owners(pool(*weights)))
    for address, weight in pool(*weights).items():
        assert abs(slots[address] - 65537 * weight / sum(weights)) < 1


def test_only_the_ratios_of_weights_matter():
    assert owners(pool(1, 10)) == owners(pool(100, 1000))


def test_order_does_not_matter():
    items = [*pool(5, 6, 7, 8).items(), (ip_address("2001:db8::1"), 9)]
    assert owners(dict(random.Random(1).sample(items, 5))) == owners(dict(items))


@pytest.mark.parametrize("after", [pool(*[100] * 99), pool(*[100] * 101), pool(200, *[100] * 99)])
def test_a_change_to_one_backend_in_a_hundred_moves_few_slots(after):
    pairs = zip(owners(pool(*[100] * 100)), owners(after), strict=True)
    assert 0.009 < sum(old != new for old, new in pairs) / 65537 < 0.02


BACKENDS = {"10.0.1.11": 100, "10.0.1.12": 200, "2001:db8:b::13": 100}
GOLDEN = [
    ("tcp", "198.51.100.7:40000", "203.0.113.10:80", 0, 0x036230217BABE25C, 866, "2001:db8:b::13"),
    ("udp", "198.51.100.7:40000", "203.0.113.10:53", 0, 0xED0000B79A66D041, 60672, "10.0.1.12"),
    (
        "tcp",
        "[2001:db8:c::7]:40000",
        "[2001:db8:f::10]:443",
        0,
        0xF30B16D6E56581F1,
        62220,
        "10.0.1.12",
    ),
    ("tcp", "198.51.100.7:40000", "203.0.113.10:80", 12345, 0xD283160A90C93311, 53891, "10.0.1.12"),
]


@pytest.mark.parametrize(("protocol", "client", "vip", "seed", "digest", "slot", "backend"), GOLDEN)
def test_golden_flows(protocol, client, vip, seed, digest, slot, backend):
    flow = Flow.parse(protocol, client, vip)
    assert (maglev.flow_hash(flow, seed), maglev.slot_of(flow, seed, 65537)) == (digest, slot)
    assert backend_for(protocol, client, vip, BACKENDS, hash_seed=seed) == backend


@pytest.mark.parametrize("python_hash_seed", ["1", "2"])
def test_golden_table(python_hash_seed):
    code = (
        "import ipaddress, xxhash; from lbctl.placement import maglev;"
        f"weights = {{ipaddress.ip_address(a): w for a, w in set({BACKENDS}.items())}};"
        "print(xxhash.xxh64_hexdigest(maglev.build(weights, 0, 65537).slots.tobytes()))"
    )
    environment = {"PYTHONHASHSEED": python_hash_seed}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment)
        == b"8e96395e5109eea6\n"
    )


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("sctp", "1.1.1.1:1", "2.2.2.2:2", ["10.0.0.1"]), {}, "tcp or udp"),
        (("tcp", "1.1.1.1", "2.2.2.2:2", ["10.0.0.1"]), {}, "ADDRESS:PORT"),
        (("tcp", "2001:db8::1:5", "[2001:db8::2]:2", ["10.0.0.1"]), {}, "ADDRESS:PORT"),
        (("tcp", "[2001:db8::1]:5", "2.2.2.2:2", ["10.0.0.1"]), {}, "both be"),
        (("tcp", "1.1.1.1:1", "2.2.2.2:2", ["10.0.0.1", "10.0.0.1"]), {}, "twice"),
        (("tcp", "1.1.1.1:1", "2.2.2.2:2", {"10.0.0.1": -1}), {}, "0 to 65535"),
        (("tcp", "1.1.1.1:1", "2.2.2.2:2", ["10.0.0.1"]), {"table_size": 65536}, "65537"),
    ],
)
def test_the_public_function_refuses_what_a_balancer_would(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        backend_for(*arguments, **options)
