"""Times reading one run's events from a large audit log and from a small one, and writing them."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Plan, Row
from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.writer import AuditLog
from ebpf_egress.model.events import Charge, DecisionEvent, EventDestination, Process

SMALL, LARGE = 10_000, 1_000_000
WANTED = 200
CONCURRENT_RUNS = 50
PER_WRITE = 100
PER_MAINTAIN = 5_000
QUERIES = 25


def rows(plan: Plan) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        fill(small, SMALL)
        written = fill(large, LARGE)
        found = plan.interleave(large=partial(fetch, large), small=partial(fetch, small))
    work = f"One run's {WANTED} events from a log of a million"
    yield Row(work, "ms", found["large"], "a log of ten thousand", found["small"], at_most=2)
    yield Row("Events sealed, written and indexed", "events/s", [written])


def fill(folder: str, count: int) -> float:
    """The wanted run is spread evenly over the whole log, which is the index's worst case."""
    log, spent = AuditLog(folder, "node-1", None), 0.0
    for first in range(0, count, PER_WRITE):
        events = [
            decision("wanted" if n % (count // WANTED) == 0 else f"r-{n // SMALL}-{n % CONCURRENT_RUNS}", n)
            for n in range(first, first + PER_WRITE)
        ]
        began = time.perf_counter()
        log.extend(events)
        if first % PER_MAINTAIN == 0:
            log.maintain()
        spent += time.perf_counter() - began
    log.close()
    return count / spent


def fetch(folder: str) -> float:
    began = time.perf_counter()
    for _ in range(QUERIES):
        if (count := len(list(query.events(folder, run="wanted")))) != WANTED:
            raise RuntimeError(f"the query gave {count} events of {WANTED}")
    return (time.perf_counter() - began) / QUERIES * 1000


def decision(run: str, number: int) -> DecisionEvent:
    return DecisionEvent(
        run_id=run,
        agent="intake-classifier",
        identity="user:alice",
        decision="allow",
        reason="allowed",
        layer="http",
        protocol="tcp",
        destination=EventDestination("api.example.test", "203.0.113.10", 443),
        class_="third-party-api",
        method="GET",
        path=f"/v1/records/{number}",
        capability="read-only-fetch",
        rule="records",
        process=Process(311, "curl"),
        debit=Charge(bytes_out=96),
        remaining={"bytes_out": 1_047_000, "destinations": 4, "window": 1788},
    )
