"""Handles on ExaBGP and the relay that cannot come to mean another process.

Each holds a POSIX lock for as long as it lives, and the kernel says who holds a lock.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
from pathlib import Path
from typing import Self

from lbctl import libc
from lbctl.waiting import at_most

_FLOCK = struct.Struct("hhqqi4x")


def hold_lock(path: Path) -> None:
    """Takes the lock, and keeps it until this process ends."""
    try:
        fcntl.lockf(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        raise SystemExit(f"cannot lock {path}: {error.strerror}") from None


def lock_holder(path: Path) -> int | None:
    try:
        with path.open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind, *_, pid = _FLOCK.unpack(answer)
    return int(pid) if kind != fcntl.F_UNLCK and pid > 0 else None


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._handle = libc.pidfd_open(pid)

    @classmethod
    def holding(cls, lock: Path) -> Self | None:
        if (pid := lock_holder(lock)) is None:
            return None
        try:
            process = cls(pid)
        except ProcessLookupError:
            return None
        if lock_holder(lock) == pid:  # so the number was not reused before it was opened
            return process
        process.close()
        return None

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            libc.pidfd_send_signal(self._handle, number)

    async def ends_within(self, seconds: float) -> bool:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._handle, ended.set)
        try:
            async with at_most(seconds):
                await ended.wait()
        finally:
            loop.remove_reader(self._handle)
        return ended.is_set()

    def close(self) -> None:
        os.close(self._handle)
