"""Measure what a child run costs beside a plain one: its traffic three levels down, and its start."""

import compileall
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ebpf_egress
from benchmarks.harness import Plan, Row, load
from benchmarks.harness.traffic import POLICY, SLICES, Traffic
from benchmarks.harness.visitor import Visitor
from ebpf_egress.lab import Lab

DEPTH = 3
LOADS = (("Bulk TCP upload", "upload", "Gbit/s"), ("New connections", "connections", "/s"))
PAUSE = 0.05  # Back to back, one start would ride on the RCU grace period that the last one had waited for.


def rows(plan: Plan) -> Iterator[Row]:
    compileall.compile_dir(Path(ebpf_egress.__file__).parent, quiet=1)
    with Lab() as lab:
        lab.start_daemon()
        chain = [_open(lab, *POLICY)]
        while len(chain) < DEPTH:
            chain.append(_open(lab, "--within", chain[-1]))
        yield from _traffic(lab, plan.sliced(SLICES), chain[-1])
        if not lab.status(chain[0])["budget"]["bytes_out"]["used"]:
            raise RuntimeError("the child's traffic was not charged to its ancestors")
        yield _start(lab, plan.sliced(10), chain[-1])


def _open(lab: Lab, *flags: str) -> str:
    return str(lab.egress("open", *flags, check=True).stdout.strip())


def _traffic(lab: Lab, plan: Plan, parent: str) -> Iterator[Row]:
    traffic = Traffic(lab)
    child, plain = load.enforced_cgroup(lab, "--within", parent), traffic.enforced_cgroup()
    for work, mode, unit in LOADS:
        measure = partial(traffic.measure, mode, plan.seconds)
        found = plan.interleave(child=partial(measure, cgroup=child), plain=partial(measure, cgroup=plain))
        yield Row(
            f"{work}, in a child at depth {DEPTH}", unit, found["child"], "a plain run", found["plain"], 0.97
        )


def _start(lab: Lab, plan: Plan, parent: str) -> Row:
    program, visitor = str(Path(sys.executable).with_name("ebpf-egress")), Visitor(lab)

    def timed(*flags: str) -> float:
        return float(
            1000 * visitor(None, "timed", PAUSE, program, "run", "--user=nobody", *flags, "--", "true")
        )

    found = plan.interleave(child=partial(timed, "--within", parent), plain=partial(timed, *POLICY))
    work = f"`run --within -- true`, at depth {DEPTH}"
    return Row(work, "ms", found["child"], "a plain run", found["plain"], at_most=1)
