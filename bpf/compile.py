"""Compile the BPF programs into the package. Zig installs with pip, and has clang and the UAPI headers."""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
OBJECT = SOURCE.parent / "ebpf_egress" / "kernel" / "egress.bpf.o"
# Zig has no <asm/...> headers for BPF. Those of aarch64 fit on any node: both are 64-bit and little-endian.
HEADER_FOLDERS = ("aarch64-linux-any", "any-linux-any")


def compile_programs(output: Path = OBJECT) -> None:
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3"]
    library = files("ziglang") / "lib"
    flags = [
        "-O2",
        "-g",
        "-Wall",
        "-Werror",
        "-fno-sanitize=all",
        "-fno-unwind-tables",
        "-I.",
        *(f"-isystem{library}/libc/include/{folder}" for folder in HEADER_FOLDERS),
        f"-ffile-prefix-map={SOURCE}=.",
        f"-ffile-prefix-map={library}=zig",
    ]
    subprocess.run([*zig, *flags, "-c", "egress.c", "-o", output], cwd=SOURCE, check=True)


if __name__ == "__main__":
    compile_programs()
