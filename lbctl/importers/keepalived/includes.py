"""The files that an `include` names."""

import glob
import os.path
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lbctl.importers.notes import Line

MAX_FILES = 10_000
MAX_ALTERNATIVES = 256
MAX_PARTS = 64


def alternatives(pattern: str, line: Line) -> list[str]:
    """The patterns that `{a,b}` stands for."""
    if pattern.count("{") + pattern.count("/") > MAX_PARTS:
        raise line.error(f"has more than the limit of {MAX_PARTS} folders and braces; use fewer")
    patterns = list(islice(_alternatives(pattern), MAX_ALTERNATIVES + 1))
    if len(patterns) > MAX_ALTERNATIVES:
        raise line.error(f"has more than the limit of {MAX_ALTERNATIVES} alternatives; use fewer")
    return list(dict.fromkeys(patterns))


def matching_files(patterns: list[str], line: Line) -> list[str]:
    """Relative to the including file, in the order that a shell gives."""
    folder = Path(line.file).parent
    paths = (path for each in patterns for path in _matches(each, folder))
    return list(islice(paths, MAX_FILES + 1))


def _matches(pattern: str, folder: Path) -> list[str]:
    # Unlike pathlib, these take absolute patterns, pass over hidden files and never raise.
    names = islice(glob.iglob(pattern, root_dir=folder), MAX_FILES + 1)  # noqa: PTH207
    return sorted(str(folder / name) for name in names if os.path.isfile(folder / name))  # noqa: PTH113


def _alternatives(pattern: str) -> Iterator[str]:
    found = re.search(r"\{([^{}]*)\}", pattern)
    if not found:
        yield pattern
        return
    for each in found[1].split(","):
        yield from _alternatives(pattern[: found.start()] + each + pattern[found.end() :])
