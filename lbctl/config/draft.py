"""A configuration's text while it is being edited, with its comments and layout kept.

tomlkit needs seconds for a large file, so the text is cut into blocks at its table headers, and
only the blocks that change are parsed. `Draft.finish` parses each of those again, and refuses an
edit that has changed anything but services, however it was spelled.
"""

import re
import secrets
import tomllib
from collections.abc import Container, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from lbctl.config import outline, schema
from lbctl.config.schema import Config
from lbctl.config.text import parse_toml
from lbctl.errors import LbctlError

Table = MutableMapping[str, Any]

_LONG_LIST = re.compile(
    r"^(?P<start>[ \t]*(?P<key>[\w-]+)[ \t]*=[ \t]*)"
    r'(?P<list>\[(?:\s*+(?:"[^"\\\n]*+"|,|#.*+)){1000,}+\s*+\])',
    re.MULTILINE,
)


@dataclass(eq=False)
class _Block:
    """Neighbouring tables whose headers begin with the same two keys."""

    header: tuple[str, ...]  # those keys; none at the top of the file
    text: str
    services: list[str] = field(default_factory=list)  # that it defines
    document: Any = None  # tomlkit's, while several services in it are being edited

    @property
    def owner(self) -> str | None:
        """The service, if the block is one service's own tables."""
        return self.header[1] if self.header[:1] == ("service",) and self.header[1:] else None


class Draft:
    def __init__(self, text: str, config: Config) -> None:
        """`config` is what `text` means."""
        self._config = config
        self._blocks: list[_Block] = []
        self._homes: dict[str, _Block] = {}  # by service
        self._changed: set[str] = set()
        self._before: dict[_Block, str] = {}  # the text of each block that has changed
        for block in _cut(text):
            if home := self._homes.get(block.owner or ""):
                self._join(home, block)
                continue
            self._blocks.append(block)
            if block.owner:
                block.services = [block.owner]
            elif block.header in ((), ("service",)):  # by dotted keys, or as inline tables
                block.services = list(tomllib.loads(block.text).get("service", ()))
            for name in block.services:
                if earlier := self._homes.get(name):
                    self._join(block, earlier)
                self._homes[name] = block

    @contextmanager
    def service(self, name: str, keys: Container[str]) -> Iterator[Table]:
        """For reading and changing `keys`. The table's other values may be stand-ins."""
        block = self._change(name)
        if not block.owner:
            yield _shared_services(block)[name]
            return
        text, lists = _set_lists_aside(block.text, keys)
        document: Any = tomlkit.parse(text)
        yield document["service"][name]
        block.text = tomlkit.dumps(document)
        for stand_in, original in lists.items():
            block.text = block.text.replace(stand_in, original)

    def is_replaceable(self, name: str) -> bool:
        """Whether `put_service` would lose no comment of the service, and disturb no other."""
        block = self._homes.get(name)
        return not block or (block.owner == name and "#" not in block.text)

    def put_service(self, name: str, text: str) -> None:
        """Adds a service, or replaces one that is replaceable. `text` is its whole table."""
        top, text = self._blocks[0], text.strip("\n") + "\n"
        if name in self._homes:
            self._change(name).text = text + "\n"
        elif self._is_inline:
            self._homes[name] = top
            top.services.append(name)
            _shared_services(self._change(name))[name] = tomllib.loads(text)["service"][name]
        else:
            last = self._blocks[-1]
            if last.document is None:
                last.text = last.text.rstrip("\n") + "\n\n"
            self._blocks.append(block := _Block(("service", name), "", [name]))
            self._homes[name] = block
            self._change(name).text = text

    def remove_service(self, name: str) -> None:
        block = self._change(name)
        block.services.remove(name)
        del self._homes[name]
        if block.owner:
            block.text = _closing_comments(block.text)
        else:
            del _shared_services(block)[name]

    def text_of(self, name: str) -> str | None:
        """None if the service shares its block."""
        return self._homes[name].text if self._homes[name].owner else None

    @property
    def text(self) -> str:
        for block in self._before:
            if block.document is not None:
                block.text, block.document = tomlkit.dumps(block.document), None
                block.text = block.text.removesuffix("\n") + "\n"
        return "".join(block.text for block in self._blocks)

    def is_changed(self, name: str) -> bool:
        return name in self._changed

    def finish(self, source: str) -> tuple[str, Config]:
        """The new text and what it means. Raises LbctlError if that is not valid."""
        text, tables = self.text, {}
        for block, before in self._before.items():
            if block.owner and block.services:
                tables[block.owner] = service_table(block.owner, block.text, source)
                continue
            data = parse_toml(block.text, source)
            tables |= data.pop("service", {})
            rest = {} if block.owner else tomllib.loads(before)
            if data != {key: value for key, value in rest.items() if key != "service"}:
                raise LbctlError(f"{source}: the edit would change more than services")
        services = {
            name: tables[name] if name in self._changed else self._config.services[name]
            for block in self._blocks
            for name in block.services
        }
        return text, schema.with_services(self._config, services, source)

    @cached_property
    def _is_inline(self) -> bool:
        """Whether the file has `service = { ... }`, to which no header may add."""
        return isinstance(tomlkit.parse(self._blocks[0].text).get("service"), InlineTable)

    def _change(self, name: str) -> _Block:
        block = self._homes[name]
        self._changed.add(name)
        self._before.setdefault(block, block.text)
        return block

    @staticmethod
    def _join(home: _Block, stray: _Block) -> None:
        """Brings together the tables of a service that stand apart in the file."""
        home.text = home.text.rstrip("\n") + "\n" + stray.text.rstrip("\n") + "\n\n"
        stray.text, stray.services = "", []


