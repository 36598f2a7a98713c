"""System calls that Python lacks, or has only where it was built against a recent C library."""

import ctypes
import os

LIBRARY = ctypes.CDLL(None, use_errno=True)
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # on every architecture
_CLOSE_ON_EXEC = 1


def checked(result: int) -> int:
    """Raises OSError for a call that has failed."""
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def memfd_create(name: str) -> int:
    return checked(LIBRARY.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def pidfd_open(pid: int) -> int:
    return checked(LIBRARY.syscall(_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(descriptor: int, number: int) -> None:
    checked(LIBRARY.syscall(_PIDFD_SEND_SIGNAL, descriptor, number, None, 0))
