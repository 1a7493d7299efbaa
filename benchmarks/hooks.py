"""Measure the time in each hook by the kernel's own statistics, which include its two clock readings."""

import os
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Plan, Row, pins
from benchmarks.harness.traffic import Traffic
from ebpf_egress.kernel import libbpf
from ebpf_egress.lab import Lab

BPF_STATS_RUN_TIME = 0
HOOKS = (
    ("Hook on socket()", "on_socket", "connections"),
    ("Hook on connect()", "on_connect4", "connections"),
    ("Hook on a packet out, with its debit", "on_egress", "upload"),
    ("Hook on a packet in", "on_ingress", "download"),
)


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as lab:
        lab.start_daemon()
        traffic = Traffic(lab)
        cgroup = traffic.enforced_cgroup()

        def nanoseconds(program: str, mode: str) -> float:
            pin = pins.folder(lab) / "programs" / program
            before = pins.facts(pin)
            traffic.measure(mode, plan.seconds / 5, cgroup=cgroup)
            after = pins.facts(pin)
            time, calls = (int(after[fact]) - int(before[fact]) for fact in ("run_time_ns", "run_cnt"))
            return time / calls

        # Statistics cost every BPF program on the machine a little, and only while this descriptor is open.
        lab.site.cleanup.callback(
            os.close, libbpf.checked(libbpf.library().bpf_enable_stats(BPF_STATS_RUN_TIME))
        )
        found = plan.interleave(
            **{work: partial(nanoseconds, program, mode) for work, program, mode in HOOKS}
        )
    for work, figures in found.items():
        yield Row(work, "ns", figures)
