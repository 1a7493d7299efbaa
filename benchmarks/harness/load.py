"""The load generators are compiled code, so that the client is not what gets measured."""

import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from ebpf_egress.lab import Host, Lab

HERE = Path(__file__).parent
# Budgets stay on, and are debited for every packet, but no benchmark reaches them.
ROOMY = ("--max-bytes", "1000000GiB", "--window", "1h")


class Served(NamedTuple):
    requests_per_second: float
    megabytes_per_second: float


def enforced_cgroup(lab: Lab, *policy: str | Path) -> Path:
    """Make a cgroup under a run with these policy flags. Pass it to a load as `cgroup=`."""
    cgroup = lab.cgroup()
    lab.egress("attach", "--cgroup", cgroup, *policy, check=True)
    return cgroup


def wrk(
    host: Host, url: str, seconds: float, connections: int = 16, *, urls: str = "same", **options: Any
) -> Served:
    """Send GETs from one thread, for whole seconds. wrk.lua explains `urls`. Options are `Host.run`'s."""
    script = host.site.folder / "wrk.lua"
    script.write_bytes((HERE / "wrk.lua").read_bytes())
    flags = ("-t1", f"-c{connections}", f"-d{max(1, round(seconds))}", "--timeout", "20", "-s", script)
    output = host.run("wrk", *flags, url, urls, check=True, **options).stdout
    found = json.loads(output.splitlines()[-1])
    if found["errors"] or not found["requests"]:
        raise RuntimeError(f"not every request to {url} succeeded:\n{output}")
    return Served(found["requests"] / found["microseconds"] * 1e6, found["bytes"] / found["microseconds"])


def compile_c(lab: Lab, source: Path, *libraries: str) -> Path:
    """Build a C program into the lab's folder."""
    program = lab.dir / source.stem
    subprocess.run(["gcc", "-O2", "-Wall", "-Werror", "-o", program, source, *libraries], check=True)
    return program
