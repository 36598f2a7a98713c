"""Times the data path of a running daemon beside the floor and, if given, beside Katran."""

import ctypes
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import click

from bench import katran, traffic
from bench.traffic import WORKLOADS, Driver, Workload
from lbctl.decide import maglev
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import Program
from lbctl.lab.roles import Balancer
from lbctl.lab.site import Site

_EXISTING = click.Path(exists=True, dir_okay=False, path_type=Path, resolve_path=True)


def attached_program(balancer: Balancer) -> Program:
    (link,) = json.loads(balancer.sh("ip -json link show eth0"))
    return Program(libbpf.call("bpf_prog_get_fd_by_id", link["xdp"]["prog"]["id"]))


def summarise(samples: dict[str, list[float]]) -> dict[str, float]:
    """Medians. The speed-up is taken round by round, which cancels the machine's drift."""
    row = {name: round(statistics.median(values), 2) for name, values in samples.items()}
    if "katran" in samples:
        pairs = zip(samples["katran"], samples["lbctl"], strict=True)
        row["speedup"] = round(statistics.median(theirs / ours for theirs, ours in pairs), 2)
    return row


def time_packets(
    subjects: dict[str, Driver], idle: Driver, load: Workload, rounds: int, packets: int
) -> dict[str, float]:
    served = load.port == traffic.PORT
    if served and load.flags == traffic.ACK:
        for name in subjects.keys() - {"floor"}:
            subjects[name].open_flows(load)
    samples: dict[str, list[float]] = {name: [] for name in subjects}
    for _ in range(rounds):
        overhead, _ = idle.send(load, packets)
        for name, subject in subjects.items():
            subject.send(load, packets // 4)  # takes back the caches from the last subject
            nanoseconds, encapsulated = subject.send(load, packets)
            if name != "floor" and encapsulated != served:
                raise click.ClickException(f"{name} encapsulated {encapsulated:.2%} of the packets")
            samples[name].append(nanoseconds - overhead)
    return summarise(samples)


def time_tables(library: Path | None) -> dict[str, float]:
    """Milliseconds for 65,537 slots and 100 backends."""
    weights = {traffic.backend(4, number): 100 for number in range(1, traffic.BACKENDS + 1)}
    builders: dict[str, Callable[[], object]] = {"lbctl": lambda: maglev.build(weights, 0, 65537)}
    if library:
        theirs = ctypes.CDLL(str(library)).build_table
        builders["katran"] = lambda: theirs(len(weights), 65537)
    samples: dict[str, list[float]] = {name: [] for name in builders}
    for _ in range(51):
        for name, build in builders.items():
            began = time.thread_time()
            build()
            samples[name].append(1000 * (time.thread_time() - began))
    return summarise(samples)


@click.command(help=__doc__)
@click.option("--katran", "katran_object", type=_EXISTING, help="Katran's balancer.bpf.o.")
@click.option(
    "--katran-builder", type=_EXISTING, help="A library with build_table(backends, slots)."
)
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=7)
@click.option("--packets", default=1_000_000)
def main(
    katran_object: Path | None,
    katran_builder: Path | None,
    names: tuple[str, ...],
    rounds: int,
    packets: int,
) -> None:
    with Site() as site:
        balancer = site.add_balancer()
        balancer.configure(traffic.services())
        balancer.start_daemon()
        os.sched_setaffinity(0, {cpu := max(os.sched_getaffinity(0))})
        idle = Driver("nothing")
        subjects = {"floor": Driver("wrap_only"), "lbctl": Driver(attached_program(balancer), True)}
        if katran_object:
            loaded = katran.load(katran_object, cpu)
            subjects["katran"] = Driver(loaded.program("balancer_ingress"))
        for name in names or WORKLOADS:
            row = time_packets(subjects, idle, WORKLOADS[name], rounds, packets)
            click.echo(json.dumps({"workload": name, "unit": "ns", **row}))
    click.echo(json.dumps({"workload": "table", "unit": "ms", **time_tables(katran_builder)}))


if __name__ == "__main__":
    main()
