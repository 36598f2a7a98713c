"""Who is in the fleet, by what each balancer says of itself."""

import re
from collections.abc import Collection
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lbctl.config.fleet import NAME_PATTERN
from lbctl.fleet import keys
from lbctl.fleet.mirror import Mirror
from lbctl.fleet.revisions import Moment, Number, Words

ABOUT = "about"
MAX_MEMBERS = 1000

M = TypeVar("M", bound=BaseModel)


class About(BaseModel, frozen=True):
    """Fields may be added, with defaults. A reader passes over those that it does not know."""

    identity: Words  # of the machine, to tell a restart from another balancer with the same name
    release: Words
    started: Moment
    revision: Number
    digest: Words
    hash_seed: int
    bgp: Words  # off, down, withdrawn or announcing
    drained: bool
    leaving: bool = False  # it is about to drain, if another stays
    blind: bool  # it cannot reach backends that the others can
    obstacle: Words | None  # why it attracts no traffic
    trouble: Words | None  # why it does not run the fleet's revision
    words: tuple[Words, ...] = ()  # see vocabulary.added


def one_line(message: str | None) -> str | None:
    """Fit to be a field of the type Words."""
    first = message and message.partition("\n")[0][:500]
    return first and "".join(each if each.isprintable() else "?" for each in first)


class Roster:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self.members: dict[str, About] = {}
        mirror.listeners.append(self._notice)

    def read(self, name: str, topic: str, kind: type[M]) -> M | None:
        """A key without a lease is no sign of life, and one that is damaged says nothing."""
        entry = self._mirror.entries.get(keys.of_node(name, topic))
        try:
            return kind.model_validate_json(entry.value) if entry and entry.lease else None
        except ValidationError:
            return None

    def _notice(self, changed: Collection[str]) -> None:
        for name, topic in map(keys.node_and_topic, changed):
            if topic == ABOUT and re.fullmatch(NAME_PATTERN, name):
                if not (about := self.read(name, ABOUT, About)):
                    self.members.pop(name, None)
                elif name in self.members or len(self.members) < MAX_MEMBERS:
                    self.members[name] = about
