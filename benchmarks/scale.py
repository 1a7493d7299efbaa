"""Measure a node with 1,000 live runs and 100,000 grants, beside one with a single run."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row, pins
from benchmarks.harness.traffic import Traffic
from benchmarks.harness.visitor import Visitor
from ebpf_egress import client
from ebpf_egress.lab import Lab

RUNS = 1000
NAMES, ADDRESSES = 10, 10  # for each run, and for each name


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as crowded, Lab() as quiet:
        crowded.start_daemon()
        quiet.start_daemon()
        yield Row("Daemon memory, idle", "MB", [_resident_megabytes(crowded)], at_most=80)
        yield Row("Locked map memory, idle", "MB", [pins.locked_megabytes(crowded)])
        _crowd(crowded)
        yield Row("Daemon memory, 1,000 runs", "MB", [_resident_megabytes(crowded)], at_most=200)
        yield Row("Locked map memory, 1,000 runs", "MB", [pins.locked_megabytes(crowded)])

        plan = plan.sliced(5)
        loads = {}
        for name, lab in (("crowded", crowded), ("quiet", quiet)):
            traffic = Traffic(lab)
            loads[name] = partial(
                traffic.measure, "connect-cost", plan.seconds, cgroup=traffic.enforced_cgroup()
            )
        found = plan.interleave(**loads)
        if sum(run["state"] == "active" for run in crowded.status()["runs"]) <= RUNS:
            raise RuntimeError("some of the runs ended before the measurement did")
        work = "connect() with 1,000 runs and 100,000 grants"
        yield Row(work, "µs", found["crowded"], "one run", found["quiet"], at_most=1.1)


def _crowd(lab: Lab) -> None:
    """Each run gets its grants as an agent's does, by looking names up."""
    names = [f"host{n}.crowd.test" for n in range(NAMES)]
    for n, name in enumerate(names):
        lab.world.dns.set(name, *(f"192.0.2.{1 + n * ADDRESSES + k}" for k in range(ADDRESSES)), ttl=3600)
    visitor = Visitor(lab)
    for _ in range(RUNS):
        cgroup = lab.cgroup()
        client.attach(cgroup=cgroup, allow=["*.crowd.test"], config=str(lab.config))
        if visitor(cgroup, "resolve", *names) != NAMES * ADDRESSES:
            raise RuntimeError("a run was not given every address")


def _resident_megabytes(lab: Lab) -> float:
    [kibibytes] = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{lab.daemon_pid()}/status").read_text())
    return int(kibibytes) * 1024 / 1e6
