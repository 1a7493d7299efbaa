"""Measure a node with 1,000 live runs and 100,000 grants, beside one with a single run."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Plan, Row, pins
from benchmarks.harness.processes import cpu_seconds, memory_bytes
from benchmarks.harness.traffic import Traffic
from benchmarks.harness.visitor import Visitor
from ebpf_egress import client
from ebpf_egress.lab import Lab

RUNS = 1000
IDLE_RUNS, IDLE_ROUNDS, IDLE_SECONDS = 3000, 3, 10
NAMES, ADDRESSES = 10, 10  # for each run, and for each name


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as crowded, Lab() as quiet:
        crowded.start_daemon()
        quiet.start_daemon()
        yield Row("Daemon memory, idle", "MB", [_resident_megabytes(crowded)], at_most=80)
        yield Row("Locked map memory, idle", "MB", [pins.locked_megabytes(crowded)], at_most=16)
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
        yield _idle_cpu(crowded)
    with Lab(small_tables=True) as small:
        small.start_daemon()
        yield Row(
            "Locked map memory, idle, with `small_tables`", "MB", [pins.locked_megabytes(small)], at_most=16
        )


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
    return memory_bytes(lab.daemon_pid() or 0) / 1e6


def _idle_cpu(lab: Lab) -> Row:
    """Add runs to a node that has RUNS of them, and measure its daemon while nothing happens."""
    for _ in range(IDLE_RUNS - RUNS):
        client.attach(cgroup=lab.cgroup(), allow=["*.crowd.test"], config=str(lab.config))
    daemon, shares = lab.daemon_pid() or 0, []
    for _ in range(IDLE_ROUNDS + 1):
        used, began = cpu_seconds(daemon), time.monotonic()
        time.sleep(IDLE_SECONDS)
        shares.append(100 * (cpu_seconds(daemon) - used) / (time.monotonic() - began))
    return Row(f"Idle CPU with {IDLE_RUNS:,} runs", "% of a core", shares[1:], at_most=2)
