"""Times `reach` for one host over a log of ten million events and one of a million, and takes its memory."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial

from benchmarks.harness import Plan, Row
from benchmarks.log_query import decision
from ebpf_egress.audit.log.checkpoints import CheckpointSigner
from ebpf_egress.audit.log.keys import NodeKey
from ebpf_egress.audit.log.writer import AuditLog
from ebpf_egress.model.events import Event, EventDestination, RunEnded, RunStarted
from ebpf_egress.model.status import DestinationTotal, Usage
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble

SMALL, LARGE = 1_000_000, 10_000_000
RUN_EVENTS = 1000
CONCURRENT_RUNS = 50
WANTED, WANTED_RUNS = "drop.example.test", 20
OTHER_HOSTS = 200
# `ru_maxrss` would start from this process's own size, which a child inherits.
COMMAND = """
from ebpf_egress.cli.main import main
main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def rows(plan: Plan) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        fill(small, SMALL)
        fill(large, LARGE)
        peaks: dict[str, list[float]] = {small: [], large: []}
        found = plan.interleave(
            large=partial(ask, large, peaks[large]), small=partial(ask, small, peaks[small])
        )
    work = f"`reach` for the host of {WANTED_RUNS} runs, in ten million events"
    yield Row(work, "ms", found["large"], "in a million", found["small"], at_most=3)
    yield Row("Its peak memory", "MB", peaks[large][1:], "in a million", peaks[small][1:], at_most=1.2)


def fill(folder: str, count: int) -> None:
    """The wanted runs are spread evenly over the log, and each is interleaved with other runs."""
    log = AuditLog(f"{folder}/audit", "node-1", None, signer=CheckpointSigner(NodeKey(folder)))
    runs = count // RUN_EVENTS
    for first in range(0, runs, CONCURRENT_RUNS):
        hosts = {
            f"r-{n}": WANTED if n % (runs // WANTED_RUNS) == 0 else f"api-{n % OTHER_HOSTS}.example.test"
            for n in range(first, first + CONCURRENT_RUNS)
        }
        log.extend([started(run, host) for run, host in hosts.items()])
        requests = [request(run, host) for run, host in hosts.items()]
        for number in range(RUN_EVENTS - 2):
            log.extend(requests)
            if not number % 100:
                log.maintain()
        log.extend([ended(run, host) for run, host in hosts.items()])
    log.close()


def ask(folder: str, peaks: list[float]) -> float:
    """Run the whole command, as a reviewer does."""
    began = time.perf_counter()
    command = [sys.executable, "-c", COMMAND, "reach", WANTED, "--dir", folder, "--json"]
    output, peak = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    spent, answer = time.perf_counter() - began, json.loads(output)
    if not answer["complete"] or [run["bytes_out"] for run in answer["runs"]] != [_sent()] * WANTED_RUNS:
        raise RuntimeError(f"the answer is wrong: {answer}")
    peaks.append(int(peak) * 1024 / 1e6)
    return spent * 1000


def _sent() -> int:
    return (RUN_EVENTS - 2) * decision("", 0).debit.bytes_out


@cache
def policy(host: str) -> Policy:
    allowed = [f"{host}/v1/", "*.packages.example.test", "model.example.test"]
    return assemble({"allow": allowed}, lambda path: [], time.time())


def started(run: str, host: str) -> Event:
    return RunStarted(
        run_id=run,
        agent="intake-classifier",
        policy=policy(host).to_stored(),
        policy_hash=policy(host).hash,
        on_terminal="kill",
        observe=False,
        task=None,
        parent=None,
        hook="run",
    )


def request(run: str, host: str) -> Event:
    event = decision(run, 0)
    event.destination, event.flow = EventDestination(host, "203.0.113.10", 443), 1 << 51
    return event


def ended(run: str, host: str) -> Event:
    return RunEnded(
        run_id=run,
        agent="intake-classifier",
        state="completed",
        reason=None,
        budget={"bytes_out": Usage(used=_sent(), limit=None), "destinations": Usage(used=1, limit=None)},
        denials=0,
        destinations=[DestinationTotal(host=host, ip=None, port=443, bytes_out=_sent(), counted=True)],
        denied=[],
        exit_status=0,
    )
