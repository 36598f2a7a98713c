"""The daemon's two listeners: the API on a Unix socket; metrics and the status page on TCP."""

import asyncio
import contextlib
import json
import logging
import os
import pwd
import socket
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import cache
from typing import Any

from aiohttp import web
from pydantic import ConfigDict, TypeAdapter, ValidationError

from lbctl.addresses import Address, format_endpoint
from lbctl.config import problems, text
from lbctl.config.schema import Config
from lbctl.daemon.access import group_id, socket_path
from lbctl.daemon.handlers import Call, Handlers
from lbctl.daemon.page import Page
from lbctl.daemon.routes import JSON, ROUTES, Route
from lbctl.errors import LbctlError, NotFound

_ENCODER = json.JSONEncoder(separators=(",", ":"))

log = logging.getLogger("lbctl")


class Server:
    def __init__(self, handlers: Handlers) -> None:
        self._handlers, self._page = handlers, Page(handlers)
        api = web.Application(client_max_size=2 * text.MAX_FILE_BYTES, middlewares=[_errors])
        for route in ROUTES:
            api.router.add_route(route.method, route.path, self._serving(route))
        self._api = _runner(api)
        self._metrics: web.AppRunner | None = None
        self._listening: tuple[Address, int] | None = None
        self._scraping = asyncio.Lock()

    async def start(self, config: Config) -> None:
        self._path = socket_path(config)
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        await self.configure(config)  # nobody can connect before it listens
        await self._api.setup()
        await web.SockSite(self._api, listener).start()

    async def configure(self, config: Config) -> None:
        group = group_id(config)
        self._path.chmod(0o600)
        if group is not None:
            os.chown(self._path, -1, group)
            self._path.chmod(0o660)
        if config.metrics.listen != self._listening:
            await self._move_metrics(config.metrics.listen)

    async def close(self) -> None:
        self._path.unlink(missing_ok=True)
        await self._move_metrics(None)
        await self._api.cleanup()

    async def _move_metrics(self, listen: tuple[Address, int] | None) -> None:
        """Forwarding matters more than metrics, so a busy port is only a warning."""
        if self._metrics:
            await self._metrics.cleanup()
        self._metrics = self._listening = self._handlers.reports.listener_trouble = None
        if listen is None:
            return
        application = web.Application()
        application.router.add_get("/metrics", self._scrape)
        self._page.add_to(application)
        self._metrics = _runner(application)
        await self._metrics.setup()
        try:
            await web.TCPSite(self._metrics, str(listen[0]), listen[1]).start()
            self._listening = listen
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            trouble = f"no metrics on {format_endpoint(*listen)}: {cause}; change metrics.listen"
            self._handlers.reports.listener_trouble = trouble
            log.warning("%s", trouble)

    async def _scrape(self, _: web.Request) -> web.Response:
        async with self._scraping:
            page = await self._handlers.metrics()
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _serving(self, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def serve(request: web.Request) -> web.StreamResponse:
            result = getattr(self._handlers, route.handler)(await _read_call(route, request))
            if route.media != JSON:
                return await _stream(request, route.media, result)
            body = await asyncio.to_thread(_encode, await result)
            return web.Response(body=body, content_type=JSON)

        return serve


def _runner(application: web.Application) -> web.AppRunner:
    return web.AppRunner(
        application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
    )


def _encode(answer: Any) -> bytes:
    """A service at a time, since the encoder holds the interpreter's lock while it runs."""
    if isinstance(answer, list):
        return b"[" + b",".join(map(_encode, answer)) + b"]"
    if isinstance(answer, dict) and isinstance(answer.get("services"), list):
        rest = _encode({key: value for key, value in answer.items() if key != "services"})
        return rest[:-1] + b',"services":' + _encode(answer["services"]) + b"}"
    return _ENCODER.encode(answer).encode()


@cache
def _body_checker(kind: Any) -> Callable[[object], Any]:
    strict = ConfigDict(extra="forbid", strict=True)
    # pydantic takes no settings for a bare TypedDict, but passes them on to one in a union.
    return TypeAdapter(kind | None, config=strict).validate_python


async def _read_call(route: Route, request: web.Request) -> Call:
    try:
        body = json.loads(await request.read() or b"{}")
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise LbctlError("the request's body must be a JSON object")
    query = _checked("query", route.query.model_validate, dict(request.query))
    body = _checked("body", _body_checker(route.body), body) if route.body else {}
    peer = request.get_extra_info("socket")
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return Call(request.match_info, query, body, user in (0, os.geteuid()), _user_name(user))


@cache
def _user_name(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"user {user}"


def _checked(what: str, validate: Callable[[Any], Any], data: object) -> Any:
    try:
        return validate(data)
    except ValidationError as error:
        prefix = [what] if what == "body" else []
        raise LbctlError("\n".join(problems.describe(error, prefix, data))) from None


async def _stream(
    request: web.Request, media: str, pieces: AsyncGenerator[bytes]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": media})
    async with contextlib.aclosing(pieces):
        with contextlib.suppress(ConnectionError):
            async for piece in pieces:
                await response.prepare(request)  # not before, so that a refusal has its status
                await response.write(piece)
    return response


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    def failure(status: int, message: str) -> web.Response:
        return web.json_response({"error": message}, status=status)

    try:
        return await handler(request)
    except LbctlError as error:
        return failure(404 if isinstance(error, NotFound) else 400, str(error))
    except web.HTTPException as error:
        return failure(error.status, f"{request.method} {request.path}: {error.reason}")
    except Exception as error:
        log.exception("%s %s failed", request.method, request.path)
        return failure(500, f"the daemon failed unexpectedly ({error!r}); see its log")
