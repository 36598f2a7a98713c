"""Writes files so that a crash or a full disk leaves the old content or the new, never a mix."""

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from lbctl.errors import LbctlError

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2


class ChangedMeanwhile(Exception):
    """The file does not hold what the caller expected."""


def write(path: Path, content: bytes, durable: bool = True) -> None:
    with _draft(path, content, durable) as draft:
        draft.replace(path)


def replace_if_unchanged(path: Path, expected: bytes, content: bytes) -> None:
    """Editors take no lock, so the two files are exchanged and the old one then checked."""
    path = path.resolve()
    with _draft(path, content, durable=True) as draft:
        if path.read_bytes() != expected:
            raise ChangedMeanwhile
        if not _exchange(draft, path):
            draft.replace(path)
        elif draft.read_bytes() != expected:
            _exchange(draft, path)
            raise ChangedMeanwhile


@contextlib.contextmanager
def _draft(path: Path, content: bytes, durable: bool) -> Iterator[Path]:
    """A file beside `path`, with its owner and mode, that is gone again afterwards."""
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.unlink(missing_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                old = path.stat()
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield draft
        if durable:
            _sync_directory(path.parent)
    except OSError as error:
        raise LbctlError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(one: Path, other: Path) -> bool:
    """False if the file system cannot."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_CURRENT_DIRECTORY, bytes(one), _CURRENT_DIRECTORY, bytes(other), _EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS):
        return False
    raise OSError(code, os.strerror(code))
