"""Attaches programs to an interface: XDP through a pinned link, and TC filters."""

import contextlib
import ctypes as c
import errno
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal

from lbctl.errors import LbctlError
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import Handle, Program
from lbctl.kernel.libbpf import call
from lbctl.kernel.netlink import Link

Mode = Literal["native", "generic"]

_ATTACH_XDP = 37
_ONLY_IF_FREE = 1
_MODE_FLAGS: dict[Mode, int] = {"generic": 1 << 1, "native": 1 << 2}
_TC_REPLACE = 1
_TC_HANDLE = 0x1BC7
_TC_PRIORITY = 76


class Direction(IntEnum):
    INGRESS = 1
    EGRESS = 2


@dataclass(frozen=True)
class XdpHook:
    """An interface's XDP hook. The pin alone holds the link, so it outlives every process."""

    interface: Link
    pin: Path

    def mode(self) -> Mode | None:
        """How the pinned link's program is attached here, if it is."""
        if link := Handle.pinned(self.pin):
            _, _, program, _, ifindex = link.info("5I")
            if ifindex == self.interface.index:
                return self._occupants().get(program)
        return None

    def require_free(self) -> None:
        """Raises unless the hook is empty or ours."""
        if self.mode():
            return
        name = self.interface.name
        if occupants := self._occupants():
            raise LbctlError(
                f"{name} already has another XDP program (ID {next(iter(occupants))}), which is "
                f"left alone; remove it first, as with: ip link set dev {name} xdp off"
            )
        if (link := Handle.pinned(self.pin)) and link.info("5I")[4]:
            raise LbctlError(
                f"{self.pin} belongs to another interface, or another network namespace; "
                "detach it there, or use another pin directory"
            )

    def attach(self, program: Program, wanted: str) -> str | None:
        """Swaps the program in, or attaches it. Returns why native mode failed, if it did."""
        self.require_free()
        current = self.mode()
        if current and wanted in ("auto", current) and (link := Handle.pinned(self.pin)):
            call("bpf_link_update", link.fd, program.fd, None)
            return None
        if current:
            raise LbctlError(
                f"{self.interface.name} is attached in {current} mode, and changing to {wanted} "
                "interrupts traffic; detach it first"
            )
        refusal = None if wanted == "generic" else self._create(program, "native")
        if refusal and wanted == "native":
            raise LbctlError(
                f"{self.interface.name} refuses native XDP ({refusal}); "
                'remove that cause, or allow the mode "auto"'
            )
        if (refusal or wanted == "generic") and (failure := self._create(program, "generic")):
            raise LbctlError(f"{self.interface.name} refuses XDP in any mode ({failure})")
        return refusal

    def _create(self, program: Program, mode: Mode) -> str | None:
        index, options = self.interface.index, libbpf.LinkOptions(flags=_MODE_FLAGS[mode])
        try:
            link = Handle(call("bpf_link_create", program.fd, index, _ATTACH_XDP, c.byref(options)))
        except OSError as error:
            return self._reason(program, mode) or error.strerror
        link.pin(self.pin)
        return None

    def _reason(self, program: Program, mode: Mode) -> str | None:
        """A link's failure is a bare errno. The same request over netlink gets the words."""
        libbpf.warnings.clear()
        index, flags = self.interface.index, _MODE_FLAGS[mode]
        with contextlib.suppress(OSError):
            call("bpf_xdp_attach", index, program.fd, flags | _ONLY_IF_FREE, None)
            call("bpf_xdp_detach", index, flags, None)
        return libbpf.warnings[-1].partition("message: ")[2] if libbpf.warnings else None

    def _occupants(self) -> dict[int, Mode]:
        query = libbpf.XdpQuery()
        try:
            call("bpf_xdp_query", self.interface.index, 0, c.byref(query))
        except OSError:
            return {}
        found: dict[int, Mode] = {query.drv_prog_id: "native", query.skb_prog_id: "generic"}
        return {program: mode for program, mode in found.items() if program}


def detach_xdp(pin: Path) -> None:
    if link := Handle.pinned(pin):
        call("bpf_link_detach", link.fd)  # at once; unpinning alone detaches a little later
        pin.unlink()


def attach_tc(interface: Link, direction: Direction, program: Program) -> bool:
    """Adds our filter, or replaces it in one step. Returns whether the qdisc had to be created."""
    hook = libbpf.TcHook(ifindex=interface.index, attach_point=direction)
    created = libbpf.library().bpf_tc_hook_create(c.byref(hook))
    options = libbpf.TcOptions(
        prog_fd=program.fd, flags=_TC_REPLACE, handle=_TC_HANDLE, priority=_TC_PRIORITY
    )
    try:
        call("bpf_tc_attach", c.byref(hook), c.byref(options))
    except OSError as error:
        cause = errno.errorcode.get(error.errno or 0)
        raise LbctlError(
            f"cannot add a TC filter to {interface.name} ({cause}); the kernel needs the clsact "
            f"qdisc and the bpf classifier, and priority {_TC_PRIORITY} must be free"
        ) from None
    return bool(created == 0)


def has_tc(interface: Link, direction: Direction) -> bool:
    hook = libbpf.TcHook(ifindex=interface.index, attach_point=direction)
    options = libbpf.TcOptions(handle=_TC_HANDLE, priority=_TC_PRIORITY)
    result = libbpf.library().bpf_tc_query(c.byref(hook), c.byref(options))
    return result not in (-errno.ENOENT, -errno.EINVAL)  # any other failure says nothing


def detach_tc(interface: Link, direction: Direction) -> None:
    hook = libbpf.TcHook(ifindex=interface.index, attach_point=direction)
    options = libbpf.TcOptions(handle=_TC_HANDLE, priority=_TC_PRIORITY)
    with contextlib.suppress(OSError):  # the filter or its qdisc is gone already
        call("bpf_tc_detach", c.byref(hook), c.byref(options))
