"""The way to one backend."""

from typing import NamedTuple

from lbctl.addresses import Address

HEADER_BYTES = {4: 20, 6: 40}


class Hop(NamedTuple):
    device: str = ""
    neighbour: Address | None = None  # the gateway, or the backend if it is on the link
    mac: bytes | None = None  # None until the neighbour has answered
    own_mac: bytes = b""
    source: Address | None = None
    mtu: int = 0
    vlan: int = 0
    redirect: int = 0  # the device to leave by, unless it is the balancer's interface
    problem: str | None = None  # why there is no way

    @property
    def trouble(self) -> str | None:
        if self.problem or self.mac:
            return self.problem
        return f"{self.neighbour} does not answer neighbour discovery on {self.device}"
