"""What the daemon remembers across restarts: the node's drain, and each service's health and
past tables.

A file for each service keeps a write small however large the configuration is.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lbctl import files
from lbctl.addresses import Address, parse_address
from lbctl.decide.health import Standing
from lbctl.decide.membership import GoodSet
from lbctl.errors import LbctlError
from lbctl.placement.history import History

VERSION = 1
_STORED_FIELDS = ("health", "since", "reason", "flaps", "recovered", "fell")

log = logging.getLogger("lbctl")


class Memory(NamedTuple):
    standings: Mapping[Address, Standing]
    good: GoodSet
    history: History | None = None


class Store:
    def __init__(self, state_dir: str, interface: str) -> None:
        self._directory = Path(state_dir, interface)
        self._services = self._directory / "services"
        self._node = self._directory / "node.json"

    def load_drained(self) -> bool:
        try:
            return bool(_read(self._node)["drained"])
        except FileNotFoundError:
            return False
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LbctlError(
                f"{self._node} cannot be read ({error}); delete it to start undrained"
            ) from None

    def save_drained(self, drained: bool) -> None:
        self._write(self._node, {"drained": drained}, durable=True)

    def load_services(self) -> dict[str, Memory]:
        memories = {}
        for path in self._services.glob("*.json"):
            try:
                memories[path.stem] = _memory(_read(path))
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                log.warning("%s cannot be read (%s); its backends are checked afresh", path, error)
        return memories

    def save_services(self, memories: Mapping[str, Memory | None]) -> None:
        """Not synced: this is for a daemon's death, and after a power cut checks begin again."""
        for name, memory in memories.items():
            path = self._services / f"{name}.json"
            if memory is None:
                path.unlink(missing_ok=True)
                continue
            standings = {
                str(address): {field: getattr(standing, field) for field in _STORED_FIELDS}
                for address, standing in memory.standings.items()
            }
            good = {str(address): since for address, since in memory.good.items()}
            history = memory.history and memory.history.to_json()
            self._write(
                path, {"backends": standings, "good": good, "history": history}, durable=False
            )

    def erase(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _write(self, path: Path, content: dict[str, object], durable: bool) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LbctlError(f"cannot create {path.parent}: {error.strerror}") from None
        files.write(path, json.dumps({"version": VERSION, **content}).encode(), durable)


def _read(path: Path) -> dict[str, object]:
    content: dict[str, object] = json.loads(path.read_bytes())
    if content["version"] != VERSION:
        raise ValueError(f"it has version {content['version']}, and this release reads {VERSION}")
    return content


def _memory(content: dict[str, object]) -> Memory:
    backends, good = content["backends"], content["good"]
    if not isinstance(backends, dict) or not isinstance(good, dict):
        raise ValueError("it is damaged")
    return Memory(
        {parse_address(address): Standing(**fields) for address, fields in backends.items()},
        {parse_address(address): float(since) for address, since in good.items()},
        History.from_json(content["history"]) if content.get("history") else None,
    )
