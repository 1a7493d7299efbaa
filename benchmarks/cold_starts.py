"""Measure the first `run` on a node with no daemon, and a run's first request on one with no worker."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Plan, Row
from benchmarks.harness.servers import SMALL, nginx, use_openssl_defaults
from benchmarks.harness.visitor import Visitor
from ebpf_egress.lab import Lab, wait_for

HOST = "origin.example.test"
PAUSE = 0.1
CURL = f"curl -fsS -o /dev/null -w '%{{time_total}} ' https://{HOST}{SMALL}"


def rows(plan: Plan) -> Iterator[Row]:
    program = str(Path(sys.executable).with_name("ebpf-egress"))
    with Lab() as lab:
        use_openssl_defaults(lab)
        nginx(lab, HOST)
        visitor = Visitor(lab)

        def cold_run() -> float:
            seconds = visitor(
                None, "timed", PAUSE, program, "run", "--user=nobody", f"--allow={HOST}", "--", "true"
            )
            _stop_daemon(lab)
            return float(1000 * seconds)

        found = plan.sliced(2).interleave(
            ours=cold_run, python=lambda: 1000 * visitor(None, "timed", PAUSE, sys.executable, "-c", "pass")
        )
        yield Row(
            "`run -- true` with no daemon up",
            "ms",
            found["ours"],
            "`python -c pass`",
            found["python"],
            at_most=20,
        )

        for when, wait in (("sent at once", 0), ("sent after a second", 1)):
            trials = [_two_requests(lab, wait) for _ in range(plan.rounds)]
            first, second = ([1000 * trial[number] for trial in trials] for number in (0, 1))
            work = f"A run's first inspected request, {when}, with no worker started"
            yield Row(work, "ms", first, "the second", second, at_most=1.5)


def _two_requests(lab: Lab, wait: float) -> list[float]:
    lab.start_daemon()
    script = f"sleep {wait}; {CURL}; {CURL}"
    output = lab.egress("run", f"--allow=https://{HOST}{SMALL}", "--", "sh", "-ec", script, check=True).stdout
    _stop_daemon(lab)
    return [float(word) for word in output.split()]


def _stop_daemon(lab: Lab) -> None:
    wait_for(lambda: not any(run["attached"] for run in lab.status()["runs"]), "the run's release")
    lab.stop_daemon()
