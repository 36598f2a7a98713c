"""The flow hash and the Maglev table. Both are formats; docs/hashing.md defines them."""

import ctypes
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count
from math import isqrt
from typing import Any, Literal

from xxhash import xxh64_intdigest

from lbctl import caches, native
from lbctl.addresses import PROTOCOL_NUMBERS, Address, Flow

DEFAULT_SIZE = 65537
MAX_SIZE = 1_048_573
MAX_BACKENDS = 4096
_TURN = struct.Struct("3I4xI28x")  # see `struct backend`

HashMode = Literal["flow", "source", "destination-port"]


@dataclass(frozen=True)
class Table:
    backends: tuple[Address, ...]
    slots: "array[int]"  # indices into `backends`


def flow_hash(flow: Flow, seed: int, mode: HashMode = "flow") -> int:
    if mode == "source":
        return xxh64_intdigest(flow.client.packed + bytes(len(flow.vip.packed) + 5), seed)
    if mode == "destination-port":
        return xxh64_intdigest(bytes(10) + flow.port.to_bytes(2) + bytes(1), seed)
    ports = flow.client_port.to_bytes(2) + flow.port.to_bytes(2)
    protocol = PROTOCOL_NUMBERS[flow.protocol].to_bytes()
    return xxh64_intdigest(flow.client.packed + flow.vip.packed + ports + protocol, seed)


def slot_of(flow: Flow, seed: int, size: int, mode: HashMode = "flow") -> int:
    return (flow_hash(flow, seed, mode) >> 32) * size >> 32


@lru_cache(maxsize=16)
def check_size(size: int) -> int:
    """Only in a table of prime size does every preference list visit every slot."""
    if not 2 <= size <= MAX_SIZE:
        raise ValueError(f"use a prime from 2 to {MAX_SIZE}")
    prime = size
    while any(prime % divisor == 0 for divisor in range(2, isqrt(prime) + 1)):
        prime += 1
    if prime != size:
        raise ValueError(f"a table's size must be prime; the next one is {prime}")
    return size


def quotas(weights: Sequence[int], size: int) -> list[int]:
    """Shares out `size` slots by largest remainder; of equal remainders, the first wins."""
    total = sum(weights)
    shares = [weight * size // total for weight in weights]
    remainders = [weight * size % total for weight in weights]
    by_remainder = sorted(range(len(weights)), key=remainders.__getitem__, reverse=True)
    for index in by_remainder[: size - sum(shares)]:
        shares[index] += 1
    return shares


def preference(address: Address, seed: int, size: int) -> tuple[int, int]:
    """The offset and skip of a backend's preference list."""
    packed = address.packed
    offset = xxh64_intdigest(b"\0" + packed, seed) % size
    return offset, xxh64_intdigest(b"\1" + packed, seed) % (size - 1) + 1


def fill(preferences: Sequence[tuple[int, int]], weights: Sequence[int], size: int) -> "array[int]":
    shares = quotas(weights, check_size(size))
    offsets, skips = zip(*preferences, strict=True)
    turns = array("B", b"".join(compress(map(_TURN.pack, offsets, shares, count(), skips), shares)))
    slots, taken = array("H", [0]) * size, array("H", [0]) * size
    native.library().maglev_fill(
        ctypes.c_void_p(slots.buffer_info()[0]),
        ctypes.c_void_p(taken.buffer_info()[0]),
        size,
        ctypes.c_void_p(turns.buffer_info()[0]),
        len(turns) // _TURN.size,
    )
    return slots


@caches.by_address
def _entrant(address: Address, weight: int, seed: int, size: int) -> tuple[Any, ...]:
    """Its place in the order, itself, its preference and its weight."""
    return address.version << 128 | int(address), address, preference(address, seed, size), weight


def build(weights: Mapping[Address, int], seed: int, size: int) -> Table | None:
    """None if no backend has any weight."""
    entrants = sorted([_entrant(key, w, seed, size) for key, w in weights.items() if w])
    if not entrants:
        return None
    _, backends, preferences, shares = zip(*entrants, strict=True)
    return Table(backends, fill(preferences, shares, size))
