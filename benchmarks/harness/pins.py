"""Read what the kernel says about a lab's programs and maps."""

import os
from pathlib import Path

from ebpf_egress.kernel import libbpf, mounts
from ebpf_egress.lab import Lab


def folder(lab: Lab) -> Path:
    """Return the folder in which the daemon pinned its maps; the programs are under `programs`."""
    roots = (lab.inside(lab.state_dir / "bpf"), lab.inside(mounts.SYSTEM_BPFFS))
    [found] = (programs.parent for root in roots for programs in root.glob("*/*/programs"))
    return found


def facts(pin: Path) -> dict[str, str]:
    fd = libbpf.open_pin(str(pin))
    try:
        return dict(line.split(":\t") for line in Path(f"/proc/self/fdinfo/{fd}").read_text().splitlines())
    finally:
        os.close(fd)


def locked_megabytes(lab: Lab) -> float:
    return sum(int(facts(pin)["memlock"]) for pin in folder(lab).iterdir() if not pin.is_dir()) / 1e6
