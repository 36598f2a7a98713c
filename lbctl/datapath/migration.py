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
    """Integers are little-endian, so one that changes width keeps its first bytes."""
    for was, now in _slices(old, new):
        target[now] = source[was]


def _slices(old: Description, new: Description) -> Iterator[tuple[slice, slice]]:
    if old != new and "fields" in old and "fields" in new:
        for name in old["fields"].keys() & new["fields"].keys():
            before, after = old["fields"][name], new["fields"][name]
            for was, now in _slices(before["is"], after["is"]):
                yield _moved(was, before["at"]), _moved(now, after["at"])
    elif "of" in old and "of" in new and old["of"] != new["of"]:
        # One byte of every element at a time, since the arrays are long and the elements short.
        count, steps = min(old["count"], new["count"]), (old["of"]["size"], new["of"]["size"])
        for pair in _slices(old["of"], new["of"]):
            offsets = (range(step)[each] for step, each in zip(steps, pair, strict=True))
            for one, other in zip(*offsets, strict=True):
                yield (
                    slice(one, count * steps[0], steps[0]),
                    slice(other, count * steps[1], steps[1]),
                )
    else:
        yield (whole := slice(0, min(old["size"], new["size"]))), whole


def _moved(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by, part.step)
