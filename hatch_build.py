"""Compiles the BPF programs and the native library into the package, with Zig's bundled clang,
and copies in the templates that it needs at run time."""

import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib.resources import files
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
OUTPUT = ROOT / "lbctl" / "compiled"
COMMON = ["-std=gnu17", "-O2", "-Wall", "-Werror", "-fno-strict-aliasing"]
BPF = [
    *("-target", "bpfel-freestanding", "-mcpu=v3", "-g", f"-ffile-prefix-map={ROOT}=."),
    *("-fno-unwind-tables", "-fno-asynchronous-unwind-tables", "-fno-jump-tables"),
]


def clang(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *COMMON, *arguments], check=True)


def compile_bpf(source: Path, output: Path, *options: str) -> None:
    headers = Path(str(files("ziglang")), "lib", "libc", "include")
    # The programs use only <linux/bpf.h>, which is the same on every 64-bit architecture.
    includes = [f"-isystem{headers / name}" for name in ("any-linux-any", "x86-linux-any")]
    clang(*BPF, *includes, *options, "-c", source, "-o", output)


def compile_all() -> None:
    OUTPUT.mkdir(exist_ok=True)
    for template in (*ROOT.glob("bgp/*.conf"), *ROOT.glob("deploy/*.service")):
        shutil.copy(template, OUTPUT)
    for source in sorted(ROOT.glob("bpf/**/*.bpf.c")):
        compile_bpf(source, OUTPUT / source.with_suffix(".o").name)
    clang(
        *("-target", f"{platform.machine()}-linux-none", "-mcpu=baseline", "-shared", "-fPIC"),
        *("-nostdlib", "-ffreestanding", "-fno-stack-protector", "-s"),
        *sorted(ROOT.glob("native/*.c")),
        *("-o", OUTPUT / "native.so"),
    )


class CompileHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_all()
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")


if __name__ == "__main__":
    compile_all()
