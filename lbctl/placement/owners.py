"""Who has owned each slot of a service's table lately.

Successive tables differ in few slots. Those differences are kept, so a change costs two builds of a
table however long the history is.
"""

import ctypes as c
from array import array
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lbctl import native
from lbctl.addresses import Address
from lbctl.placement import maglev
from lbctl.placement.recipe import Recipe, key_of

MAX_CANDIDATES = 8
_MOVE_BYTES = 8
_ABSENT = 0xFFFF


class Owners(NamedTuple):
    """The rows of `struct history`. Index zero is nobody, and index 1 the first of `backends`."""

    backends: tuple[Address, ...]
    depth: int
    rows: "array[int]"


class Lineage:
    """For one service."""

    def __init__(self) -> None:
        self._moves: dict[tuple[Recipe, Recipe, int, int], bytes] = {}

    def owners(
        self, recipes: Sequence[Recipe], listed: Collection[Address], seed: int, size: int
    ) -> Owners:
        """`recipes` are the newest first. Backends that are not `listed` are left out."""
        numbers = {key_of(address): number for number, address in enumerate(listed, 1)}
        steps = [(older, newer, seed, size) for newer, older in pairwise(recipes)]
        self._moves = {step: self._moves.get(step) or _compare(*step) for step in steps}

        def numbered(recipe: Recipe) -> bytes:
            return array("H", [numbers.get(key, 0) for key in recipe.backend_keys()]).tobytes()

        library, rows = native.library(), array("H", bytes(2 * MAX_CANDIDATES * size))
        start, depth = c.c_void_p(rows.buffer_info()[0]), 1
        library.history_begin(start, _slots(recipes[0], seed, size), size, numbered(recipes[0]))
        for step in steps:
            moves = self._moves[step]
            count = len(moves) // _MOVE_BYTES
            depth = max(depth, library.history_extend(start, moves, count, numbered(step[0])))
        library.history_pack(start, size, depth)
        return Owners(tuple(listed), depth, rows[: depth * size])


@lru_cache(maxsize=8)
def _slots(recipe: Recipe, seed: int, size: int) -> bytes:
    table = maglev.build(recipe.weights(), seed, size)
    assert table
    return table.slots.tobytes()


def _compare(older: Recipe, newer: Recipe, seed: int, size: int) -> bytes:
    positions = {key: index for index, key in enumerate(newer.backend_keys())}
    renumbered = array("H", [positions.get(key, _ABSENT) for key in older.backend_keys()])
    moves = c.create_string_buffer(_MOVE_BYTES * size)
    tables = _slots(older, seed, size), _slots(newer, seed, size)
    count = native.library().history_compare(*tables, size, renumbered.tobytes(), moves)
    return c.string_at(moves, _MOVE_BYTES * count)
