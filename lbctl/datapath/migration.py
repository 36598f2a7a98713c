"""Carries a map's contents over to a release that lays its struct out differently.

The release that creates a map pins a description of its fields beside it. Another release copies
the fields that it still has, by name; new fields start as zero. A change of meaning, which no
description shows, needs a new LAYOUT_VERSION instead.
"""

import ctypes as c
from collections.abc import Iterator
from typing import Any

Description = dict[str, Any]


def describe(kind: Any) -> Description:
    description: Description = {"size": c.sizeof(kind)}
    if issubclass(kind, c.Structure):
        description["fields"] = {
            name: {"at": getattr(kind, name).offset, "is": describe(part)}
            for name, part, *_ in kind._fields_
            if not name.startswith("_")
        }
    elif issubclass(kind, c.Array):
        element: Any = kind._type_
        description |= {"count": kind._length_, "of": describe(element)}
    return description


def carry(source: memoryview, old: Description, target: memoryview, new: Description) -> None:
    for start, to, size in _runs(old, new):
        target[to : to + size] = source[start : start + size]


def _runs(old: Description, new: Description) -> Iterator[tuple[int, int, int]]:
    """Each is a source offset, a target offset and a length. Integers are little-endian, so one
    that changes width keeps its first bytes."""
    if old != new and "fields" in old and "fields" in new:
        for name in old["fields"].keys() & new["fields"].keys():
            was, now = old["fields"][name], new["fields"][name]
            for start, to, size in _runs(was["is"], now["is"]):
                yield was["at"] + start, now["at"] + to, size
    elif "of" in old and "of" in new and old["of"] != new["of"]:
        inner = list(_runs(old["of"], new["of"]))
        for index in range(min(old["count"], new["count"])):
            for start, to, size in inner:
                yield index * old["of"]["size"] + start, index * new["of"]["size"] + to, size
    else:
        yield 0, 0, min(old["size"], new["size"])
