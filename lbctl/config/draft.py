"""A configuration's text while it is being edited, with its comments and layout kept.

tomlkit needs seconds for a large file, so the text is cut at its table headers and only the
services that change are parsed. A file that cannot be cut safely is edited whole.
"""

import re
import secrets
import tomllib
from collections.abc import Container, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tomlkit

from lbctl.config import schema
from lbctl.config.schema import Config
from lbctl.config.text import parse_toml

Table = MutableMapping[str, Any]

_KEY = r"""(?:[\w-]+|"[^"\\\n]*"|'[^'\n]*')"""
_HEADER = re.compile(rf"\n[ \t]*\[\[?[ \t]*({_KEY})(?:[ \t]*\.[ \t]*({_KEY}))?")
_LONG_LIST = re.compile(
    r"^(?P<start>[ \t]*(?P<key>[\w-]+)[ \t]*=[ \t]*)"
    r'(?P<list>\[(?:\s*+(?:"[^"\\\n]*+"|,|#.*+)){1000,}+\s*+\])',
    re.MULTILINE,
)


@dataclass
class _Block:
    service: str | None
    text: str


class Draft:
    def __init__(self, text: str, config: Config) -> None:
        self._config = config
        self._changed: set[str] = set()
        self._blocks = _cut(text)
        owners = [block.service for block in self._blocks if block.service]
        self._whole = '"""' in text or "'''" in text or sorted(owners) != sorted(config.services)
        if self._whole:
            self._blocks = [_Block(None, text)]
        self._by_service = {block.service: block for block in self._blocks}

    @contextmanager
    def service(self, name: str, keys: Container[str]) -> Iterator[Table]:
        """For reading and changing `keys`. The table's other values may be stand-ins."""
        with self._document(name, keys) as document:
            yield document["service"][name]

    def has_comments(self, name: str) -> bool:
        return self._whole or "#" in self._by_service[name].text

    def put_service(self, name: str, text: str) -> None:
        """Adds a service, or replaces one without comments. `text` is its whole table."""
        self._changed.add(name)
        if self._whole:
            with self._document(name) as document:
                services = document.setdefault("service", tomlkit.table(is_super_table=True))
                services[name] = tomlkit.parse(text).unwrap()["service"][name]
        elif name in self._by_service:
            self._by_service[name].text = text.strip("\n") + "\n\n"
        else:
            self._blocks[-1].text = self._blocks[-1].text.rstrip("\n") + "\n\n"
            self._by_service[name] = _Block(name, text.strip("\n") + "\n")
            self._blocks.append(self._by_service[name])

    def remove_service(self, name: str) -> None:
        self._changed.add(name)
        if not self._whole:
            _empty(self._by_service.pop(name))
            return
        # tomlkit takes the next table's comments along, so it is used only where cutting fails.
        whole, blocks = self._blocks[0], _cut(self._blocks[0].text)
        expected = tomllib.loads(whole.text)
        del expected["service"][name]
        for block in blocks:
            if block.service == name:
                _empty(block)
        with suppress(ValueError):
            if {
                "service": {},
                **tomllib.loads(rest := "".join(b.text for b in blocks)),
            } == expected:
                whole.text = rest
                return
        with self._document(name) as document:
            del document["service"][name]

    def text_of(self, name: str) -> str | None:
        return None if self._whole else self._by_service[name].text

    @property
    def text(self) -> str:
        return "".join(block.text for block in self._blocks)

    def is_changed(self, name: str) -> bool:
        return name in self._changed

    def finish(self, source: str) -> tuple[str, Config]:
        """The new text and what it means. Raises ConfigError if that is not valid."""
        text, config = self.text, self._config
        if self._whole:
            tables = parse_toml(text, source).get("service", {})
            return text, schema.with_services(config, tables, source)
        services: dict[str, object] = {}
        for block in self._blocks:
            if block.service in self._changed:
                services.update(tomllib.loads(block.text)["service"])
            elif block.service:
                services[block.service] = config.services[block.service]
        return text, schema.with_services(config, services, source)

    @contextmanager
    def _document(self, name: str, keys: Container[str] = ()) -> Iterator[Any]:
        block = self._by_service[None if self._whole else name]
        text, lists = (block.text, {}) if self._whole else _set_lists_aside(block.text, keys)
        document = tomlkit.parse(text)
        yield document
        block.text = tomlkit.dumps(document)
        for stand_in, original in lists.items():
            block.text = block.text.replace(stand_in, original)
        self._changed.add(name)


def _set_lists_aside(text: str, needed: Container[str]) -> tuple[str, dict[str, str]]:
    """Long lists of strings, which tomlkit would take seconds over, give way to stand-ins."""
    lists: dict[str, str] = {}

    def set_aside(found: re.Match[str]) -> str:
        if found["key"] in needed:
            return found[0]
        lists[stand_in := f'"{secrets.token_hex(16)}"'] = found["list"]
        return found["start"] + stand_in

    return _LONG_LIST.sub(set_aside, text), lists


def _empty(block: _Block) -> None:
    """Comments that stand apart after a table are about what follows, or about the file."""
    tail = re.search(r"\n\n((?:[ \t]*#.*\n+)+)\Z", block.text)
    block.service, block.text = None, tail[1] if tail else ""


def _cut(text: str) -> list[_Block]:
    """Comment lines straight above a header go with it."""
    starts: list[tuple[int, str | None]] = [(0, None)]
    for header in _HEADER.finditer("\n" + text):
        first, second = (key and key.strip("\"'") for key in header.groups())
        service = second if first == "service" else None
        if service != starts[-1][1]:
            start = header.start()
            while start > starts[-1][0]:
                previous = text.rfind("\n", 0, start - 1) + 1
                if not text[previous:start].lstrip(" \t").startswith("#"):
                    break
                start = previous
            starts.append((start, service))
    ends = [*starts, (len(text), None)]
    return [_Block(service, text[start:end]) for (start, service), (end, _) in pairwise(ends)]
