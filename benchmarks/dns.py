"""Measure cached lookups a second, through steering and our resolver, beside dnsmasq on the same node."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Plan, Row
from benchmarks.harness.load import ROOMY, enforced_cgroup
from ebpf_egress.lab import Lab

NAMES = 100
IN_FLIGHT = 64


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as lab:
        names = [f"n{n}.example.test" for n in range(NAMES)]
        for name in names:
            lab.world.dns.set(name, lab.world.new_address(), ttl=3600)
        queries = lab.write("queries", "".join(f"{name} A\n" for name in names))
        lab.start_daemon()
        cgroup = enforced_cgroup(lab, "--allow", "*.example.test", *ROOMY)
        flags = ("--keep-in-foreground", "--conf-file=", "--no-hosts", "--pid-file=", "--bind-interfaces")
        lab.serve("dnsmasq", *flags, f"--listen-address={lab.address}", port=53)
        found = plan.interleave(
            ours=lambda: dnsperf(lab, lab.world.dns.address, queries, plan.seconds, cgroup=cgroup),
            peer=lambda: dnsperf(lab, lab.address, queries, plan.seconds),
        )
        # A name may be sent again while its first answer is on the way, but no more than that.
        if len(lab.world.dns.queries) > 10 * NAMES:
            raise RuntimeError("the answers did not come from the caches")
        yield Row("Cached lookups", "queries/s", found["ours"], "dnsmasq", found["peer"], at_least=1)


def dnsperf(lab: Lab, server: str, queries: Path, seconds: float, **options: Any) -> float:
    flags = ("-s", server, "-d", queries, "-l", str(seconds), "-q", IN_FLIGHT)
    output = lab.run("dnsperf", *flags, check=True, **options).stdout
    figures = dict(re.findall(r"^  (\w[\w ]+): +(?:NOERROR )?([\d.]+)", output, re.MULTILINE))
    if figures.get("Response codes") != figures["Queries sent"]:
        raise RuntimeError(f"not every query to {server} was answered with NOERROR:\n{output}")
    return float(figures["Queries per second"])
