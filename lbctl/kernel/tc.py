"""TC filters. The balancer's and the agent's have a priority each, and run in that order."""

import contextlib
import ctypes as c
import errno
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from lbctl.errors import LbctlError
from lbctl.kernel import libbpf, netlink, pins
from lbctl.kernel.bpf import Program
from lbctl.kernel.libbpf import call
from lbctl.kernel.netlink import Link

_REPLACE = 1
_HANDLE = 0x1BC7
_PRIORITIES = {"balancer": 76, "agent": 77}
_MADE_QDISC = "made_qdisc"  # a directory, as a mark that lasts as long as the pins


class Direction(IntEnum):
    INGRESS = 1
    EGRESS = 2


@dataclass(frozen=True)
class TcHooks:
    """An interface's two TC hooks, as used by the role that keeps its pins in `directory`."""

    interface: Link
    directory: Path

    def attach(self, direction: Direction, program: Program) -> None:
        """Adds our filter, or replaces it in one step."""
        hook, options = self._hook(direction), self._options(prog_fd=program.fd, flags=_REPLACE)
        with pins.lock_hooks(self.directory):
            if libbpf.library().bpf_tc_hook_create(c.byref(hook)) == 0:
                (self.directory / _MADE_QDISC).mkdir(exist_ok=True)
            try:
                call("bpf_tc_attach", c.byref(hook), c.byref(options))
            except OSError as error:
                cause = errno.errorcode.get(error.errno or 0)
                raise LbctlError(
                    f"cannot add a TC filter to {self.interface.name} ({cause}); the kernel needs "
                    "the clsact qdisc and the bpf classifier, and priority "
                    f"{_PRIORITIES[pins.role(self.directory)]} must be free"
                ) from None

    def has(self, direction: Direction) -> bool:
        hook, options = self._hook(direction), self._options()
        result = libbpf.library().bpf_tc_query(c.byref(hook), c.byref(options))
        return result not in (-errno.ENOENT, -errno.EINVAL)  # any other failure says nothing

    def detach(self) -> None:
        """A qdisc of our making goes too, or else becomes the other role's to remove."""
        with pins.lock_hooks(self.directory):
            for direction in Direction:
                self._remove(direction)
            if (self.directory / _MADE_QDISC).exists():
                netlink.remove_idle_clsact(self.interface)
                if any(map(self._partner.has, Direction)):
                    with contextlib.suppress(FileNotFoundError):
                        (self._partner.directory / _MADE_QDISC).mkdir(exist_ok=True)

    @property
    def _partner(self) -> "TcHooks":
        return TcHooks(self.interface, pins.partner(self.directory))

    def _remove(self, direction: Direction) -> None:
        with contextlib.suppress(OSError):  # the filter or its qdisc is gone already
            call("bpf_tc_detach", c.byref(self._hook(direction)), c.byref(self._options()))

    def _hook(self, direction: Direction) -> libbpf.TcHook:
        return libbpf.TcHook(ifindex=self.interface.index, attach_point=direction)

    def _options(self, **more: int) -> libbpf.TcOptions:
        priority = _PRIORITIES[pins.role(self.directory)]
        return libbpf.TcOptions(handle=_HANDLE, priority=priority, **more)
