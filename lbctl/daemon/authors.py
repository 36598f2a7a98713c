"""Who made a change, by the kernel's word rather than the caller's."""

import pwd
from pathlib import Path
from typing import NamedTuple

_NO_LOGIN = 2**32 - 1


class Peer(NamedTuple):
    pid: int
    uid: int


def name_of(peer: Peer) -> str:
    """The login outlasts sudo. This may block on a directory service."""
    try:
        login = int(Path(f"/proc/{peer.pid}/loginuid").read_text())
    except (OSError, ValueError):
        login = _NO_LOGIN
    if login in (_NO_LOGIN, peer.uid):
        return _account(peer.uid)
    return f"{_account(login)} as {_account(peer.uid)}"


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
