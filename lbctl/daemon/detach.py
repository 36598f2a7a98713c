"""Removes what a daemon has left on an interface."""

from lbctl.daemon.store import Store
from lbctl.datapath import programs
from lbctl.kernel import netlink, pins


def detach(pin_dir: str, state_dir: str, name: str) -> bool:
    """Returns whether there was anything to remove."""
    pins.require_privileges()
    directory = pins.directory(pin_dir, programs.ROLE, name)
    if not directory.exists():
        return False
    with programs.lock(directory, name, "stop it first"):
        programs.remove(directory, netlink.named(netlink.current_links(), name))
        Store(state_dir, name).erase()
    return True
