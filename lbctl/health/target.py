"""Where one probe goes, and the sockets that take it there."""

import asyncio
import errno
import socket
import ssl
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from lbctl.addresses import Address, Protocol

MAX_ANSWER_BYTES = 1 << 16
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_LOCAL_ERRORS = frozenset(
    getattr(errno, name)
    for name in (
        *("EMFILE", "ENFILE", "ENOMEM", "ENOBUFS", "EADDRNOTAVAIL", "EADDRINUSE"),
        *("EAGAIN", "ENETDOWN", "ENODEV", "ENOSPC"),
    )
)


class Unhealthy(Exception):
    """The backend failed the probe."""


class Inconclusive(Exception):
    """The balancer could not make the probe, which says nothing about the backend."""


def is_local(error: OSError) -> bool:
    return not isinstance(error, ssl.SSLError) and error.errno in _LOCAL_ERRORS


@dataclass(frozen=True, slots=True)
class Target:
    backend: Address
    vip: Address
    port: int
    protocol: Protocol
    priority: int = 0  # names the member to probe.bpf.c; zero for the backend's own address
    device: str = ""  # keeps a tunnel probe on the interface where that program is
    silence_hint: str = ""
    tls: ssl.SSLContext | None = None

    @property
    def address(self) -> Address:
        return self.vip if self.priority else self.backend

    async def connect(self, kind: int = socket.SOCK_STREAM) -> socket.socket:
        family = socket.AF_INET6 if self.address.version == 6 else socket.AF_INET
        opened = socket.socket(family, kind | socket.SOCK_NONBLOCK)
        try:
            # All of a service's probes go to one address, and would use up the ports in TIME_WAIT.
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            if self.priority:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, self.priority)
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self.device.encode())
            await asyncio.get_running_loop().sock_connect(opened, (str(self.address), self.port))
        except BaseException:
            opened.close()
            raise
        return opened

    @asynccontextmanager
    async def stream(
        self, name: str | None = None
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        """With TLS, the certificate must be for `name`, or else for the VIP."""
        name = _without_port(name or str(self.vip)) if self.tls else None
        reader, writer = await asyncio.open_connection(
            sock=await self.connect(), ssl=self.tls, server_hostname=name, limit=MAX_ANSWER_BYTES
        )
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    @property
    def authority(self) -> str:
        return f"[{self.vip}]" if self.vip.version == 6 else str(self.vip)


def _without_port(host: str) -> str:
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0] if host.count(":") == 1 else host
