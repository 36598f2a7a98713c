"""Looks at a daemon from outside: what it uses, what it pins, and what it reports."""

import contextlib
import http.client
import os
from pathlib import Path

from lbctl import places
from lbctl.kernel.bpf import Map
from lbctl.lab.roles import Balancer


def memory_mib(pid: int) -> float:
    """Private memory, so without the maps."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def descriptor(pid: int | str, fd: int | str) -> dict[str, str]:
    """The kernel's account of an open file. It is empty if that has just closed."""
    lines = []
    with contextlib.suppress(FileNotFoundError):
        lines = Path(f"/proc/{pid}/fdinfo/{fd}").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def pinned_map(balancer: Balancer, name: str) -> Map:
    pinned = Map.pinned(balancer.path(f"{places.PIN_DIR}/balancer/eth0/{name}"))
    assert pinned
    return pinned


def scrape(balancer: Balancer) -> dict[str, float]:
    """Reads the whole metrics page, and returns its counts of checks."""
    with contextlib.closing(http.client.HTTPConnection("lab")) as connection:
        connection.sock = balancer.socket("127.0.0.1")
        connection.sock.connect(("127.0.0.1", 9479))
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return {
        k: float(v) for k, v in (n.split() for n in lines if n.startswith("lbctl_checks_total"))
    }