def service_table(name: str, text: str, source: str) -> object:
    """The keys in a text that is one service's tables, and so means the same wherever it is put."""
    data = parse_toml(text, f"{source}: service {name!r}")
    services = data.pop("service", None)
    foreign = (block for block in _cut(text) if block.owner != name)
    if (
        data
        or not isinstance(services, dict)
        or services.keys() != {name}
        or any(block.header or tomllib.loads(block.text) for block in foreign)
    ):
        raise LbctlError(f"{source}: the text of service {name!r} is not just its table")
    return services[name]


def _shared_services(block: _Block) -> Any:
    if block.document is None:
        block.document = tomlkit.parse(block.text)
    return block.document["service"]


def _set_lists_aside(text: str, needed: Container[str]) -> tuple[str, dict[str, str]]:
    """Long lists of strings, which tomlkit would take seconds over, give way to stand-ins."""
    lists: dict[str, str] = {}

    def set_aside(found: re.Match[str]) -> str:
        if found["key"] in needed:
            return found[0]
        lists[stand_in := f'"{secrets.token_hex(16)}"'] = found["list"]
        return found["start"] + stand_in

    return _LONG_LIST.sub(set_aside, text), lists


def _closing_comments(text: str) -> str:
    """Comments that stand apart after a table are about what follows, or about the file."""
    statements = outline.outline(text).rstrip().count("\n") + 1
    rest = "\n".join(text.split("\n")[statements:])
    return ("\n" + rest).partition("\n\n")[2].lstrip("\n")


def _cut(text: str) -> list[_Block]:
    """Comment lines straight above a header go with it."""
    bare = outline.outline_again(text)
    lines, bare_lines = text.split("\n"), bare.split("\n")
    starts: list[tuple[int, tuple[str, ...]]] = [(0, ())]
    for start in outline.header_lines(bare):
        if (header := _first_keys(lines[start].strip())) != starts[-1][1]:
            while start and not bare_lines[start - 1].strip() and lines[start - 1].strip():
                start -= 1
            starts.append((start, header))
    blocks = [
        _Block(header, "\n".join([*lines[start:end], ""]))
        for (start, header), (end, _) in pairwise([*starts, (len(lines), ())])
    ]
    blocks[-1].text = blocks[-1].text.removesuffix("\n")
    return blocks


@lru_cache(maxsize=2 * schema.MAX_SERVICES)
def _first_keys(header: str) -> tuple[str, ...]:
    """As the parser reads them, whatever their quotes and escapes."""
    ((first, rest),) = tomllib.loads(header).items()
    return (first, *rest) if isinstance(rest, dict) else (first,)
