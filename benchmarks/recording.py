"""Measures what it costs to put each inspected request on record before it leaves.

No setting turns that off, so the peer is a copy of the package in which that one step does nothing.
"""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row
from benchmarks.harness.load import ROOMY, enforced_cgroup, wrk
from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.servers import SMALL, nginx
from ebpf_egress.lab import Lab

HOST = "origin.example.test"
WITHOUT = """
assert FlowAccounting._put_on_record
FlowAccounting._put_on_record = lambda self, size: True
"""


def rows(plan: Plan) -> Iterator[Row]:
    with Lab(broker_workers=1) as ours, Lab(broker_workers=1) as peer:
        source_folder = Path(__file__).parents[1] / "ebpf_egress"
        copy = shutil.copytree(source_folder, peer.dir / "without/ebpf_egress")
        with (copy / "broker/accounting.py").open("a") as source:
            source.write(WITHOUT)
        # A compiled method cannot be replaced, so both nodes run the source.
        ours.env["PYTHONPATH"], peer.env["PYTHONPATH"] = str(source_folder.parent), str(copy.parent)
        cpu: dict[str, list[float]] = {"ours": [], "peer": []}
        labs = {"ours": ours, "peer": peer}
        loads = {
            name: partial(requests, lab, *start(lab), plan.seconds, cpu[name]) for name, lab in labs.items()
        }
        found = Plan(3 * plan.rounds, plan.seconds).interleave(**loads)
        if [any(lab.state_dir.glob("in-flight/*")) for lab in (ours, peer)] != [True, False]:
            raise RuntimeError("the two nodes did not differ in recording")
    work = "Inspected requests, recorded before sending"
    yield Row(work, "requests/s", found["ours"], "not recorded", found["peer"], at_least=0.9)
    yield Row(
        "The worker's CPU time for one", "µs", cpu["ours"][1:], "not recorded", cpu["peer"][1:], at_most=1.1
    )


def start(lab: Lab) -> tuple[Path, int]:
    """Give the cgroup of a run, and the pid of its worker."""
    nginx(lab, HOST)
    lab.start_daemon()
    cgroup = enforced_cgroup(lab, "--allow", f"https://{HOST}{SMALL}", *ROOMY)
    lab.run("curl", "-fsSk", f"https://{HOST}{SMALL}", cgroup=cgroup, check=True)
    return cgroup, lab.status()["node"]["broker_pids"][0]


def requests(lab: Lab, cgroup: Path, worker: int, seconds: float, cpu: list[float]) -> float:
    seconds, before = max(1, round(seconds)), cpu_seconds(worker)
    rate = wrk(lab, f"https://{HOST}{SMALL}", seconds, cgroup=cgroup).requests_per_second
    cpu.append((cpu_seconds(worker) - before) * 1e6 / (rate * seconds))
    return rate
