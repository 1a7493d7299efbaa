"""Measure one run's latency while its neighbour floods, and the daemon's memory over many short runs."""

import collections
import contextlib
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import neighbours
from benchmarks.harness import Plan, Row, percentile
from benchmarks.harness.load import ROOMY, enforced_cgroup
from benchmarks.harness.servers import nginx
from ebpf_egress import client
from ebpf_egress.lab import Lab

PYTHON = ("/usr/bin/python3", "-S", neighbours.__file__)
FLOOD_ROUNDS = 3
WARM_RUNS = 500
SHORT_RUNS = 5000
# Each line names a cgroup: go there, use every path, be denied, and come home.
VISITOR = """
import socket, sys
from pathlib import Path
from neighbours import PATHS, fetch
for cgroup in sys.stdin:
    Path(cgroup.strip(), "cgroup.procs").write_text("0")
    for host in PATHS.values():
        fetch(host)
    with socket.socket() as sock:
        assert sock.connect_ex(("192.0.2.1", 80))
    Path(sys.argv[1], "cgroup.procs").write_text("0")
    print("done", flush=True)
"""


def rows(plan: Plan) -> Iterator[Row]:
    with _node() as lab:
        yield from _beside_floods(lab, plan)
    with _node() as lab:
        yield _memory(lab)


@contextlib.contextmanager
def _node() -> Iterator[Lab]:
    with Lab(broker_workers=1) as lab:
        for name in neighbours.PATHS.values():
            nginx(lab, name)
        lab.world.dns.set(f"*.{neighbours.ZONE}", lab.world.new_address())
        lab.start_daemon()
        yield lab


def _beside_floods(lab: Lab, plan: Plan) -> Iterator[Row]:
    quiet = enforced_cgroup(lab, *neighbours.POLICY, *ROOMY)
    floods = [None, *neighbours.FLOODS]
    p99: dict[tuple[str, str | None], list[float]] = collections.defaultdict(list)
    for number in range(min(plan.rounds, FLOOD_ROUNDS)):
        for flood in floods[:: -1 if number % 2 else 1]:
            with _flooding(lab, flood) if flood else contextlib.nullcontext():
                for path in neighbours.PATHS:
                    timed = lab.run(*PYTHON, path, str(plan.seconds / 2), cgroup=quiet, check=True).stdout
                    p99[path, flood].append(percentile([float(line) * 1000 for line in timed.split()], 99))
    for path in neighbours.PATHS:
        for flood in neighbours.FLOODS:
            work = f"p99 of a {path} request, beside a flood of {flood.replace('_', ' ')}"
            yield Row(work, "ms", p99[path, flood], "alone", p99[path, None], at_most=3)


@contextlib.contextmanager
def _flooding(lab: Lab, kind: str) -> Iterator[None]:
    config, cgroup = str(lab.config), lab.cgroup()
    run = client.attach(cgroup=cgroup, allow=neighbours.POLICY[1::2], config=config)["id"]
    flooder = lab.popen(*PYTHON, kind, 120, cgroup=cgroup)
    _expect(flooder, "flooding")
    yield
    if flooder.poll() is not None:
        raise RuntimeError(f"the flood of {kind} did not last")
    flooder.communicate()
    if client.finish(run, config=config)["state"] != "completed":
        raise RuntimeError(f"the flood of {kind} ended its run")
    client.detach(run, config=config)


def _memory(lab: Lab) -> Row:
    config, cgroup = str(lab.config), lab.cgroup()
    words = ("/usr/bin/python3", "-BSc", VISITOR, lab.cgroup())
    visitor = lab.popen(*words, cwd=Path(neighbours.__file__).parent)

    def megabytes_after(runs: int) -> float:
        for _ in range(runs):
            run = client.attach(cgroup=cgroup, allow=neighbours.POLICY[1::2], config=config)["id"]
            print(cgroup, file=visitor.stdin, flush=True)
            _expect(visitor, "done")
            client.finish(run, config=config)
            client.detach(run, config=config)
        node = client.status(config=config)["node"]
        assert node["pid"], "the daemon is down"
        return sum(map(_resident_megabytes, [node["pid"], *node["broker_pids"]]))

    before, after = megabytes_after(WARM_RUNS), megabytes_after(SHORT_RUNS)
    work = f"Memory of daemon and broker after {SHORT_RUNS:,} more short runs"
    return Row(work, "MB", [after], f"after the first {WARM_RUNS}", [before], at_most=1.1)


def _resident_megabytes(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def _expect(process: subprocess.Popen[str], word: str) -> None:
    assert process.stdout
    if process.stdout.readline().strip() != word:
        raise RuntimeError(f"a sandbox's script failed: {process.communicate()[1]}")
