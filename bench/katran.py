"""Gives a Katran balancer object, built elsewhere, the benchmark's services."""

import ctypes
import random
import struct
from pathlib import Path

from bench import traffic
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import BpfObject, Map, MapType, Shape

_RING = 65537
_FLOWS = Shape(MapType.LRU_HASH, 40, 16, 2_000_000)


def load(path: Path, cpu: int) -> BpfObject:
    """With a connection table of lbctl's default capacity on the CPU that the benchmark uses."""
    katran, chance = BpfObject(path, {}), random.Random(1)
    flows = Map.create("katran", _FLOWS)
    katran.map("lru_mapping").put(struct.pack("I", cpu), struct.pack("I", flows.fd))
    katran.map("ctl_array").put(bytes(4), b"\2" * 8)
    rings = katran.map("ch_rings")
    for group, (version, protocol) in enumerate(traffic.SERVED):
        first = 1 if version == 4 else 1 + traffic.BACKENDS
        reals = range(first, first + traffic.BACKENDS)
        for number, real in enumerate(reals, 1):
            address = struct.pack("16s?3x", traffic.backend(version, number).packed, version == 6)
            katran.map("reals").put(struct.pack("I", real), address)
        for number in range(traffic.VIPS):
            index, vip = group * traffic.VIPS + number, traffic.vip(version, number + 1)
            key = struct.pack("!16sHBx", vip.packed, traffic.PORT, protocol)
            katran.map("vip_map").put(key, struct.pack("II", 0, index))
            keys = struct.pack(f"{_RING}I", *range(index * _RING, (index + 1) * _RING))
            slots = struct.pack(f"{_RING}I", *chance.choices(reals, k=_RING))
            count = ctypes.byref(ctypes.c_uint32(_RING))
            libbpf.call("bpf_map_update_batch", rings.fd, keys, slots, count, None)
    return katran
