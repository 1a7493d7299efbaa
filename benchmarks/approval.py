"""Measure how soon a held request leaves once it is approved."""

import queue
import time
from collections.abc import Iterator

from benchmarks.harness import Plan, Row, percentile
from ebpf_egress import client
from ebpf_egress.lab import Lab, Reply, Request, wait_for

SAMPLES_A_ROUND = 30
MANY_APPROVALS = 200
AGENT = """
import http.client, sys
for line in sys.stdin:
    connection = http.client.HTTPSConnection(line.strip())
    connection.request("GET", "/")
    print(connection.getresponse().status, flush=True)
"""


def rows(plan: Plan) -> Iterator[Row]:
    """Each sample is a new host, so it includes the lookup, the TCP and TLS handshakes and the logging."""
    with Lab() as lab:
        lab.start_daemon()
        _delays(lab, "warm", 1, once=False)
        for how, once in (("Approval", False), ("Approval with --once", True)):
            runs = (_delays(lab, f"run{n}-{once}".lower(), SAMPLES_A_ROUND, once) for n in range(plan.rounds))
            delays = [delay for run in runs for delay in run]
            work = f"{how} to the held HTTPS request at its origin"
            yield Row(f"{work}, median", "ms", [percentile(delays, 50)])
            yield Row(f"{work}, p99", "ms", [percentile(delays, 99)], at_most=50)
        late = _delays(lab, "late", MANY_APPROVALS + SAMPLES_A_ROUND, once=False)[MANY_APPROVALS:]
        yield Row(f"Approval in a run that has had {MANY_APPROVALS}, median", "ms", [percentile(late, 50)])


def _delays(lab: Lab, label: str, count: int, once: bool) -> list[float]:
    """Approve this many holds of one run, and give the milliseconds until each reached its origin."""
    arrivals: queue.Queue[float] = queue.Queue()

    def origin(_: Request) -> Reply:
        arrivals.put(time.monotonic())
        return Reply()

    hosts, config = [f"host{number}.{label}.example.test" for number in range(count)], str(lab.config)
    lab.world.https(*hosts, app=origin)
    flags = "--allow", "listed.example.test", "--on-deny", "hold"
    agent = lab.egress_popen("run", *flags, "--", "/usr/bin/python3", "-c", AGENT)
    assert agent.stdout
    delays = []
    for host in hosts:
        print(host, file=agent.stdin, flush=True)
        (held,) = wait_for(lambda: client.pending(config=config), "the hold")
        started = time.monotonic()
        client.approve(held["id"], by="dana", ticket="OPS-1", once=once, config=config)
        delays.append(1000 * (arrivals.get(timeout=30) - started))
        if (status := agent.stdout.readline()) != "200\n":
            raise RuntimeError(f"the held request got {status!r}")
    agent.communicate("")
    return delays
