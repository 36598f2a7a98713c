"""Two CPUs at full speed on the same few buckets."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench import traffic
from bench.traffic import ACK, SYN, Driver, Workload


def packets_by_backend(new_rig, capacity, threads):
    text = f"[flows]\ncapacity = {capacity}\n" + traffic.services()
    rig = new_rig("hash_seed = 1\n" + text)
    rig.configure(text)  # after a change, even a flood's SYNs go through the table

    def send(cpu, flags):
        os.sched_setaffinity(0, {cpu})
        driver = Driver(rig.datapath.programs.balancer, frags=True)
        for version in (4, 6):
            assert driver.send(Workload(version, 3000, flags), 500_000)[1] == 1

    cpus = os.sched_getaffinity(0)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, (min(cpus), max(cpus)), (SYN, ACK)))
    writer = rig.datapath.writer
    return writer.counters.members(writer.members.high_water), rig.events()


@pytest.mark.bulk
def test_no_race_misdirects_a_packet_or_loses_a_count(new_rig):
    raced, events = packets_by_backend(new_rig, 128, threads=2)
    # Whether a new flow evicts another or finds no room depends on how the threads are scheduled.
    assert events["unconfirmed_flow_evicted"] + events["flow_table_full"] > 100_000
    assert events["unconfirmed_flow_evicted"] > 0 and events["flow_hit"] > 10_000
    assert raced == packets_by_backend(new_rig, 65536, threads=1)[0]
    assert sum(raced[::2]) == 2_000_000
