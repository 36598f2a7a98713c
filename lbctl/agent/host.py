"""The agent's changes to its host: the VIPs on lo, and two ARP settings."""

import contextlib
import errno
from collections.abc import Iterable
from pathlib import Path

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from lbctl.addresses import parse_address
from lbctl.errors import LbctlError
from lbctl.kernel.netlink import Link

LOOPBACK = 1
# Neither answer ARP for a VIP nor ask in its name: a router would learn the backend's MAC for
# the VIP, or, if it filters sources strictly, ignore the question.
_QUIET_ARP = {"arp_ignore": 1, "arp_announce": 2}


def add_vips(vips: Iterable[str]) -> None:
    _change_addresses("add", vips, errno.EEXIST)


def remove_vips(vips: Iterable[str]) -> None:
    _change_addresses("del", vips, errno.EADDRNOTAVAIL)


def arp_changes(interface: Link, links: Iterable[Link]) -> dict[str, str]:
    """The settings that are too low, on the interface and its VLANs, with their present values."""
    names = [interface.name, *(k.name for k in links if k.vlan and k.parent == interface.index)]
    paths = (Path("/proc/sys/net/ipv4/conf", name, key) for name in names for key in _QUIET_ARP)
    values = {path: path.read_text().strip() for path in paths}
    return {
        str(path): value for path, value in values.items() if int(value) < _QUIET_ARP[path.name]
    }


def quieten_arp(paths: Iterable[str]) -> None:
    restore({path: str(_QUIET_ARP[Path(path).name]) for path in paths})


def restore(sysctls: dict[str, str]) -> None:
    for path, value in sysctls.items():
        with contextlib.suppress(FileNotFoundError):  # its device is gone
            Path(path).write_text(value)


def _change_addresses(verb: str, vips: Iterable[str], done_already: int) -> None:
    with IPRoute(groups=0) as netlink:
        for vip in vips:
            try:
                length = parse_address(vip).max_prefixlen
                netlink.addr(verb, index=LOOPBACK, address=vip, prefixlen=length)
            except NetlinkError as error:
                if error.code != done_already:
                    raise LbctlError(f"cannot {verb} {vip} on lo: {error.args[1]}") from None
