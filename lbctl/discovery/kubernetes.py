"""Backends from the EndpointSlices of one Kubernetes Service: list, then watch.

The one request is made here, since kubernetes_asyncio's client follows redirects, reads answers
without a limit, and trusts other authorities from one Python to the next.
"""

import asyncio
import contextlib
import json
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from http import HTTPStatus
from typing import Any

import aiohttp

from lbctl import __version__
from lbctl.addresses import Address, parse_address
from lbctl.config.discovery import KubernetesSource
from lbctl.discovery import kubeconfig
from lbctl.discovery.found import Answer, Hear
from lbctl.errors import LbctlError
from lbctl.lines import lines, whole
from lbctl.printable import printable

_WATCH_SECONDS = (45, 60)  # the server ends each watch, so a silent partition is noticed
_PATIENCE_SECONDS = 15
_RETRY_SECONDS = (0.25, 10.0)
_RELIST_SECONDS = 600  # a cluster restored from a backup may never reach our version
_MAX_BYTES = 16 << 20
_VERSIONS = {"IPv4": 4, "IPv6": 6}

log = logging.getLogger("lbctl")


class _Expired(Exception):
    """The server no longer has the changes since our version."""


def endpoints(piece: Mapping[str, Any]) -> Iterator[tuple[Address, bool]]:
    """A slice's backends, and whether each drains. The defaults are the API's."""
    for endpoint in piece.get("endpoints") or ():
        given = endpoint.get("conditions") or {}
        draining = given.get("terminating") is True
        if given.get("serving" if draining else "ready") is not False:
            with contextlib.suppress(ValueError):  # older servers accept such as 010.0.0.1
                yield parse_address(endpoint["addresses"][0]), draining


class Watcher:
    def __init__(self, source: KubernetesSource, hear: Hear) -> None:
        self._source, self._hear = source, hear
        self._slices: dict[str, list[tuple[Address, bool]]] = {}
        self._version: str | None = None
        self._listed_at = 0.0

    async def run(self) -> None:
        shortest, longest = _RETRY_SECONDS
        pause = shortest
        while True:
            began = time.monotonic()
            if problem := await self._attempt():
                self._hear(Answer(problem=problem))
            pause = shortest if time.monotonic() - began > longest else min(2 * pause, longest)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _attempt(self) -> str | None:
        """Follows one watch to its end. Returns what went wrong."""
        try:
            access = await asyncio.to_thread(kubeconfig.load, self._source.context)
            try:
                await self._follow(access)
            except _Expired:
                log.info("the watch of %s has expired; listing it again", self._source)
                self._version = None
                await self._follow(access)
        except (aiohttp.ClientError, OSError) as error:
            return f"cannot reach {access.server}: {_cause(error)}"
        except LbctlError as error:
            self._version = None
            return str(error)
        except (_Expired, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._version = None
            return f"{access.server} does not answer as an API server does"
        return None

    async def _follow(self, access: kubeconfig.Access) -> None:
        if not self._version or time.monotonic() - self._listed_at > _RELIST_SECONDS:
            await self._list(access)
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "1", "allowWatchBookmarks": "true", "resourceVersion": str(self._version)}
        async with self._get(access, query | {"timeoutSeconds": str(seconds)}, seconds) as body:
            self._report()
            async for line in lines(body, _MAX_BYTES, _too_long):
                self._take(json.loads(line))
                await asyncio.sleep(0)  # a backlog of events must not hold up probes

    async def _list(self, access: kubeconfig.Access) -> None:
        async with self._get(access, {}) as body:
            listing = json.loads(await whole(body, _MAX_BYTES, _too_long))
        self._slices = {p["metadata"]["name"]: self._wanted(p) for p in listing["items"] or ()}
        self._version, self._listed_at = listing["metadata"]["resourceVersion"], time.monotonic()
        self._report()

    def _take(self, event: Mapping[str, Any]) -> None:
        kind, piece = event["type"], event["object"]
        if kind == "ERROR":
            raise _refusal(piece["code"], piece)
        self._version = piece["metadata"]["resourceVersion"]
        if kind == "BOOKMARK":
            return
        if kind == "DELETED":
            self._slices.pop(piece["metadata"]["name"], None)
        else:
            self._slices[piece["metadata"]["name"]] = self._wanted(piece)
        self._report()

    def _wanted(self, piece: Mapping[str, Any]) -> list[tuple[Address, bool]]:
        wanted = _VERSIONS.get(piece["addressType"]) in self._source.versions
        return list(endpoints(piece)) if wanted else []

    def _report(self) -> None:
        """An address can be in two slices for a while. It serves if either says so."""
        addresses: dict[Address, bool] = {}
        for piece in self._slices.values():
            for address, draining in piece:
                addresses[address] = draining and addresses.get(address, True)
        self._hear(Answer(addresses))

    @contextlib.asynccontextmanager
    async def _get(
        self, access: kubeconfig.Access, query: dict[str, str], seconds: float = 0
    ) -> AsyncIterator[aiohttp.StreamReader]:
        namespace, name = self._source.kubernetes.split("/")
        headers = {"Accept": "application/json", "User-Agent": f"lbctl/{__version__}"}
        if access.authorization:
            headers["Authorization"] = access.authorization
        async with aiohttp.request(
            "GET",
            f"{access.server}/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
            params={"labelSelector": f"kubernetes.io/service-name={name}", **query},
            headers=headers,
            proxy=access.proxy,
            ssl=access.tls,
            server_hostname=access.tls_name,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds + _PATIENCE_SECONDS, connect=5),
        ) as response:
            if response.status != HTTPStatus.OK:
                is_json = response.content_type == "application/json"
                status = (
                    json.loads(await whole(response.content, _MAX_BYTES, _too_long))
                    if is_json
                    else {}
                )
                raise _refusal(response.status, status)
            yield response.content


def _refusal(code: int, status: Mapping[str, Any]) -> Exception:
    if code == HTTPStatus.GONE:
        return _Expired()
    message = printable(str(status.get("message", "no reason given")), 300)
    return LbctlError(f"the API server answers {int(code)}: {message}")


def _cause(error: Exception) -> str:
    """Not every error's own text will do: some quote the request, with its token."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted ({reason})"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return "the connection broke"


def _too_long() -> LbctlError:
    return LbctlError(f"the answer is larger than the limit of {_MAX_BYTES >> 20} MiB")
