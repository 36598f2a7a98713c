"""The benchmark's services and workloads, and the driver that sends them to a program."""

import ctypes
import struct
import tempfile
import time
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import hatch_build
from lbctl.addresses import Address
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import BpfObject, Program

VIPS, BACKENDS, PORT = 16, 100, 80
TCP, UDP, SYN, ACK = 6, 17, 0x02, 0x10
_FRAME_BYTES = 80
_WORKLOAD = struct.Struct(f"{_FRAME_BYTES}sQQIIII")
_ZERO = bytes(4)


class Workload(NamedTuple):
    version: int
    flows: int
    flags: int = ACK
    protocol: int = TCP
    port: int = PORT
    first_flow: int = 0


WORKLOADS = {
    "v4-1k": Workload(4, 1000),
    "v6-1k": Workload(6, 1000),
    "v4-udp-1k": Workload(4, 1000, protocol=UDP),
    "v4-not-a-service": Workload(4, 1000, port=22),
    "v4-1m": Workload(4, 1_000_000),
    "v6-1m": Workload(6, 1_000_000),
    "v4-syn-flood": Workload(4, 1 << 30, SYN, first_flow=1 << 24),
}
SERVED = [(4, TCP), (6, TCP), (4, UDP)]


def vip(version: int, number: int) -> Address:
    return ip_address("198.19.0.0" if version == 4 else "2001:db8:f::") + number


def backend(version: int, number: int) -> Address:
    return ip_address("198.18.1.0" if version == 4 else "2001:db8:b::") + number


def services() -> str:
    """No two have the same backends, so no table is shared."""
    return "".join(
        f'[service.s{version}-{protocol}-{n}]\nvip = "{vip(version, n)}"\nport = {PORT}\n'
        f'protocol = "{"tcp" if protocol == TCP else "udp"}"\n'
        f"backends = {[str(backend(version, b)) for b in range(1, BACKENDS + 1) if b != n]}\n"
        for version, protocol in SERVED
        for n in range(1, VIPS + 1)
    )


def _template(load: Workload) -> bytes:
    payload = _FRAME_BYTES - 14 - (20 if load.version == 4 else 40)
    if load.version == 4:
        ip = struct.pack("!HBxHxxHBB6x", 0x0800, 0x45, 20 + payload, 0x4000, 64, load.protocol)
    else:
        ip = struct.pack("!HIHBB", 0x86DD, 6 << 28, payload, load.protocol, 64)
        ip += ip_address("2001:db8:c::").packed
    # One header that reads as UDP, with its length, and as TCP, with its offset and flags.
    transport = struct.pack("!HHH6xBB", 0, load.port, payload, 0x50, load.flags)
    return (b"\2" * 12 + ip + vip(load.version, 0).packed + transport).ljust(_FRAME_BYTES, b"\0")


class Driver:
    """One program behind its own copy of bench/driver.bpf.c. A name picks one of that file's."""

    def __init__(self, program: Program | str, frags: bool = False) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            compiled = Path(scratch, "driver.o")
            section = '-DSECTION="xdp.frags"' if frags else '-DSECTION="xdp"'
            hatch_build.compile_bpf(Path(__file__).with_name("driver.bpf.c"), compiled, section)
            self._object = BpfObject(compiled, {})
        self._program = self._object.program(program) if isinstance(program, str) else program
        self._target = self._object.map("target")  # it empties when its last descriptor closes
        self._target.put(_ZERO, struct.pack("I", self._program.fd))
        self._drive = self._object.program("drive")
        self._workload, self._sent = self._object.map("workload"), 0

    def send(self, load: Workload, packets: int, shuffled: bool = True) -> tuple[float, float]:
        """Nanoseconds a packet, and the share of packets that left encapsulated."""
        frame, turn = _template(load), self._sent if shuffled else 0
        self._sent += packets
        settings = _WORKLOAD.pack(frame, turn, 0, load.first_flow, load.flows, shuffled, VIPS)
        self._workload.put(_ZERO, settings)
        options = libbpf.RunOptions(data_in=frame, data_size_in=len(frame), repeat=packets)
        began = time.thread_time_ns()
        libbpf.call("bpf_prog_test_run_opts", self._drive.fd, ctypes.byref(options))
        elapsed = time.thread_time_ns() - began
        return elapsed / packets, _WORKLOAD.unpack(self._workload.get(_ZERO))[2] / (packets - 1)

    def open_flows(self, load: Workload) -> None:
        """At 100,000 a second, since Katran remembers no flow that opens above 125,000."""
        step = min(load.flows, 10_000)
        for first in range(0, load.flows, step):
            done_at = time.monotonic() + step / 100_000
            for flags in (SYN, ACK):
                self.send(load._replace(first_flow=first, flags=flags), step, shuffled=False)
            time.sleep(max(0, done_at - time.monotonic()))
