"""Compile the BPF programs into the package. Zig's clang needs no kernel headers and installs with pip."""

import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
OBJECT = SOURCE.parent / "ebpf_egress" / "kernel" / "egress.bpf.o"


def compile_programs() -> None:
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-mcpu=v3"]
    flags = [
        "-O2",
        "-g",
        "-Wall",
        "-Werror",
        "-fno-sanitize=all",
        "-fno-unwind-tables",
        f"-ffile-prefix-map={SOURCE}=.",
    ]
    subprocess.run([*zig, *flags, "-c", "egress.c", "-o", OBJECT], cwd=SOURCE, check=True)


if __name__ == "__main__":
    compile_programs()
