"""Measure traffic that the interface hook judges and debits, from a guest behind a routed veth."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Plan, Row
from benchmarks.harness.traffic import SLICES, Traffic
from ebpf_egress.lab import Lab

LOADS = (
    ("Bulk TCP upload, interface hook", "upload", "Gbit/s", 0.95),
    ("Bulk TCP download, interface hook", "download", "Gbit/s", 0.95),
    ("New connections, interface hook", "connections", "/s", None),
)


def rows(plan: Plan) -> Iterator[Row]:
    plan = plan.sliced(SLICES)
    with Lab() as lab:
        lab.start_daemon()
        traffic = Traffic(lab)
        for work, mode, unit, target in LOADS:
            measure = partial(traffic.measure, mode, plan.seconds)
            found = plan.interleave(
                ours=partial(measure, traffic.enforced_guest()), bare=partial(measure, lab.guest())
            )
            yield Row(work, unit, found["ours"], "unenforced", found["bare"], at_least=target)
        for run in lab.status()["runs"]:
            if run["denials"] or not run["budget"]["bytes_out"]["used"]:
                raise RuntimeError(f"the load was not enforced as it should be: {run}")
