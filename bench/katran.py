"""Gives a Katran balancer object, built elsewhere, the benchmark's services."""

import ctypes
import random
import struct
from array import array
from pathlib import Path

from bench import traffic
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import BpfObject, Map, MapType, Shape, possible_cpus

STATELESS = 2  # a VIP's flag
_RING = 65537
_FLOWS = Shape(MapType.LRU_HASH, 40, 16, 2_000_000)
# A default build numbers its VIPs below 512, and keeps its own counters just after theirs.
_VIP_NUMBERS, _OWN_COUNTERS, _MISS_COUNTER = 512, 128, 1
_PER_CPU_ARRAY = 6


def load(path: Path, cpu: int, vips: int = traffic.VIPS, flags: int = 0) -> BpfObject:
    """With a connection table of lbctl's default capacity on the CPU that the benchmark uses.

    `vips` is the number for IPv4 TCP.
    """
    counts = dict.fromkeys(traffic.SERVED, traffic.VIPS) | {(4, traffic.TCP): vips}
    frontends = [(*kind, n + 1) for kind, count in counts.items() for n in range(count)]
    larger = _room_for(len(frontends))
    katran, chance = BpfObject(path, larger), random.Random(1)
    vip_map, all_rings = (larger.get(name) or katran.map(name) for name in ("vip_map", "ch_rings"))
    add_table(katran, cpu)
    katran.map("ctl_array").put(bytes(4), b"\2" * 8)
    reals = {version: _add_reals(katran, version) for version in (4, 6)}
    rings = {version: array("I", chance.choices(reals[version], k=_RING)) for version in reals}
    for place, (version, protocol, number) in enumerate(frontends):
        index = place if place < _VIP_NUMBERS else place + _OWN_COUNTERS
        key = struct.pack("!16sHBx", traffic.vip(version, number).packed, traffic.PORT, protocol)
        vip_map.put(key, struct.pack("II", flags, index))
        _set_ring(all_rings, index, rings[version][place:] + rings[version][:place])
    return katran


def new_table() -> Map:
    return Map.create("katran", _FLOWS)


def add_table(katran: BpfObject, cpu: int) -> None:
    """Katran has a connection table for each CPU."""
    with new_table() as flows:
        katran.map("lru_mapping").put(struct.pack("I", cpu), struct.pack("I", flows.fd))


def misses(katran: BpfObject) -> int:
    """The packets, other than SYNs, that found no entry in a connection table."""
    values = (ctypes.c_uint64 * (2 * possible_cpus()))()
    with katran.map("stats") as stats:
        key = struct.pack("I", _VIP_NUMBERS + _MISS_COUNTER)
        libbpf.call("bpf_map_lookup_elem", stats.fd, key, values)
    return sum(values[1::2])


def _room_for(vips: int) -> dict[str, Map]:
    """Larger maps, where a default build's are too small. The program stays as it is."""
    if vips <= _VIP_NUMBERS:
        return {}
    numbers = vips + _OWN_COUNTERS
    shapes = {
        "vip_map": Shape(MapType.HASH, 20, 8, numbers),
        "ch_rings": Shape(MapType.ARRAY, 4, 4, numbers * _RING),
        "stats": Shape(_PER_CPU_ARRAY, 4, 16, numbers),
    }
    return {name: Map.create(name, shape) for name, shape in shapes.items()}


def _add_reals(katran: BpfObject, version: int) -> range:
    first = 1 if version == 4 else 1 + traffic.BACKENDS
    reals = range(first, first + traffic.BACKENDS)
    for number, real in enumerate(reals, 1):
        address = struct.pack("16s?3x", traffic.backend(version, number).packed, version == 6)
        katran.map("reals").put(struct.pack("I", real), address)
    return reals


def _set_ring(rings: Map, index: int, slots: "array[int]") -> None:
    keys = array("I", range(index * _RING, (index + 1) * _RING))
    count = ctypes.byref(ctypes.c_uint32(_RING))
    libbpf.call("bpf_map_update_batch", rings.fd, keys.tobytes(), slots.tobytes(), count, None)
