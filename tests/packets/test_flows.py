"""The connection table: who stays, who moves, and what survives a flood."""

import random
import struct
import time

import pytest

from lbctl.addresses import Flow
from lbctl.decide.health import Standing
from lbctl.lab.host import wait_for
from tests.conftest import SMALL_TABLES, service
from tests.packets.frames import ACK, FIN, RST, SYN, VIP, numbered

OLD, NEW = "10.0.1.1", "10.0.1.2"
DRAINED = f'{{ address = "{OLD}", drain = true }}'
TCP, UDP = 6, 17


def both(backends, extra="", flows=SMALL_TABLES):
    tables = (service(p, backends, extra=f'protocol = "{p}"\n{extra}') for p in ("tcp", "udp"))
    return flows + "".join(tables)


def open_flows(rig, count, **fields):
    for number in range(count):
        rig.run(numbered(number, SYN, **fields))
        rig.run(numbered(number, ACK, **fields))


def lost(rig, count, **fields):
    """With OLD drained, a flow reaches it only through its entry."""
    return sum(rig.backend(numbered(number, **fields)) != OLD for number in range(count))


DOWN = {OLD: Standing("down")}
CHANGES = {  # the new configuration and health, and where TCP and UDP flows then go
    "joined by another": (both([OLD, NEW]), {}, OLD, OLD),
    "draining": (both([DRAINED, NEW]), {}, OLD, OLD),
    "at weight 0": (both([f'{{ address = "{OLD}", weight = 0 }}', NEW]), {}, OLD, OLD),
    "failing": (both([OLD, NEW]), DOWN, OLD, NEW),
    "failing, set to move": (both([OLD, NEW], 'on_failure = "move"'), DOWN, NEW, NEW),
    "removed": (both([NEW]), {}, NEW, NEW),
    "removed, with none left": (both([]), {}, None, None),
    "in a renamed service": (both([DRAINED, NEW]).replace("service.", "service.x"), {}, OLD, OLD),
    "under a new seed and size": (
        "hash_seed = 9\n" + both([OLD, NEW], "table_size = 251"),
        {},
        OLD,
        OLD,
    ),
    "in a larger table": (both([DRAINED, NEW], flows="[flows]\ncapacity = 99999\n"), {}, OLD, OLD),
    "in a smaller table": (both([DRAINED, NEW], flows="[flows]\ncapacity = 1024\n"), {}, OLD, OLD),
}


@pytest.mark.parametrize("change", CHANGES)
def test_flows_whose_backend_is(new_rig, change):
    text, standings, *expected = CHANGES[change]
    rig = new_rig(both([OLD]), real_time=True)  # a resize reads the clock that it has just set
    kinds = [{"version": v, "protocol": p} for v in (4, 6) for p in (TCP, UDP)]
    for kind in kinds:
        open_flows(rig, 50, **kind)
    rig.configure(text, standings=standings)
    for kind in kinds:
        found = {rig.backend(numbered(number, **kind)) for number in range(50)}
        assert found == {expected[kind["protocol"] == UDP]}, kind


def test_a_syn_on_a_known_tuple_is_a_new_flow(new_rig):
    rig = new_rig(both([OLD]))
    open_flows(rig, 1)
    rig.configure(both([DRAINED, NEW]))
    assert [rig.backend(numbered(0, flags)) for flags in (ACK, SYN, ACK)] == [OLD, NEW, NEW]


@pytest.mark.parametrize("version", [4, 6])
def test_a_stray_reset_is_forwarded_and_begins_no_flow(new_rig, version):
    rig = new_rig(both([OLD]))
    assert {rig.backend(numbered(0, flags, version=version)) for flags in (RST, RST | ACK)} == {OLD}
    assert rig.datapath.census().entries[version] == 0


@pytest.mark.parametrize(
    ("protocol", "packets", "timeout"),
    [
        (TCP, [SYN], 120),
        (TCP, [SYN, ACK], 3600),
        (TCP, [SYN, ACK, FIN | ACK, ACK], 120),
        (TCP, [SYN, ACK, RST], 120),
        (TCP, [SYN, ACK, RST, ACK], 3600),
        (UDP, [0], 60),
        (UDP, [0, 0], 60),
    ],
)
def test_idle_flows_expire_and_busy_ones_do_not(new_rig, protocol, packets, timeout):
    rig = new_rig(both([OLD]))
    for number in (0, 1):
        for flags in packets:
            rig.run(numbered(number, flags, protocol=protocol))
    rig.configure(both([DRAINED, NEW]))
    rig.skip_time(timeout - 4)
    assert rig.backend(numbered(0, protocol=protocol)) == OLD
    rig.skip_time(16)
    assert rig.datapath.census().entries[4] == 1
    assert [rig.backend(numbered(n, protocol=protocol)) for n in (0, 1)] == [OLD, NEW]


def test_the_clock_runs_with_no_daemon(new_rig):
    rig = new_rig(both([OLD], flows=SMALL_TABLES + 'udp_timeout = "2s"\n'), real_time=True)
    began = time.monotonic()
    open_flows(rig, 1, protocol=UDP)
    wait_for(lambda: rig.datapath.census().entries[4] == 0, "the flow to expire", seconds=10)
    assert time.monotonic() - began >= 2


