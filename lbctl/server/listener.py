"""Serves an application so that no client can use up descriptors, memory or the log."""

import asyncio
import contextlib
import logging
import os
import resource
import socket
import struct
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MOST_CLIENTS = 128
_DESCRIPTOR_SHARE = 8  # a listener's clients may have one descriptor in so many
_UNSENT_BYTES = 32 << 20  # in all answers, beyond the two newest
_SEND_SECONDS = 1  # that an answer has before it can be given up for room
_SLICE_BYTES = 1 << 16

# aiohttp would log each malformed request, with a traceback.
_unheard = logging.Logger("lbctl.clients", logging.CRITICAL + 1)


@dataclass(eq=False)
class _Client:
    socket: socket.socket
    is_root: bool
    is_served: bool = False  # a request of its is being worked on
    since: float = field(default_factory=time.monotonic)  # its last request or answer began
    unsent: bytes = b""


def peer_user(connection: socket.socket) -> int:
    """The ID of the user at the other end of a Unix socket; -1 on TCP."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[1])


def is_root(user: int) -> bool:
    return user in (0, os.geteuid())


class Listener:
    """When it is full, a new client takes the place of the one that matters least."""

    def __init__(self, application: web.Application) -> None:
        application.middlewares.insert(0, self._serve)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=_unheard,
            handler_cancellation=True,
            shutdown_timeout=0.1,
            auto_decompress=False,
            read_bufsize=_SLICE_BYTES,
        )
        self._clients: dict[asyncio.BaseTransport, _Client] = {}
        self._accepting: asyncio.Task[None] | None = None

    async def open(self, bound: socket.socket) -> None:
        bound.setblocking(False)
        bound.listen(socket.SOMAXCONN)
        await self._runner.setup()
        self._accepting = asyncio.create_task(self._accept(bound))
        self._accepting.add_done_callback(lambda _: bound.close())

    async def close(self) -> None:
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
            await self._runner.cleanup()

    async def _accept(self, bound: socket.socket) -> None:
        loop, server = asyncio.get_running_loop(), self._runner.server
        assert server
        while True:
            try:
                connection, _ = await loop.sock_accept(bound)
                transport, _ = await loop.connect_accepted_socket(server, connection)
            except OSError:  # as when descriptors have run out
                self._make_room(len(self._clients) // 2)
                await asyncio.sleep(0.1)
                continue
            share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTOR_SHARE
            self._make_room(min(_MOST_CLIENTS, share) - 1)
            with contextlib.suppress(OSError):  # it has gone already
                self._clients[transport] = _Client(connection, is_root(peer_user(connection)))

    def _make_room(self, staying: int) -> None:
        self._clients = {t: each for t, each in self._clients.items() if each.socket.fileno() >= 0}
        while len(self._clients) > max(staying, 0):
            self._drop(min(self._clients, key=lambda each: _rank(self._clients[each])))

    def _drop(self, transport: asyncio.BaseTransport) -> None:
        del self._clients[transport]
        assert isinstance(transport, asyncio.Transport)
        transport.abort()

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await asyncio.sleep(0)  # a request can be here before its client is noted
        if not (client := request.transport and self._clients.get(request.transport)):
            return await handler(request)
        client.is_served, client.since = True, time.monotonic()
        try:
            response = await handler(request)
        finally:
            client.is_served = False
        body = getattr(response, "body", None)
        if not isinstance(body, bytes) or len(body) <= _SLICE_BYTES or request.method == "HEAD":
            return response
        client.unsent, client.since = body, time.monotonic()
        self._bound_unsent()
        try:
            return await _send_in_slices(request, response, body)
        finally:
            client.unsent = b""

    def _bound_unsent(self) -> None:
        """Gives up on the oldest answers. Clients that share one count it once."""
        sending = [(t, each) for t, each in self._clients.items() if each.unsent]
        sizes: dict[int, int] = {}
        for transport, client in sorted(sending, key=lambda pair: -pair[1].since):
            sizes[id(client.unsent)] = len(client.unsent)
            is_late = time.monotonic() - client.since > _SEND_SECONDS
            if is_late and sum(list(sizes.values())[2:]) > _UNSENT_BYTES:
                self._drop(transport)


def _rank(client: _Client) -> tuple[bool, bool, float]:
    return client.is_root, client.is_served, client.since


async def _send_in_slices(
    request: web.Request, whole: web.StreamResponse, body: bytes
) -> web.StreamResponse:
    """Written at once, it would be copied into the transport's buffer."""
    response = web.StreamResponse(status=whole.status, headers=whole.headers)
    response.content_length = len(body)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for start in range(0, len(body), _SLICE_BYTES):
            await response.write(body[start : start + _SLICE_BYTES])
    return response


class Coalescer:
    """Makes large answers one at a time. Requests that wait for the same one share it, and none
    gets an answer that was begun before it came."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting: dict[object, asyncio.Task[bytes]] = {}

    async def answer(self, key: object, make: Callable[[], Awaitable[bytes]]) -> bytes:
        async def in_turn() -> bytes:
            async with self._turn:
                del self._waiting[key]
                return await make()

        if key not in self._waiting:
            self._waiting[key] = asyncio.create_task(in_turn())
        return await asyncio.shield(self._waiting[key])
