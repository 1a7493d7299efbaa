"""Measure large transfers through an inspected rule over a long link, and the memory of stalled streams.

The client is curl and the origin nginx, whose HTTP/2 window is opened wide so that it limits neither side.
A transfer is timed from its lookup to its last byte, on a new connection.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row
from benchmarks.harness.load import ROOMY, enforced_cgroup
from benchmarks.harness.processes import memory_bytes
from benchmarks.harness.servers import nginx
from ebpf_egress.lab import Lab
from ebpf_egress.lab.impairment import impaired

HOST = "far.example.test"
FILE, FILE_BYTES = "/file", 32 << 20
STALL = Path(__file__).parent / "harness/stall.py"
SETTLED_SECONDS = 1
# The streams may buffer 25 MiB and their growth 32 MiB more. The rest is for copies and the allocator.
STALLED_MEGABYTES = 96
MOST_LONG_ROUNDS = 3


def rows(plan: Plan) -> Iterator[Row]:
    with Lab(broker_workers=1) as lab:
        serve(lab)
        # Otherwise each connection would start from what the one before it, of either kind, had learnt.
        for host in (lab, lab.world):
            host.sysctl("net.ipv4.tcp_no_metrics_save", 1)
        lab.start_daemon()
        for rtt, rounds in (20, plan.rounds), (100, min(plan.rounds, MOST_LONG_ROUNDS)):
            with impaired(lab, rtt=rtt / 1000):
                yield from _transfers(lab, Plan(rounds, plan.seconds), rtt)
        with impaired(lab, rtt=0.1):
            added = memory_of_stalled_streams(lab)
        yield Row(
            "Broker memory added by 100 stalled HTTP/2 streams", "MB", [added], at_most=STALLED_MEGABYTES
        )


def serve(lab: Lab) -> None:
    lab.write(f"www{FILE}", bytes(FILE_BYTES))
    uploads = "location /put/ { root /run; dav_methods PUT; create_full_put_path on; }"
    wide = "client_max_body_size 0; client_body_buffer_size 64m; http2_body_preread_size 32m;"
    nginx(lab, HOST, http2=True, directives=f"{wide} {uploads}")
    lab.egress("ca", check=True)


def memory_of_stalled_streams(lab: Lab) -> float:
    """Return the megabytes that the one worker's peak adds to what it held before."""
    cgroup = enforced_cgroup(lab, "--allow", f"https://{HOST}{FILE}", *ROOMY)
    trust = lab.state_dir / "ca/ca.pem"
    lab.run("curl", "-fsSI", "--cacert", trust, f"https://{HOST}{FILE}", cgroup=cgroup, check=True)
    [worker] = lab.status()["node"]["broker_pids"]

    def peak() -> int:
        return memory_bytes(worker, "VmHWM")

    Path(f"/proc/{worker}/clear_refs").write_text("5")  # Forget the peak so far.
    before, latest = peak(), 0
    with lab.popen(sys.executable, STALL, HOST, FILE, trust, cgroup=cgroup) as client:
        assert client.stdout and client.stderr
        if client.stdout.readline() != "stalled\n":
            raise RuntimeError(f"the streams did not stall: {client.stderr.read()}")
        while latest != (latest := peak()):
            time.sleep(SETTLED_SECONDS)
    return (latest - before) / 1e6


def _transfers(lab: Lab, plan: Plan, rtt: int) -> Iterator[Row]:
    rule = f"{{id: a, destination: {HOST}, methods: [GET, PUT], justification: b}}"
    contract = lab.write("contract.yaml", f"{{version: 1, agent: bench, rules: [{rule}]}}")
    ways = {"download": [f"https://{HOST}{FILE}"], "upload": ["-T", f"www{FILE}", f"https://{HOST}/put/file"]}

    def seconds(words: list[str], enforced: bool) -> float:
        cgroup: Path | None = enforced_cgroup(lab, "-c", contract, *ROOMY) if enforced else None
        trust = lab.state_dir / "ca/ca.pem" if enforced else lab.ca.path
        shown = "%{http_version} %{size_download} %{size_upload} %{time_total}"
        curl = ("curl", "-fsS", "-o", "/dev/null", "--cacert", trust, "-w", shown)
        version, down, up, total = lab.run(*curl, *words, cgroup=cgroup, check=True).stdout.split()
        if f"--http{version}" not in words or int(down) + int(up) < FILE_BYTES:
            raise RuntimeError(f"HTTP/{version} moved {down} and {up} bytes for {words}")
        return float(total)

    for way, words in ways.items():
        for version in ("1.1", "2"):
            transfer = partial(seconds, [f"--http{version}", *words])
            found = plan.interleave(ours=partial(transfer, True), direct=partial(transfer, False))
            work = f"Inspected 32 MiB {way}, HTTP/{version}, {rtt} ms"
            yield Row(work, "s", found["ours"], "direct", found["direct"], at_most=1.15)
