"""Measure how long another run's lookups wait while an operator's heaviest commands are answered."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row, load
from ebpf_egress import client
from ebpf_egress.lab import Lab

RULES = 1000
ENDED_RUNS = 300
# It looks a name up again and again. For each line of input, it prints the longest wait since the last.
WATCHER = """
import select, socket, sys, time
longest = 0
for _ in range(1_000_000):
    started = time.monotonic()
    socket.getaddrinfo("api.example.test", 443, socket.AF_INET)
    longest = max(longest, time.monotonic() - started)
    if select.select([sys.stdin], [], [], 0.002)[0]:
        if not sys.stdin.readline():
            break
        print(1000 * longest, flush=True)
        longest = 0
"""


def rows(plan: Plan) -> Iterator[Row]:
    with Lab() as lab:
        lab.world.place("api.example.test")
        lab.start_daemon()
        config, contract = str(lab.config), _contract(lab, "base")

        def attach() -> str:
            return client.attach(cgroup=lab.cgroup(), contracts=contract, config=config)["id"]

        for _ in range(ENDED_RUNS):
            client.detach(client.finish(attach(), config=config)["id"], config=config)
        watcher = lab.popen(
            sys.executable, "-c", WATCHER, cgroup=load.enforced_cgroup(lab, "--allow", "api.example.test")
        )

        def longest_wait() -> float:
            assert watcher.stdout
            print(file=watcher.stdin, flush=True)
            return float(watcher.stdout.readline())

        def during(command: Callable[[], object]) -> float:
            longest_wait()
            command()
            return longest_wait()

        more, runs = _contract(lab, "more"), [attach() for _ in range(2 * plan.rounds + 2)]
        commands: dict[str, Callable[[], object]] = {
            "nothing": lambda: time.sleep(0.3),
            f"`status --all` over {ENDED_RUNS} ended runs": lambda: client.status(all=True, config=config),
            "`attach`": attach,
            "`widen` by as many again": lambda: client.widen(
                runs.pop(), by="a", ticket="b", contracts=more, config=config
            ),
            "`narrow`": lambda: client.narrow(runs.pop(), ["base-0"], config=config),
        }
        waits = plan.interleave(**{name: partial(during, command) for name, command in commands.items()})
        for name, figures in waits.items():
            yield Row(f"Longest lookup of another run beside {name}, at {RULES:,} rules", "ms", figures)


def _contract(lab: Lab, name: str) -> Path:
    rules = [
        {"id": f"{name}-{n}", "destination": f"https://{name}{n}.example.test/v1/"} for n in range(RULES)
    ]
    return lab.write(f"{name}.yaml", json.dumps({"version": 1, "agent": "large", "rules": rules}))
