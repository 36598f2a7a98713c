"""What an attached agent was told and what it changed, kept in a pinned map beside its program."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lbctl.errors import LbctlError
from lbctl.kernel.bpf import Map, MapType, Shape

VERSION = 1
ROLE = "agent"
_KEY = bytes(4)


@dataclass
class Record:
    interface: str
    vips: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    mtu: int = 0  # the most that a client's packet may be
    added_vips: list[str] = field(default_factory=list)  # those that were not on the host before
    former_sysctls: dict[str, str] = field(default_factory=dict)
    made_qdisc: bool = False
    native_refusal: str | None = None

    def save(self, directory: Path) -> None:
        content = json.dumps({"version": VERSION, **asdict(self)}).encode()
        holder = Map.create("record", Shape(MapType.ARRAY, len(_KEY), len(content), 1))
        holder.put(_KEY, content)
        holder.pin(directory / "record")


def load(directory: Path) -> Record | None:
    if (holder := Map.pinned(directory / "record")) is None:
        return None
    fields = json.loads(holder.get(_KEY))
    if fields.pop("version") != VERSION:
        raise LbctlError(f"the agent in {directory} is from a newer release; upgrade lbctl")
    return Record(**fields)


def load_all(pin_dir: str) -> dict[Path, Record]:
    found = {directory: load(directory) for directory in sorted(Path(pin_dir, ROLE).glob("*"))}
    return {directory: record for directory, record in found.items() if record}
