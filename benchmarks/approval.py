"""Measure how soon a held request leaves once it is approved."""

import queue
import time
from collections.abc import Iterator

from benchmarks.harness import Plan, Row, percentile
from ebpf_egress import client
from ebpf_egress.lab import Lab, Reply, Request, wait_for

SAMPLES_A_ROUND = 30
AGENT = """
import http.client, sys
for line in sys.stdin:
    connection = http.client.HTTPSConnection(line.strip())
    connection.request("GET", "/")
    print(connection.getresponse().status, flush=True)
"""


def rows(plan: Plan) -> Iterator[Row]:
    """Each sample is a new host, so it includes the lookup, the TCP and TLS handshakes and the logging."""
    arrivals: queue.Queue[float] = queue.Queue()

    def origin(_: Request) -> Reply:
        arrivals.put(time.monotonic())
        return Reply()

    with Lab() as lab:
        samples, config = plan.rounds * SAMPLES_A_ROUND, str(lab.config)
        lab.start_daemon()
        for how, once in (("Approval", False), ("Approval with --once", True)):
            hosts = [f"host{number}.{once}.example.test".lower() for number in range(samples + 1)]
            lab.world.https(*hosts, app=origin)
            flags = "--allow", "listed.example.test", "--on-deny", "hold", "--max-destinations", "unlimited"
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
            work = f"{how} to the held HTTPS request at its origin"
            yield Row(f"{work}, median", "ms", [percentile(delays[1:], 50)])
            yield Row(f"{work}, p99", "ms", [percentile(delays[1:], 99)], at_most=50)
