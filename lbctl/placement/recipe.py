"""The backends and weights that a table is built from, in a form that is cheap to keep."""

import struct
from collections.abc import Iterator, Mapping
from math import gcd
from typing import NamedTuple

from lbctl import caches
from lbctl.addresses import Address, pad, parse_address, unpad
from lbctl.placement.maglev import MAX_BACKENDS

_ENTRY = struct.Struct("!17sI")  # big-endian, so that entries sort as a table's backends do


@caches.by_address
def key_of(address: Address) -> bytes:
    return address.version.to_bytes() + pad(address)


@caches.by_address
def address_of(key: bytes) -> Address:
    return unpad(key[1:], key[0] == 6)


class Recipe(NamedTuple):
    content: bytes

    @classmethod
    def of(cls, weights: Mapping[Address, int]) -> "Recipe":
        """Weights in the same ratios give the same table, and so the same recipe."""
        unit = gcd(*weights.values())
        entries = (
            _ENTRY.pack(key_of(a), weight // unit) for a, weight in weights.items() if weight
        )
        return cls(b"".join(sorted(entries)))

    @classmethod
    def from_json(cls, weights: Mapping[str, int]) -> "Recipe":
        if not 0 < len(weights) <= MAX_BACKENDS or not all(
            isinstance(w, int) and 0 < w < 1 << 32 for w in weights.values()
        ):
            raise ValueError("a table's weights are out of range")
        return cls.of({parse_address(address): weight for address, weight in weights.items()})

    def to_json(self) -> dict[str, int]:
        return {str(address): weight for address, weight in self.weights().items()}

    def backend_keys(self) -> Iterator[bytes]:
        return (key for key, _ in _ENTRY.iter_unpack(self.content))

    def weights(self) -> dict[Address, int]:
        return {address_of(key): weight for key, weight in _ENTRY.iter_unpack(self.content)}
