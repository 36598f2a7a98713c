"""Each service's last good set, on disk, for a start while its source is down."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from lbctl import files
from lbctl.config.service import Backend
from lbctl.discovery.found import Found

VERSION = 1

log = logging.getLogger("lbctl")


def load(directory: Path) -> dict[str, Found]:
    sets = {}
    for path in directory.glob("*.json"):
        try:
            sets[path.stem] = _found(path.read_bytes())
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            log.warning("%s cannot be read (%s); its backends are found afresh", path, cause)
    return sets


def save(directory: Path, sets: Mapping[str, Found | None]) -> None:
    for name, found in sets.items():
        path = directory / f"{name}.json"
        if found is None:
            path.unlink(missing_ok=True)
            continue
        backends = [{key: getattr(b, key) for key in b.model_fields_set} for b in found.backends]
        directory.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"version": VERSION, "backends": backends}, default=str)
        files.write(path, content.encode())


def _found(content: bytes) -> Found:
    stored = json.loads(content)
    if stored["version"] != VERSION:
        raise ValueError(f"it has version {stored['version']}, and this release reads {VERSION}")
    return Found.of(
        {b.address: b for b in map(Backend.model_validate, stored["backends"])}.values()
    )
