"""Directories of pinned objects, and the locks that keep one process in charge of each."""

import ctypes
import fcntl
import os
import shutil
from pathlib import Path

from lbctl.errors import LbctlError
from lbctl.kernel.bpf import Handle

BPF_ROOT = Path("/sys/fs/bpf")
_CAP_NET_ADMIN, _CAP_SYS_ADMIN, _CAP_BPF = 12, 21, 39


def require_privileges() -> None:
    status = Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    if not (held >> _CAP_NET_ADMIN & 1 and held & (1 << _CAP_BPF | 1 << _CAP_SYS_ADMIN)):
        raise LbctlError("this needs root; run it with sudo")


def directory(pin_dir: str, role: str, interface: str) -> Path:
    # The BPF file system allows no dots in names.
    return Path(pin_dir, role, interface.replace("%", "%25").replace(".", "%2e"))


def prepare(path: Path) -> None:
    """Creates the directory, and first mounts the BPF file system if nothing has."""
    if path.is_relative_to(BPF_ROOT) and not _is_bpffs(BPF_ROOT):
        ctypes.CDLL(None).mount(b"bpf", bytes(BPF_ROOT), b"bpf", ctypes.c_ulong(0), b"mode=700")
    if not _is_bpffs(next(each for each in (path, *path.parents) if each.exists())):
        raise LbctlError(
            f"{path} is not on a BPF file system; run: mount -t bpf bpf {BPF_ROOT}, "
            "and keep the pin directory under it"
        )
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def remove(path: Path) -> None:
    shutil.rmtree(path)
    for parent in path.parents[:2]:  # the role's directory and the pin directory
        if any(parent.iterdir()) or parent.is_mount():
            break
        parent.rmdir()


def lock(path: Path, if_taken: str) -> Handle:
    """Held until the handle is closed or the process ends, however it ends."""
    handle = Handle(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    try:
        fcntl.flock(handle.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LbctlError(if_taken) from None
    return handle


def _is_bpffs(path: Path) -> bool:
    statfs = ctypes.create_string_buffer(256)  # f_type comes first
    ctypes.CDLL(None).statfs(bytes(path), statfs)
    return statfs.raw[:4] == (0xCAFE4A11).to_bytes(4, "little")
