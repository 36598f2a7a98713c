"""The status page: its files, and the JSON that it polls. Nothing here changes anything."""

import asyncio
import gzip
import json
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib import resources
from typing import Generic, TypeVar

from aiohttp import web

from lbctl.api import types
from lbctl.server.snapshot import Snapshot
from lbctl.server.status import Report

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{n}.js": (f"{n}.js", "text/javascript") for n in ("main", "panels", "parts")},
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_REST_SECONDS = (0.9, 15.0)
_REST_FACTOR = 20

T = TypeVar("T")


class _Shared(Generic[T]):
    """One result for all viewers. The longer it takes to make, the longer it is used."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self._task: asyncio.Task[T] | None = None
        self._expiry = 0.0

    async def get(self) -> T:
        if not self._task or (self._task.done() and time.monotonic() >= self._expiry):
            self._task = asyncio.create_task(self._renew())
        return await asyncio.shield(self._task)

    async def _renew(self) -> T:
        began, (least, most) = time.monotonic(), _REST_SECONDS
        try:
            return await self._make()
        finally:
            now = time.monotonic()
            self._expiry = now + min(max(least, _REST_FACTOR * (now - began)), most)


@dataclass(frozen=True)
class _Moment:
    snapshot: Snapshot
    time: float
    overview: bytes
    details: dict[str, bytes] = field(default_factory=dict)


class Page:
    def __init__(self, report: Callable[[], Awaitable[Report]]) -> None:
        self._report = report
        self._moment = _Shared(self._look)
        self._detailing = asyncio.Lock()

    def add_to(self, application: web.Application) -> None:
        for path, (name, media) in _FILES.items():
            application.router.add_get(path, _serving_file(name, media))
        application.router.add_get("/page/overview.json", self._overview)
        application.router.add_get("/page/service.json", self._service)

    async def _overview(self, request: web.Request) -> web.Response:
        return _respond(request, (await self._moment.get()).overview)

    async def _service(self, request: web.Request) -> web.Response:
        moment, name = await self._moment.get(), request.query.get("name", "")
        if name not in moment.snapshot.config.services:
            return web.json_response({"error": "no such service"}, status=404, headers=_HEADERS)
        async with self._detailing:
            if name not in moment.details:
                moment.details[name] = await asyncio.to_thread(_detail, moment, name)
        return _respond(request, moment.details[name])

    async def _look(self) -> _Moment:
        status, snapshot, fleet = await self._report()
        overview = await asyncio.to_thread(_summary, snapshot, status, fleet)
        return _Moment(snapshot, status["time"], overview)


def _summary(snapshot: Snapshot, status: types.Status, fleet: types.FleetStatus | None) -> bytes:
    """With no backends or digests, so that its size does not grow in an outage."""
    services = [
        {**service, "backends": [], "troubled": sum(map(_troubled, service["backends"]))}
        for service in snapshot.services(brief=True)
    ]
    brief: dict[str, object] = {"enabled": False}
    if fleet:
        balancers = [
            {**each, "differences": {}, "differing": len(each["differences"])}
            for each in fleet["balancers"]
        ]
        brief = {**fleet, "tables": {}, "balancers": balancers}
    return _pack({**status, "host": socket.gethostname(), "services": services, "fleet": brief})


def _troubled(backend: types.BackendStatus) -> bool:
    return backend["health"] == "down" or bool(backend["next_hop"]["problem"])


def _detail(moment: _Moment, name: str) -> bytes:
    source = moment.snapshot.config.services[name].discover
    extra = {"time": moment.time, "source": source and str(source)}
    return _pack({**moment.snapshot.service(name), **extra})


def _pack(answer: object) -> bytes:
    return gzip.compress(json.dumps(answer, separators=(",", ":")).encode(), compresslevel=1)


def _respond(request: web.Request, packed: bytes) -> web.Response:
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers = packed, {**_HEADERS, "Content-Encoding": "gzip"}
    else:
        body, headers = gzip.decompress(packed), _HEADERS
    return web.Response(body=body, content_type="application/json", headers=headers)


def _serving_file(name: str, media: str) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Read now, so that an upgrade on disk cannot give this daemon the next one's page."""
    content = resources.files("lbctl.server").joinpath("static", name).read_bytes()

    async def serve(_: web.Request) -> web.Response:
        return web.Response(body=content, content_type=media, charset="utf-8", headers=_HEADERS)

    return serve
