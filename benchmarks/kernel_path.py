"""Measure traffic that the cgroup hooks judge and debit with no user space in its way."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Plan, Row, load, servers
from benchmarks.harness.traffic import SLICES, Traffic
from ebpf_egress.lab import Lab

LOADS = (
    ("Bulk TCP upload", "upload", "Gbit/s", 0.98),
    ("Bulk TCP download", "download", "Gbit/s", 0.98),
    ("Bulk TLS upload on a tunnel", "tls-upload", "Gbit/s", 0.98),
    ("New connections", "connections", "/s", 0.93),
)


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as lab:
        servers.use_openssl_defaults(lab)
        lab.start_daemon()
        yield from _beside_unenforced(lab, Plan(2 * plan.rounds, plan.seconds).sliced(SLICES))
        yield _small_requests(lab, plan)
        for run in lab.status()["runs"]:
            if run["denials"] or not run["budget"]["bytes_out"]["used"]:
                raise RuntimeError(f"the load was not enforced as it should be: {run}")


def _beside_unenforced(lab: Lab, plan: Plan) -> Iterator[Row]:
    traffic = Traffic(lab)
    plain = lab.cgroup()  # A sandbox is in a cgroup anyway, and the kernel's accounting for one has a cost.
    for work, mode, unit, target in LOADS:
        measure = partial(traffic.measure, mode, plan.seconds)
        found = plan.interleave(
            ours=partial(measure, cgroup=traffic.enforced_cgroup()), bare=partial(measure, cgroup=plain)
        )
        yield Row(work, unit, found["ours"], "unenforced", found["bare"], at_least=target)
    for work, mode, unit, _ in (LOADS[0], LOADS[-1]):
        measure = partial(traffic.measure, mode, plan.seconds)
        found = plan.interleave(
            one=partial(measure, cgroup=lab.cgroup()), other=partial(measure, cgroup=plain)
        )
        yield Row(
            f"Control: {work[0].lower()}{work[1:]} with no hook",
            unit,
            found["one"],
            "unenforced",
            found["other"],
        )


def _small_requests(lab: Lab, plan: Plan) -> Row:
    name = "origin.example.test"
    proxy = servers.sni_proxy(lab, servers.nginx(lab, name))
    cgroup = load.enforced_cgroup(lab, "--allow", name, *load.ROOMY)
    found = plan.interleave(
        ours=lambda: load.wrk(lab, f"https://{name}{servers.SMALL}", plan.seconds, cgroup=cgroup)[0],
        proxy=lambda: load.wrk(lab, proxy + servers.SMALL, plan.seconds)[0],
    )
    peer = "HAProxy checking SNI"
    return Row("Small TLS requests on a tunnel", "/s", found["ours"], peer, found["proxy"], at_least=1.15)
