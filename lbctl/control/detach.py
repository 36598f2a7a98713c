"""Removes what a daemon has left on an interface."""

import asyncio
import contextlib
from pathlib import Path

from lbctl.announce.exabgp.instance import Instance
from lbctl.control.store import Store
from lbctl.datapath import programs
from lbctl.errors import LbctlError
from lbctl.kernel import netlink, pins


def detach(name: str, pin_dir: str, run_dir: str, state_dir: str) -> bool:
    """Returns whether there was anything to remove."""
    pins.require_privileges()
    directory = pins.directory(pin_dir, programs.ROLE, name)
    if not directory.exists():
        return False
    with programs.lock(directory, name, "stop it first"):
        _end_lingering_sessions(Path(run_dir))
        programs.remove(directory, netlink.named(netlink.current_links(), name))
        Store(state_dir, name).erase()
    return True


def _end_lingering_sessions(run_dir: Path) -> None:
    """A killed daemon's routes would attract traffic to an interface that no longer forwards.
    A directory that is locked belongs to another interface's daemon."""
    with contextlib.suppress(FileNotFoundError, LbctlError), pins.lock(run_dir, "in use"):
        asyncio.run(Instance(run_dir / "bgp").stop())
