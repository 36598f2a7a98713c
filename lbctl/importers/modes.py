"""IPVS's forwarding methods, schedulers and persistence as `forward` and `hash`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lbctl.importers import reasons
from lbctl.importers.model import VirtualServer
from lbctl.importers.notes import Line
from lbctl.placement.plan import Forward

_GUE_PORT = 6080
_TUNNELS: dict[str, Forward] = {"ipip": "ipip", "gue": "gue", "gre": "gre"}
_PORT_FLAGS = ("sh-port", "mh-port", "flag-2")
_FALLBACK_FLAGS = ("sh-fallback", "mh-fallback", "flag-1")  # lbctl always falls back
FLAGS = (*_PORT_FLAGS, *_FALLBACK_FLAGS, "flag-3")
_WHOLE_ADDRESS = ("255.255.255.255", "128")


class Method(NamedTuple):
    """How one real server is reached."""

    line: Line
    forward: Forward
    caveats: tuple[str, ...] = ()


class Scheduling(NamedTuple):
    line: Line
    scheduler: str
    flags: Mapping[str, Line]
    persistence: Line | None


def tunnel(line: Line, kind: str, port: int, checksum: bool) -> Method:
    if (forward := _TUNNELS.get(kind.lower())) is None:
        raise line.error(f"{kind!r} is not a type of tunnel; write ipip, gue or gre")
    caveats = []
    if forward == "gue" and port != _GUE_PORT:
        caveats.append(reasons.GUE_PORT)
    if forward != "ipip" and checksum:
        caveats.append(reasons.TUNNEL_CHECKSUM)
    return Method(line, forward, tuple(caveats))


def set_forward(virtual: VirtualServer, methods: Sequence[Method]) -> None:
    """In a mix, a tunnel wins: it can reach a backend on the link too."""
    counts = Counter(method.forward for method in methods)
    chosen = max(counts, key=lambda each: (each != "direct", counts[each]), default="ipip")
    if chosen != "ipip":
        virtual.settings["forward"] = chosen
    for method in methods:
        for caveat in method.caveats:
            virtual.notes.add(method.line, caveat)
        if method.forward != chosen:
            virtual.notes.add(method.line, reasons.one_method(chosen))


def set_hash(virtual: VirtualServer, scheduling: Scheduling) -> None:
    line, scheduler, flags, persistence = scheduling
    hashes_client = scheduler.lower() in ("sh", "mh")
    by_source = hashes_client and not any(flag in flags for flag in _PORT_FLAGS)
    if by_source or persistence:
        virtual.settings["hash"] = "source"
    virtual.notes.add(line, reasons.scheduler(scheduler, by_source or bool(persistence)))
    if persistence:
        virtual.notes.add(persistence, reasons.PERSISTENCE)
    for flag, where in flags.items():
        if not (hashes_client and flag in (*_PORT_FLAGS, *_FALLBACK_FLAGS)):
            virtual.notes.add(where, reasons.SCHEDULER_FLAG)


def note_netmask(virtual: VirtualServer, line: Line, mask: str) -> None:
    if mask not in _WHOLE_ADDRESS:
        virtual.notes.add(line, reasons.NETMASK)