def test_expiry_needs_no_sweep(new_rig):
    rig = new_rig(both([OLD]))
    open_flows(rig, 1, protocol=UDP)
    rig.configure(both([DRAINED, NEW]))
    rig.skip_time(72)
    assert lost(rig, 1, protocol=UDP) == 1


@pytest.mark.bulk
@pytest.mark.parametrize("version", [4, 6])
def test_at_half_capacity_under_one_flow_in_ten_thousand_is_lost(new_rig, version):
    flows, count = "[flows]\ncapacity = 131072\n", 65536
    rig = new_rig(both([OLD], flows=flows))
    open_flows(rig, count, version=version)
    rig.configure(both([DRAINED, NEW], flows=flows))
    assert lost(rig, count, version=version) < count / 10_000


@pytest.mark.bulk
@pytest.mark.parametrize("flood", [(SYN, TCP), (ACK, TCP), (0, UDP)], ids=["SYN", "ACK", "UDP"])
def test_a_flood_evicts_no_established_flow_and_new_ones_still_open(new_rig, flood):
    flows, count, entries = "[flows]\ncapacity = 4096\n", 2048, 8192
    rig = new_rig(both([OLD], flows=flows))
    open_flows(rig, count)
    for number in range(10 * entries):
        rig.run(numbered(1_000_000 + number, flood[0], protocol=flood[1]))
        if number % 400 == 0:  # a new client
            assert {rig.backend(numbered(count, flags)) for flags in (SYN, ACK, ACK)} == {OLD}
            count += 1
    rig.configure(both([DRAINED, NEW], flows=flows))
    assert rig.events()["unconfirmed_flow_evicted"] > entries
    assert rig.events()["flow_evicted"] == 0
    assert lost(rig, count) < count / 200  # newcomers that found both of their buckets full


@pytest.mark.bulk
def test_in_a_flood_syns_skip_the_table_unless_it_has_just_changed(new_rig):
    flows = "[flows]\ncapacity = 128\n"
    rig = new_rig(both([OLD], flows=flows))
    open_flows(rig, 1)
    for number in range(1, 1_000_000):
        rig.run(numbered(number, SYN))
        if number % 1000 == 0 and rig.events()["syn_not_remembered"]:
            break
    assert 16384 < number < 999_999

    rig.configure(both([DRAINED, NEW], flows=flows))
    skipped = rig.events()["syn_not_remembered"]
    assert [rig.backend(numbered(0, flags)) for flags in (ACK, SYN, ACK)] == [OLD, NEW, NEW]
    assert rig.events()["syn_not_remembered"] == skipped


@pytest.mark.bulk
def test_a_full_table_gives_up_idle_flows_and_no_others(new_rig):
    flows = "[flows]\ncapacity = 1024\n"
    rig = new_rig(both([OLD], flows=flows))
    open_flows(rig, 8000)
    assert (rig.events()["flow_evicted"], rig.datapath.census().entries[4]) == (0, 2048)
    assert rig.events()["flow_table_full"] > 5000
    rig.skip_time(40)
    open_flows(rig, 200, protocol=UDP)
    rig.configure(both([DRAINED, NEW], flows=flows))
    assert rig.events()["flow_evicted"] == 200
    assert lost(rig, 200, protocol=UDP) == 0


@pytest.mark.parametrize("version", [4, 6])
def test_a_torn_entry_never_names_a_wrong_backend(new_rig, version):
    """Two CPUs that write one entry leave a word of each. All flows share their ports here."""
    backends = [f"10.0.1.{n}" for n in range(1, 50)]
    rig = new_rig(both(backends, flows="[flows]\ncapacity = 128\n"))
    frames = [numbered(50_000 * n, version=version) for n in range(300)]
    right = [rig.backend(frame) for frame in frames]
    table, shuffle = rig.datapath.programs.flows[version].map, random.Random(1).shuffle
    for _ in range(20):
        for bucket in range(0, len(table.memory), table.shape.value_size):
            words = list(struct.unpack_from("8Q", table.memory, bucket))
            details = words[1::2]
            shuffle(details)
            words[1::2] = details
            struct.pack_into("8Q", table.memory, bucket, *words)
        assert [rig.backend(frame) for frame in frames] == right


def test_the_daemon_reads_the_entries_that_the_program_wrote(new_rig):
    rig = new_rig(both([OLD]))
    open_flows(rig, 1)
    open_flows(rig, 1, version=6, protocol=UDP)
    programs = rig.datapath.programs
    expected = {
        4: (Flow.parse("tcp", "100.0.0.0:1024", f"{VIP[4]}:80"), "established"),
        6: (Flow.parse("udp", "[2001:db8:c::6400:0]:1024", f"[{VIP[6]}]:80"), "datagrams"),
    }
    for version, table in programs.flows.items():
        (entry,) = [e for batch in table.entries(programs.clock) for e in batch]
        flow, state = expected[version]
        assert entry[:5] == (flow.protocol, flow.client.packed, flow.vip.packed, 1024, 80)
        assert entry.state == state
        assert table.find(flow, programs.clock).member == entry.member
