"""What the daemon and the relay agree on: the files, and the JSON lines on the socket.

The relay may be of an older release than the daemon. Raise VERSION with any change to a message,
and the daemon replaces that relay. The lock files and SIGTERM must mean the same in every release.
"""

import asyncio
import json
import signal
from collections.abc import Callable
from typing import Literal, TypedDict

VERSION = 1
MAX_LINE = 1 << 26

SOCKET = "socket"
CONFIG, OPTIONS = "exabgp.conf", "exabgp.env"
LOG, OLD_LOG = "exabgp.log", "exabgp.log.1"
EXABGP_LOCK, RELAY_LOCK = "exabgp.lock", "relay.lock"

TICK = 1.0  # each process shows at least this often that it is alive
PATIENCE = 5  # silent ticks after which it is taken to hang
START_TIME = 60.0
PULSE = signal.SIGURG  # the relay's sign of life to ExaBGP

State = Literal["connecting", "opening", "established"]
Outcome = Literal["announced", "refused", "absent"]


class Settings(TypedDict):
    digest: str  # of ExaBGP's configuration file
    linger: float
    graceful_restart: float
    attributes: dict[str, dict[str, str]]  # by session name, then by family


class Request(TypedDict, total=False):
    serial: int
    heartbeat: bool
    settings: Settings
    wishes: dict[str, str | None]  # the intents: actions by VIP; None forgets one
    complete: bool  # forget the VIPs that `wishes` leaves out


class SessionReport(TypedDict):
    state: State
    since: float
    ended_by: str | None  # in ExaBGP's words
    families: list[str]


class Report(TypedDict):
    version: int
    settled: int | None  # the last request's serial, once ExaBGP has acknowledged all of it
    sessions: dict[str, SessionReport]
    routes: dict[str, Outcome]  # those that changed; on a new connection, all
    ending: str | None  # why the relay is about to end ExaBGP


def session_name(
    peer: object, local: object, remote_as: int, local_as: int, router_id: object
) -> str:
    """Made of what ExaBGP tells neighbours apart by."""
    return f"{peer} {local} {remote_as} {local_as} {router_id}"


def family_of(vip: str) -> str:
    return "ipv6" if ":" in vip else "ipv4"


def encode(message: Request | Report) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Silence:
    """Counts ticks, not seconds, so that a stall of this process is not blamed on the other."""

    def __init__(self) -> None:
        self.ticks = 0

    def broken(self) -> None:
        self.ticks = 0

    async def watch(self, each_tick: Callable[[], None] = lambda: None) -> None:
        """Returns once the silence has lasted too long."""
        while self.ticks <= PATIENCE:
            each_tick()
            await asyncio.sleep(TICK)
            self.ticks += 1
