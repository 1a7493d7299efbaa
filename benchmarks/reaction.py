"""Measure how soon a refusal reaches the agent, and how soon the end of a budget reaches an operator."""

import json
import queue
import time
from collections.abc import Iterator

from benchmarks.harness import Plan, Row, load, percentile
from benchmarks.harness.visitor import Visitor
from ebpf_egress import client
from ebpf_egress.lab import Lab, Reply, Request

SAMPLES_A_ROUND = 30
PAUSE = 0.02


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as lab:
        arrivals: queue.Queue[tuple[float, Request]] = queue.Queue()

        def pager(request: Request) -> Reply:
            arrivals.put((time.monotonic(), request))
            return Reply()

        lab.world.https("pager.example.test", app=pager)
        lab.configure(notify=[{"webhook": "https://pager.example.test/"}])
        lab.start_daemon()
        visitor = Visitor(lab)
        samples = plan.rounds * SAMPLES_A_ROUND
        yield from _refusals(lab, visitor, samples)

        address = lab.world.udp(None, 9000).address
        delays = []
        for _ in range(samples):
            cgroup = lab.cgroup()
            allow = [f"udp://{address}:9000"]
            run = client.attach(cgroup=cgroup, allow=allow, max_bytes=100, config=str(lab.config))["id"]
            exhausted = visitor(cgroup, "overspend", address, 9000, 101)
            notice: dict[str, object] = {}
            while (notice.get("run_id"), notice.get("state")) != (run, "budget_exhausted"):
                arrived, request = arrivals.get(timeout=30)
                notice = json.loads(request.body)
            delays.append(1000 * (arrived - exhausted))
        work = "Budget exhausted to HTTPS webhook received"
        yield Row(f"{work}, median", "ms", [percentile(delays, 50)])
        yield Row(f"{work}, p99", "ms", [percentile(delays, 99)], at_most=50)


def _refusals(lab: Lab, visitor: Visitor, samples: int) -> Iterator[Row]:
    name = "api.example.test"
    origin = lab.world.https(name)
    cgroup = load.enforced_cgroup(lab, "--allow", name)
    for work, attempt in (
        ("Refusal of a connect()", ("refused_connect", origin.address, 22)),
        ("Reset after a wrong server name", ("refused_hello", name, "other.example.test")),
    ):
        delays = []
        for _ in range(samples):
            time.sleep(PAUSE)
            delays.append(1000 * visitor(cgroup, *attempt))
        yield Row(f"{work}, p99", "ms", [percentile(delays, 99)])
