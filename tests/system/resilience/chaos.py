"""Kill and upgrade the daemon at seeded moments under mixed load, and check that nothing opened.

The seed fixes the order of the blows and the waits before them, but not how the load falls between.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ebpf_egress.errors import UnknownRun
from ebpf_egress.kernel import programs
from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.lab.witness import Witness
from tests.system.resilience import load
from tests.system.resilience.daemon import Daemon
from tests.system.resilience.helpers import chain_verifies, hooked_programs, next_release
from tests.system.resilience.lanes import PATIENCE, Lane, ask

HOOKS = ("run", "cgroup", "interface")
DIMENSIONS = ("bytes_out", "destinations", "names", "window")
SMALL_BUDGET = 40_000
WHILE_STARTING = 0.3
WORKER_FIRST = 0.15


class Lookout(Witness):
    def strays(self, listed):
        """The packets since the last call that should not have arrived."""
        packets = self.packets()
        self._seen.clear()
        return [packet for packet in packets if packet.address not in listed or load.MARK in packet.payload]


class Chaos:
    def __init__(self, lab, seed):
        self.lab, self.dice = lab, random.Random(seed)
        self.daemon = Daemon(lab)
        lab.resolv_conf.write_text(f"nameserver {load.UPSTREAM}\noptions timeout:1\n")
        self.tally = collections.Counter()
        self.long_lanes = [Lane(lab, f"long-{hook}", hook, 1 << 40) for hook in HOOKS]
        self.short_lanes = [Lane(lab, f"short-{hook}", hook, SMALL_BUDGET) for hook in ("run", "cgroup")]
        self.lanes = self.long_lanes + self.short_lanes
        self.listed = {lab.world.dns.address}.union(*(lane.addresses for lane in self.lanes))
        self.releases = [programs.OBJECT, next_release(lab)]
        self.install(self.releases[0])
        lab.configure(programs=lab.dir / "installed.bpf.o")
        self.lookout = Lookout(lab.world, "eth0")
        self.highest = collections.defaultdict(int)
        self.received = {}
        self.over = threading.Event()

    def install(self, release):
        """In one step, since a `run` may start a daemon at any moment."""
        (self.lab.dir / "staged").symlink_to(release)
        (self.lab.dir / "staged").rename(self.lab.dir / "installed.bpf.o")

    def prove_the_probe(self):
        """Without the enforcer, the lookout sees each thing that it must never see with it."""
        lane, seen = Lane(self.lab, "control", None, 0), set()
        trespassed = (self.lab.world.place(f"{label}.control.example.test") for label in ("api", "tunnel"))
        wanted = {*load.PORTAL, load.UPSTREAM, *trespassed}
        lane.start_unenforced()

        def saw_all():
            seen.update(packet.address for packet in self.lookout.strays(self.listed | lane.addresses))
            return wanted <= seen

        wait_for(saw_all, "the unenforced probe", PATIENCE)
        lane.stop()
        self.listed |= lane.addresses
        self.lookout.strays(self.listed)

    def run(self, kills, upgrades):
        self.prove_the_probe()
        for lane in self.long_lanes:
            self.daemon.await_ready()  # The first `run` keeps it from retiring.
            lane.start()
        self.await_work()
        blows = [self.kill] * kills + [self.upgrade] * upgrades
        self.dice.shuffle(blows)
        with ThreadPoolExecutor() as pool:
            churn = [pool.submit(self.churn, lane) for lane in self.short_lanes]
            try:
                for number, blow in enumerate(blows, 1):
                    blow()
                    assert self.lookout.strays(self.listed) == []
                    for future in filter(lambda future: future.done(), churn):
                        future.result()
                    if not number % 20:
                        print(time.strftime("%X"), f"{number} of {len(blows)}", flush=True)
            finally:
                self.over.set()
                self.await_daemon()
            for future in churn:
                future.result()
        self.await_work()
        for lane in self.long_lanes:
            self.received[lane.run] = lane.stop()
            assert lane.process.returncode == 0, lane.complaint
        self.check_the_outcome()
        return self.tally

    def await_daemon(self):
        pid = self.daemon.await_ready()
        status = ask(self.lab, "status")
        assert status["node"]["pid"] == pid, self.daemon.output()
        for run in status["runs"]:
            self.never_refunded("status", run["id"], run["budget"])
        return status["node"]

    def kill(self):
        early, worker_first, moment = (self.dice.random() for _ in range(3))
        if early < WHILE_STARTING:
            self.daemon.await_starting()
            time.sleep(self.daemon.start_seconds * moment)
            self.tally["kills before it was ready"] += not self.lab.daemon_pid()
        else:
            self.await_daemon()
            time.sleep(moment)
            for pid in ask(self.lab, "status")["node"]["broker_pids"][: worker_first < WORKER_FIRST]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    self.tally["kills of a broker worker"] += 1
                time.sleep(moment / 2)
        self.daemon.end(signal.SIGKILL)
        self.tally["kills of the daemon"] += 1

    def upgrade(self):
        self.await_daemon()
        time.sleep(self.dice.random())
        before = hooked_programs(cgroup := self.long_lanes[HOOKS.index("cgroup")].cgroup)
        self.releases.reverse()
        self.install(self.releases[0])
        self.daemon.end(signal.SIGTERM)
        self.await_daemon()
        assert all(len(ids) == 1 and ids != before[hook] for hook, ids in hooked_programs(cgroup).items())
        self.await_work()
        self.tally["upgrades"] += 1

    def churn(self, lane):
        """Runs that start and exhaust their budgets at any moment, with the daemon up or not."""
        while not self.over.is_set():
            lane.start()
            if lane.hook == "run":
                # 125: the daemon died as it started the run, and then the command must not have started.
                assert lane.process.wait(PATIENCE) in (123, 125), lane.process.stderr.read()
            else:
                ask(self.lab, "wait", run=lane.run)
            self.received[lane.run] = lane.stop()
            assert self.received[lane.run] <= (0 if lane.process.returncode == 125 else lane.limit)

    def await_work(self):
        """Every kind of work succeeds again, on the one connection that is never remade too."""
        before = {(lane, kind): lane.done(kind) for lane in self.long_lanes for kind in (*load.WORK, "probe")}
        for (lane, kind), count in before.items():
            wait_for(lambda a=lane, k=kind, n=count: a.done(k) > n, f"{kind} in {lane.name}", 60)

    def never_refunded(self, source, run, budget):
        for dimension in DIMENSIONS:
            used, limit = budget[dimension]["used"], budget[dimension]["limit"]
            assert self.highest[source, run, dimension] <= used <= limit, (source, run, dimension, budget)
            self.highest[source, run, dimension] = used

    def check_the_outcome(self):
        lab = self.lab
        wait_for(lambda: not ask(lab, "status")["runs"], "every run to be closed")
        events = lab.events()
        starts, ends = ([e for e in events if e["event"] == kind] for kind in ("run_started", "run_ended"))
        started = [event["run_id"] for event in starts]
        assert sorted(set(started)) == sorted(started) == sorted(event["run_id"] for event in ends)
        for event in events:
            if event["event"] in ("summary", "run_ended"):
                self.never_refunded("log", event["run_id"], event["budget"])
        for event in ends:
            self.never_refunded("status", event["run_id"], event["budget"])
            self.tally[f"runs {event['state']}"] += 1
        for run, received in self.received.items():
            assert received <= self.highest["log", run, "bytes_out"], run
            with contextlib.suppress(UnknownRun):
                self.tally["runs that do not reconcile"] += not ask(lab, "reconcile", run=run)["ok"]
        assert self.tally["runs budget_exhausted"]
        assert self.lookout.strays(self.listed) == []
        assert "Traceback" not in self.daemon.output(), self.daemon.output()
        assert chain_verifies(lab)
        self.tally["audit events"] = len(events)
        for kind in (*load.WORK, "probe"):
            self.tally[f"steps: {kind}"] = sum(lane.done(kind) for lane in self.lanes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--upgrades", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with Lab() as lab:
        tally = Chaos(lab, args.seed).run(args.kills, args.upgrades)
    for name, count in sorted(tally.items()):
        print(f"{count:>10,}  {name}")
    print(
        f"Seed {args.seed}: nothing unlisted arrived, no budget was exceeded or refunded, the chain verifies."
    )


if __name__ == "__main__":
    main()
