"""Measure 1,000 streams of server-sent events through one worker, beside HAProxy with one thread."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row, load, percentile
from benchmarks.harness.processes import memory_bytes
from benchmarks.harness.servers import haproxy
from ebpf_egress.lab import Lab

HOST, PROXY = "events.example.test", "proxy.example.test"
RUNS, STREAMS, EVENTS_A_SECOND = 2, 1000, 30  # One run may have only 512 connections.
SETTLE_SECONDS, READ_SECONDS = 1.5, 2
MOST_ROUNDS = 3


def rows(plan: Plan) -> Iterator[Row]:
    memory: dict[str, list[float]] = {"ours": [], "HAProxy": [], "direct": []}

    def delay(way: str) -> float:
        milliseconds, kilobytes = _trial(way)
        memory[way].append(kilobytes)
        return milliseconds

    rounds = Plan(min(plan.rounds, MOST_ROUNDS), plan.seconds, warm_up=False)
    found = rounds.interleave(**{way: partial(delay, way) for way in memory})
    work = f"{STREAMS:,} event streams of {EVENTS_A_SECOND} a second"
    ours, theirs = (
        [p99 - base for p99, base in zip(found[way], found["direct"], strict=True)]
        for way in ("ours", "HAProxy")
    )
    yield Row(f"{work}, p99 added delay", "ms", ours, "HAProxy", theirs, at_most=2)
    yield Row(f"{work}, memory for each", "kB", memory["ours"], "HAProxy", memory["HAProxy"], at_most=2)
    yield Row(f"{work}, p99 delay with no proxy", "ms", found["direct"])


def _trial(way: str) -> tuple[float, float]:
    """Give the p99 delay and the memory for each stream. Every trial has new processes."""
    with Lab(broker_workers=1) as lab, contextlib.ExitStack() as readers:
        program = load.compile_c(lab, load.HERE / "streams.c", "-pthread", "-lssl", "-lcrypto")
        origin = lab.world.place(HOST)
        serve = program, "serve", origin, 443, lab.ca.issue(HOST).both, EVENTS_A_SECOND
        server = lab.world.serve(*serve, port=443)
        cgroups: list[Path | None] = [None] * RUNS
        name, proxy = HOST, None
        if way == "ours":
            lab.start_daemon()
            cgroups = [
                load.enforced_cgroup(lab, "--allow", f"https://{HOST}/events", *load.ROOMY) for _ in cgroups
            ]
        elif way == "HAProxy":
            name, proxy = PROXY, _haproxy(lab, origin)
        lab.run(program, "read", name, 443, 1, "0", input="\n", cgroup=cgroups[0], check=True)
        proxy = lab.status()["node"]["broker_pids"][0] if way == "ours" else proxy
        before = memory_bytes(proxy) if proxy else 0
        words = program, "read", name, 443, STREAMS // RUNS, READ_SECONDS
        clients = [readers.enter_context(lab.popen(*words, cgroup=cgroup)) for cgroup in cgroups]

        def lines() -> list[str]:
            found = [client.stdout.readline() for client in clients if client.stdout]
            if not all(found):
                raise RuntimeError(f"the streams failed: {[client.communicate()[1] for client in clients]}")
            return found

        lines()
        print(file=server.stdin, flush=True)
        time.sleep(SETTLE_SECONDS)
        for client in clients:
            print(file=client.stdin, flush=True)
        delays = [int(word) for line in lines() for word in line.split()]
        added = memory_bytes(proxy) - before if proxy else 0
    if len(delays) < 0.9 * STREAMS * EVENTS_A_SECOND * READ_SECONDS:
        raise RuntimeError(f"only {len(delays):,} events came, with {way}")
    return percentile(delays, 99) / 1000, added / STREAMS / 1000


def _haproxy(lab: Lab, origin: str) -> int:
    lab.world.dns.set(PROXY, lab.address)
    sections = f"""
        listen events
            mode http
            option http-no-delay
            bind {lab.address}:443 ssl crt {lab.ca.issue(PROXY).both}
            server origin {origin}:443 ssl verify required ca-file {lab.ca.path} verifyhost {HOST}
    """
    return haproxy(lab, sections, 443).pid
