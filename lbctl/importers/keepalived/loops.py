"""`~SEQ(...)` and `~LST(...)`: the variables for each round."""

import re
from collections.abc import Iterator

from lbctl.importers.notes import Line
from lbctl.importers.source import MAX_LINES

LOOP = re.compile(r"~(SEQx?|LST)\(([^)]*)\)\s*(.*)", re.DOTALL)


def rounds(kind: str, arguments: str, line: Line) -> Iterator[dict[str, str]]:
    if kind == "LST":
        return _list(arguments, line)
    name, *numbers = _split(arguments)
    spelling = "x" if kind == "SEQx" else "d"
    return ({name: format(number, spelling)} for number in _sequence(numbers, line))


def _split(text: str) -> list[str]:
    return [each.strip() for each in text.split(",")]


def _list(arguments: str, line: Line) -> Iterator[dict[str, str]]:
    groups = re.findall(r"\{([^{}]*)\}", arguments) if arguments.lstrip()[:1] == "{" else []
    names, *rows = map(_split, groups or arguments.split(","))
    if not rows or any(len(row) > len(names) for row in rows):
        raise line.error("write ~LST(NAME, a, b) or ~LST({ONE, TWO}, {a, b}, {c, d})")
    return (dict.fromkeys(names, "") | dict(zip(names, row, strict=False)) for row in rows)


def _sequence(words: list[str], line: Line) -> range:
    if not 1 <= len(words) <= 3 or not all(
        re.fullmatch(r"-?([0-9]{1,10}|0x[0-9a-fA-F]{1,8})", word) for word in words
    ):
        raise line.error("write ~SEQ(NAME, start, step, end) with whole numbers")
    *first, end = (int(word, 16 if "x" in word else 10) for word in words)
    start = first[0] if first else (1 if end >= 0 else -1)
    step = first[1] if first[1:] else (1 if end >= start else -1)
    if not step:
        raise line.error("a step of 0 never ends; use another")
    numbers = range(start, end + (1 if step > 0 else -1), step)
    if len(numbers) > MAX_LINES:
        raise line.error(f"expands past the limit of {MAX_LINES} lines; shorten it")
    return numbers
