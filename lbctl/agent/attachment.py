"""Attaches, describes and detaches the agent. Nothing of it runs in user space afterwards."""

import ctypes as c
import struct
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import TypedDict

from lbctl import native
from lbctl.addresses import Address, Prefix, pad, parse_address, parse_prefix
from lbctl.agent import host, record
from lbctl.agent.record import Record
from lbctl.datapath.hop import HEADER_BYTES
from lbctl.errors import LbctlError
from lbctl.kernel import bpf, hooks, netlink, pins
from lbctl.kernel.bpf import BpfObject, Handle, Map, MapType, Shape
from lbctl.kernel.chain import Stage
from lbctl.kernel.hooks import XdpHook
from lbctl.kernel.netlink import Link
from lbctl.kernel.tc import Direction, TcHooks

MAX_VIPS = 4096
MAX_SOURCES = 4096
_KEY = struct.Struct("II16s")


class AgentVerdict(IntEnum):
    PASSED = 0
    OPENED = 1
    UNKNOWN_SOURCE = 2
    UNKNOWN_VIP = 3
    MALFORMED = 4
    DROP_CONGESTED = 5


class AgentCounters(c.Structure):
    _fields_ = [("verdicts", c.c_uint64 * 8)]


class AgentStatus(TypedDict):
    interface: str
    mode: str | None  # None if the program has been taken off
    native_refusal: str | None
    vips: list[str]
    sources: list[str]
    mtu: int
    counters: dict[str, int]


def attach(
    pin_dir: str,
    name: str,
    vips: Sequence[Address],
    sources: Sequence[Prefix],
    mtu: int | None,
    mode: str,
) -> AgentStatus:
    """A second attach replaces the lists of the first, with no gap."""
    pins.require_privileges()
    if len(vips) > MAX_VIPS or len(sources) > MAX_SOURCES:
        raise LbctlError(f"the agent takes at most {MAX_VIPS} VIPs and {MAX_SOURCES} sources")
    links = netlink.current_links()
    interface = netlink.xdp_interface(links, name)
    directory = pins.directory(pin_dir, record.ROLE, name)
    pins.prepare(directory)
    room = (mtu or interface.mtu) - max(HEADER_BYTES[source.version] for source in sources)
    with _lock(directory):
        before = record.load(directory)
        wanted = replace(
            before or Record(name),
            vips=list(dict.fromkeys(map(str, vips))),
            sources=list(dict.fromkeys(map(str, sources))),
            mtu=room,
        )
        try:
            _install(directory, wanted, interface, links, mode, _others(pin_dir, directory))
        except (LbctlError, OSError):
            _undo(pin_dir, directory, before, interface, links)
            raise
    return _describe(directory, wanted, links)


def detach(pin_dir: str, name: str | None) -> list[str]:
    """Returns the interfaces that had an agent."""
    pins.require_privileges()
    chosen = {d: r for d, r in record.load_all(pin_dir).items() if name in (None, r.interface)}
    for directory, attached in chosen.items():
        with _lock(directory):
            _remove(directory, attached, _others(pin_dir, directory))
    return [attached.interface for attached in chosen.values()]


def status(pin_dir: str, name: str | None = None) -> list[AgentStatus]:
    pins.require_privileges()
    links, found = netlink.current_links(), record.load_all(pin_dir)
    return [_describe(d, r, links) for d, r in found.items() if name in (None, r.interface)]


def load(vips: Sequence[Address], sources: Sequence[Prefix], mtu: int, counters: Map) -> BpfObject:
    vip_set = Map.create("vips", Shape(MapType.HASH, _KEY.size, 1, len(vips)))
    for vip in vips:
        vip_set.put(_KEY.pack(32 + vip.max_prefixlen, vip.version, pad(vip)), b"\1")
    trie = Shape(MapType.LPM_TRIE, _KEY.size, 1, len(sources), bpf.NO_PREALLOCATION)
    source_set = Map.create("sources", trie)
    for source in sources:
        key = _KEY.pack(32 + source.prefixlen, source.version, pad(source.network_address))
        source_set.put(key, b"\1")
    maps = {"vips": vip_set, "sources": source_set, "counters": counters}
    return BpfObject(native.compiled("agent.bpf.o"), maps, struct.pack("I", mtu))


