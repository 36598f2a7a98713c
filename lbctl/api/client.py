"""A client for the daemon's API.

It speaks HTTP/1.0 by hand, because importing http.client would double a command's start-up time.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator

from lbctl import places
from lbctl.errors import LbctlError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader
    from typing import Any

    from lbctl.api import types

_UNRESERVED = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.:")


class NoDaemon(LbctlError):
    """Nothing listens on the socket."""


class Client:
    """Every method raises LbctlError, with the daemon's own words if it refused."""

    def __init__(
        self,
        path: str | os.PathLike[str] = f"{places.RUN_DIR}/{places.SOCKET_NAME}",
        timeout: float = 10,
    ) -> None:
        """`timeout` is for questions. A change may take twelve times as long."""
        self.path, self.timeout = os.fspath(path), timeout

    def status(self, brief: bool = False) -> types.Status:
        """`brief` leaves out the backends that are serving with no problem."""
        result: types.Status = self._call("GET", "status", brief=brief)
        return result

    def services(self) -> list[types.ServiceStatus]:
        result: list[types.ServiceStatus] = self._call("GET", "services")
        return result

    def service(self, name: str) -> types.ServiceStatus:
        result: types.ServiceStatus = self._call("GET", _path(name))
        return result

    def explain(self, protocol: str, client: str, vip: str) -> types.Explanation:
        flow = {"protocol": protocol, "client": client, "vip": vip}
        result: types.Explanation = self._call("GET", "explain", None, **flow)
        return result

    def bgp(self) -> types.BgpStatus:
        result: types.BgpStatus = self._call("GET", "bgp")
        return result

    def open_flows(self, service: str, address: str) -> int:
        """In a fleet, on all its balancers. It raises rather than give too few."""
        if doubt := (count := self.count_flows(service, address)).get("incomplete"):
            raise LbctlError(f"the fleet's flows cannot be counted: {doubt}")
        return count["flows"]

    def count_flows(self, service: str, address: str) -> types.OpenFlows:
        result: types.OpenFlows = self._call("GET", _path(service, address) + "/flows")
        return result

    def fleet(self) -> types.FleetStatus:
        result: types.FleetStatus = self._call("GET", "fleet")
        return result

    def fleet_history(self) -> list[types.FleetRevision]:
        result: list[types.FleetRevision] = self._call("GET", "fleet/history")
        return result

    def export_services(self, revision: int | None = None) -> types.FleetExport:
        result: types.FleetExport = self._call("GET", "fleet/export", revision=revision)
        return result

    def roll_back(
        self, revision: int | None = None, force: bool = False, dry_run: bool = False
    ) -> types.Outcome:
        return self._change(
            "POST", "fleet/rollback", revision=revision, force=force, dry_run=dry_run
        )

    def push_services(self) -> types.Outcome:
        return self._change("POST", "fleet/push")

    def leave_fleet(self) -> types.Outcome:
        return self._change("POST", "fleet/leave")

    def reload(self, force: bool = False, dry_run: bool = False) -> types.Outcome:
        return self._change("POST", "reload", force=force, dry_run=dry_run)

    def apply(
        self, text: str, source: str = "request", force: bool = False, dry_run: bool = False
    ) -> types.Outcome:
        return self._change("POST", "apply", text=text, source=source, force=force, dry_run=dry_run)

    def add_service(self, name: str, /, force: bool = False, **values: object) -> types.Outcome:
        return self._change("POST", _path(name), values=values, force=force)

    def set_service(self, name: str, /, force: bool = False, **values: object) -> types.Outcome:
        return self._change("PATCH", _path(name), values=values, force=force)

    def remove_service(self, name: str, force: bool = False) -> types.Outcome:
        return self._change("DELETE", _path(name), force=force)

    def add_backend(self, service: str, address: str, /, **values: object) -> types.Outcome:
        return self._change("POST", _path(service, address), values=values)

    def set_backend(self, service: str, address: str, /, **values: object) -> types.Outcome:
        return self._change("PATCH", _path(service, address), values=values)

    def remove_backend(self, service: str, address: str, force: bool = False) -> types.Outcome:
        return self._change("DELETE", _path(service, address), force=force)

    def drain_node(self, force: bool = False) -> types.BgpStatus:
        result: types.BgpStatus = self._call("POST", "node/drain", {"force": force})
        return result

    def resume_node(self) -> types.BgpStatus:
        result: types.BgpStatus = self._call("POST", "node/resume")
        return result

    def flows(self, **filters: object) -> Iterator[types.FlowRow]:
        """Filters: service, backend, client, vip, port, protocol, limit."""
        return map(json.loads, self.stream("flows", **filters))

    def events(self) -> Iterator[types.Event]:
        """Subscribes at once, and then yields each event as it happens."""
        return map(json.loads, self.stream("events"))

    def stream(self, path: str, /, **query: object) -> BufferedReader:
        return self._open("GET", path, None, query, None)

    def _change(self, method: str, path: str, /, **request: object) -> types.Outcome:
        result: types.Outcome = self._call(method, path, request)
        return result

    def _call(self, method: str, path: str, request: object = None, /, **query: object) -> Any:
        timeout = self.timeout * (1 if method == "GET" else 12)
        with self._open(method, path, request, query, timeout) as body:
            try:
                return json.load(body)
            except (OSError, ValueError):
                raise LbctlError("the daemon ended in mid-answer; see its log") from None

    def _open(
        self, method: str, path: str, request: object, query: dict[str, Any], timeout: float | None
    ) -> BufferedReader:
        content = b"" if request is None else json.dumps(request, default=str).encode()
        pairs = [f"{key}={_quote(value)}" for key, value in query.items() if value is not None]
        head = (
            f"{method} /v1/{path}?{'&'.join(pairs)} HTTP/1.0\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout or self.timeout)
            try:
                connection.connect(self.path)
                connection.sendall(head.encode() + content)
                body = connection.makefile("rb")
                status = body.readline().split()
                while body.readline().strip():
                    pass
            except OSError as error:
                raise self._unreachable(error) from None
            connection.settimeout(timeout)
        if status[1:2] == [b"200"]:
            return body
        with body:
            if not status:
                raise LbctlError("the daemon ended before it answered; see its log")
            raise LbctlError(json.load(body)["error"])

    def _unreachable(self, error: OSError) -> LbctlError:
        if isinstance(error, PermissionError):
            return LbctlError(f"not permitted to use {self.path}; use sudo, or join node.api_group")
        if isinstance(error, TimeoutError):
            return LbctlError(f"the daemon at {self.path} does not answer; see its log")
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return NoDaemon(f"no daemon is running at {self.path}; start one with: lbctl run")
        return LbctlError(f"cannot talk to the daemon at {self.path}: {error.strerror or error}")


def _quote(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    encoded = text.encode(errors="replace")
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in encoded)


def _path(service: str, *address: str) -> str:
    if not all((service, *address)):  # as from an unset shell variable
        raise LbctlError("the service's name or the backend's address is empty")
    return "services/" + "/backends/".join(map(_quote, (service, *address)))
