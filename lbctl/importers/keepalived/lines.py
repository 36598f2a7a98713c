"""A file's lines without comments, with continued lines joined."""

import re
from collections.abc import Iterator
from dataclasses import replace

from lbctl.importers import source
from lbctl.importers.notes import Line

_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|\\.|[#!].*')


def logical_lines(path: str) -> Iterator[Line]:
    """The lines of a definition stay apart, by "\\n"."""
    held: Line | None = None
    for line in source.read_lines(path):
        text = _PIECE.sub(_uncomment, line.text).strip()
        if held:
            joint = "\n" if re.match(r"(@\S+\s+)?\$\w+=", held.text) else " "
            line, text = held, held.text + joint + text
        line = source.require_short(replace(line, text=text.removesuffix("\\").strip()))
        held = line if text.endswith("\\") else None
        if line.text and not held:
            yield source.require_decoded(line)
    if held and held.text:
        yield source.require_decoded(held)


def _uncomment(piece: re.Match[str]) -> str:
    text = piece[0]
    if text[0] in "#!":
        return ""
    return text[1] if text in ("\\#", "\\!") else text
