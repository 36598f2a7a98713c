"""The clock that decisions are made by. It starts at the time of day, and is never stepped.

Times leave the process, for a file, etcd or a reader, as times of day.
"""

import time
from functools import cache
from pathlib import Path

_AT_BOOT = time.time() - time.monotonic()


def now() -> float:
    return _AT_BOOT + time.monotonic()


def step() -> float:
    """How far the time of day has been set forward since this process began."""
    difference = time.time() - now()
    return difference if abs(difference) > 0.5 else 0


def note() -> tuple[str, float]:
    """To store beside times of day, for `correction`."""
    return _boot_id(), _AT_BOOT + step()


def correction(stored: tuple[str, float] | None) -> float:
    """What brings times of day to this clock. Within one boot, steps since then do not count."""
    return _AT_BOOT - stored[1] if stored and stored[0] == _boot_id() else -step()


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