def new_counters() -> Map:
    return Map.create("agent", bpf.array_of(AgentCounters, bpf.possible_cpus()))


def read_counters(counters: Map) -> dict[str, int]:
    cpus = (AgentCounters * counters.shape.entries).from_buffer_copy(counters.memory)
    return {kind.name.lower(): sum(cpu.verdicts[kind] for cpu in cpus) for kind in AgentVerdict}


def _install(
    directory: Path,
    wanted: Record,
    interface: Link,
    links: dict[int, Link],
    mode: str,
    others: list[Record],
) -> None:
    """Each change to the host is recorded before it is made, so that detach can undo it."""
    hook, tc = XdpHook(interface, directory), TcHooks(interface, directory)
    hook.require_free()
    if (counters := Map.pinned(directory / "counters")) is None:
        (counters := new_counters()).pin(directory / "counters")
    vips = list(map(parse_address, wanted.vips))
    programs = load(vips, list(map(parse_prefix, wanted.sources)), wanted.mtu, counters)

    present = {str(address) for link in links.values() for address in link.addresses}
    foreign = present.difference(wanted.added_vips, *(other.added_vips for other in others))
    ours = [vip for vip in wanted.vips if vip not in foreign]
    leaving = [vip for vip in wanted.added_vips if vip not in ours]
    arp = host.arp_changes(interface, links.values()) if any(v.version == 4 for v in vips) else {}
    wanted.added_vips, wanted.former_sysctls = ours + leaving, arp | wanted.former_sysctls
    wanted.save(directory)

    host.quieten_arp(arp)
    host.add_vips(ours)
    refusal = hook.attach([Stage(programs.program("lbctl_agent"))], mode)
    tc.attach(Direction.EGRESS, programs.program("lbctl_agent_mss"))
    host.remove_vips(_unshared(leaving, others))
    wanted.added_vips = ours
    wanted.native_refusal = refusal or wanted.native_refusal
    wanted.save(directory)


def _undo(
    pin_dir: str,
    directory: Path,
    before: Record | None,
    interface: Link,
    links: dict[int, Link],
) -> None:
    """Puts the host back as it was before a failed attach."""
    reached, others = record.load(directory), _others(pin_dir, directory)
    if reached is None:
        pins.remove(directory)
    elif before is None:
        _remove(directory, reached, others)
    elif reached != before:
        former = replace(reached, vips=before.vips, sources=before.sources, mtu=before.mtu)
        _install(directory, former, interface, links, "auto", others)


def _remove(directory: Path, attached: Record, others: list[Record]) -> None:
    hooks.detach_xdp(directory)
    if interface := netlink.named(netlink.current_links(), attached.interface):
        TcHooks(interface, directory).detach(attached.made_qdisc)
    host.remove_vips(_unshared(attached.added_vips, others))
    host.restore(attached.former_sysctls)
    pins.remove(directory)


def _describe(directory: Path, attached: Record, links: dict[int, Link]) -> AgentStatus:
    interface = netlink.named(links, attached.interface)
    counters = Map.pinned(directory / "counters")
    return AgentStatus(
        interface=attached.interface,
        mode=XdpHook(interface, directory).mode() if interface else None,
        native_refusal=attached.native_refusal,
        vips=attached.vips,
        sources=attached.sources,
        mtu=attached.mtu,
        counters=read_counters(counters) if counters else {},
    )


def _others(pin_dir: str, directory: Path) -> list[Record]:
    return [other for path, other in record.load_all(pin_dir).items() if path != directory]


def _unshared(vips: list[str], others: list[Record]) -> set[str]:
    return set(vips).difference(*(other.vips for other in others))


def _lock(directory: Path) -> Handle:
    return pins.lock(directory, "another lbctl agent command is running; try again")
