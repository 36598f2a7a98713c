"""Loads a filter from C source. BCC compiles it in another process, and lbctl loads the result,
since BCC cannot load a program as `xdp.frags`."""

import ctypes as c
import json
import os
import re
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lbctl.config.filters import Filter
from lbctl.errors import LbctlError
from lbctl.filters import bcc_child, loading
from lbctl.filters.loading import HAS_FRAGS, PROGRAM_XDP, Loaded
from lbctl.kernel import libbpf
from lbctl.kernel.bpf import Map, Program
from lbctl.kernel.libbpf import ATTACH_XDP, call

_SYSTEM_PYTHON = "/usr/bin/python3"
_COMPILE_SECONDS = 60
_MOST_DESCRIPTORS = 253  # in one message
_MOST_WORDS = 4000
_LOG_BYTES = (1 << 24) - 1
_NO_BCC = "compiling it needs BCC; run: apt install python3-bpfcc, or give a compiled object"

_INSTRUCTION = struct.Struct("<BBhi")
_LOAD_IMMEDIATE_64 = 0x18
_FROM_MAP = (1, 2)  # BPF_PSEUDO_MAP_FD and BPF_PSEUDO_MAP_VALUE, as the source register


def load(spec: Filter, content: bytes, former: Mapping[str, Map]) -> Loaded:
    result, made = _compile(spec, content)
    function = loading.choose(list(result["functions"]), spec.program)
    maps = {
        name: loading.inherited(former, name, each.shape) or each
        for name, each in zip(result["maps"], made, strict=True)
    }
    descriptors = {theirs: maps[name].fd for name, theirs in result["maps"].items()}
    code = _relocate(bytes.fromhex(result["functions"][function]), descriptors)
    return Loaded(function, _verify(function, result["license"], code), maps)


def _compile(spec: Filter, content: bytes) -> tuple[dict[str, Any], list[Map]]:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            _run_bcc(spec, content, theirs.fileno())
        _, descriptors, _, _ = socket.recv_fds(ours, 1, _MOST_DESCRIPTORS)
    maps = [Map(descriptor) for descriptor in descriptors[1:]]
    with os.fdopen(descriptors[0]) as file:
        return json.load(file), maps


def _run_bcc(spec: Filter, content: bytes, channel: int) -> None:
    if not Path(_SYSTEM_PYTHON).exists():
        raise LbctlError(_NO_BCC)
    variables, includes = _kernel_headers()
    flags = [*spec.cflags, "-iquote", str(Path(spec.path).parent), *includes]
    try:
        ended = subprocess.run(
            [_SYSTEM_PYTHON, "-I", bcc_child.__file__, str(channel), *flags],
            input=content,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            pass_fds=[channel],
            timeout=_COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise LbctlError(f"BCC took over {_COMPILE_SECONDS} s; give a compiled object") from None
    if ended.returncode == bcc_child.NO_BCC:
        raise LbctlError(_NO_BCC)
    if ended.returncode:
        words = ended.stdout.decode(errors="replace").replace("/virtual/main.c", spec.path)
        raise LbctlError(_compile_failure(words.strip() or f"it ended with {ended.returncode}"))


def _compile_failure(words: str) -> str:
    if "Unable to find kernel headers" in words:
        return "BCC finds no kernel headers; run: apt install linux-headers-$(uname -r)"
    lines = words.splitlines()
    first = next((n for n, line in enumerate(lines) if re.search(r"\berror: ", line)), 0)
    return "BCC cannot compile it:\n" + "\n".join(lines[first:])[:_MOST_WORDS]


def _kernel_headers() -> tuple[dict[str, str], Sequence[str]]:
    """Variables and flags for BCC. An XDP program sees packets and none of the kernel's own
    structures, so where the running kernel's headers are missing, any of Debian's will do."""
    own = (Path("/lib/modules", os.uname().release, "build"), Path("/sys/kernel/kheaders.tar.xz"))
    if "BCC_KERNEL_SOURCE" in os.environ or any(path.exists() for path in own):
        return {}, []
    for common in sorted(Path("/usr/src").glob("linux-headers-*-common"), reverse=True):
        for flavour in sorted(common.parent.glob(common.name.removesuffix("common") + "*")):
            if generated := next(flavour.glob("arch/*/include/generated"), None):
                includes = (flavour / "include", flavour / "include/generated/uapi", generated)
                flags = [f"-I{path}" for path in (*includes, generated / "uapi")]
                return {"BCC_KERNEL_SOURCE": str(common)}, flags
    return {}, []


def _relocate(code: bytes, descriptors: Mapping[int, int]) -> bytes:
    """The instructions name maps by BCC's descriptors, which have other numbers here."""
    moved = bytearray()
    for opcode, registers, offset, value in _INSTRUCTION.iter_unpack(code):
        names_map = opcode == _LOAD_IMMEDIATE_64 and registers >> 4 in _FROM_MAP
        ours = descriptors.get(value, -1) if names_map else value
        moved += _INSTRUCTION.pack(opcode, registers, offset, ours)
    return bytes(moved)


def _verify(function: str, licence: str, code: bytes) -> Program:
    log = c.create_string_buffer(_LOG_BYTES)  # libbpf asks for the log only after a failure
    options = libbpf.LoadOptions(
        expected_attach_type=ATTACH_XDP,
        prog_flags=HAS_FRAGS,
        log_size=len(log),
        log_buf=c.addressof(log),
    )
    count = c.c_size_t(len(code) // _INSTRUCTION.size)
    names = function.encode(), licence.encode()
    try:
        return Program(call("bpf_prog_load", PROGRAM_XDP, *names, code, count, c.byref(options)))
    except OSError as error:
        raise loading.refusal(error, log.value[-_MOST_WORDS:].decode(errors="replace")) from None
