"""Measure how long the commands that scripts call most take, from start to exit, with the daemon up."""

import compileall
import sys
from collections.abc import Iterator
from pathlib import Path

import ebpf_egress
from benchmarks.harness import Plan, Row, load
from benchmarks.harness.visitor import Visitor
from ebpf_egress.lab import Lab

# Back to back, one start would ride on the RCU grace period that the last one had waited for.
PAUSE = 0.05


def rows(plan: Plan) -> Iterator[Row]:
    compileall.compile_dir(Path(ebpf_egress.__file__).parent, quiet=1)
    program = str(Path(sys.executable).with_name("ebpf-egress"))
    with Lab() as lab:
        lab.start_daemon()
        visitor = Visitor(lab)

        def compare(work: str, target: float, *words: str) -> Row:
            found = plan.sliced(4).interleave(
                ours=lambda: 1000 * visitor(None, "timed", PAUSE, program, *words),
                python=lambda: 1000 * visitor(None, "timed", PAUSE, sys.executable, "-c", "pass"),
            )
            return Row(work, "ms", found["ours"], "`python -c pass`", found["python"], at_most=target)

        for _ in range(10):
            load.enforced_cgroup(lab, "--allow", "api.example.test")
        yield compare("`status` with ten runs", 6, "status")
        yield compare("`run -- true`", 5, "run", "--user=nobody", "--allow=api.example.test", "--", "true")
