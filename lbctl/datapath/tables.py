"""Writes Maglev tables and their histories into the chunks, and reads them back."""

import ctypes as c
import struct
from array import array
from collections.abc import Mapping

from xxhash import xxh64_intdigest

from lbctl.addresses import Address
from lbctl.datapath import layout
from lbctl.datapath.arena import HEADER_BYTES, NOWHERE, Arena, framed
from lbctl.placement import maglev
from lbctl.placement.owners import Lineage
from lbctl.placement.plan import ServicePlan
from lbctl.placement.recipe import Recipe

Ids = Mapping[Address, int]


def stage_table(
    arena: Arena, current: int, plan: ServicePlan, weights: Mapping[Address, int], ids: Ids
) -> int:
    def make() -> bytes:
        table = maglev.build(weights, plan.hash_seed, plan.table_size)
        assert table
        header = layout.Table(plan.hash_seed, digest, plan.table_size, len(table.backends))
        members = array("I", [ids[address] for address in table.backends])
        slots = table.slots.tobytes()
        return bytes(header) + members.tobytes() + (slots[::2] if header.slot_bytes == 1 else slots)

    # An ID stands for its address: it is not reused while a table names it.
    pairs = sorted([ids[address] << 32 | weight for address, weight in weights.items()])
    digest = xxh64_intdigest(array("Q", [plan.table_size, *pairs]).tobytes(), plan.hash_seed)
    return arena.stage(current, digest, make) if weights else NOWHERE


def stage_history(arena: Arena, current: int, plan: ServicePlan, ids: Ids, lineage: Lineage) -> int:
    def make() -> bytes:
        owners = lineage.owners(recipes, ids, plan.hash_seed, plan.table_size)
        shape = layout.History(slots=plan.table_size, depth=owners.depth, owners=len(members))
        content = bytes(shape)[HEADER_BYTES:] + members.tobytes() + owners.rows.tobytes()
        return framed(digest, content, plan.hash_seed)

    recipes = [each for each in (Recipe.of(plan.weights()), *plan.past) if each.content]
    members = array("I", [0, *ids.values()])
    sources = array("Q", [plan.table_size, *(xxh64_intdigest(each.content) for each in recipes)])
    digest = xxh64_intdigest(sources.tobytes() + members.tobytes(), plan.hash_seed)
    return arena.stage(current, digest, make)


def member_in(arena: Arena, table: int, slot: int) -> int:
    memory, header = arena.at(table), arena.header(table)
    at = HEADER_BYTES + 4 * header.members + header.slot_bytes * slot
    index = int.from_bytes(memory[at : at + header.slot_bytes], "little")
    return int(struct.unpack_from("I", memory, HEADER_BYTES + 4 * index)[0])


def owners_in(arena: Arena, history: int, slot: int) -> list[int]:
    memory, ids = arena.at(history), c.sizeof(layout.History)
    shape = layout.History.from_buffer_copy(memory)
    row = ids + 4 * shape.owners + 2 * shape.depth * slot
    indices = struct.unpack_from(f"{shape.depth}H", memory, row)
    return [struct.unpack_from("I", memory, ids + 4 * index)[0] for index in indices if index]
