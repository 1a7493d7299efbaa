"""Strike a node with seeded faults under mixed load, and check that nothing opened or was lost.

The seed fixes the order of the faults and the waits before them, but not how the load falls between.
The sleeps here wait for nothing: they choose the moment at which a fault strikes.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ebpf_egress.errors import EgressError, UnknownRun
from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.lab.witness import Witness
from tests.support.internals import BPF_OBJECT, attached_programs, out_of_descriptors
from tests.support.processes import stalled
from tests.system.resilience import load
from tests.system.resilience.daemon import WatchedDaemon
from tests.system.resilience.faults import SmallDisk, damage
from tests.system.resilience.helpers import chain_verifies, next_release
from tests.system.resilience.workloads import TIMEOUT, Workload, ask, insist

HOOKS = ("run", "cgroup", "interface")
DIMENSIONS = ("bytes_out", "destinations", "names", "window")
SMALL_BUDGET = 40_000
WHILE_STARTING = 0.3
WORKER_FIRST = 0.15
DISK_MEBIBYTES = 256
# A traceback may name the fault that we cause. The second is from an event loop that could not be made.
NO_DESCRIPTORS = "Too many open files|no attribute '_ssock'"


class StrayWitness(Witness):
    def strays(self, listed):
        """Return the packets since the last call that should not have arrived."""
        packets = self.packets()
        self._seen.clear()
        return [packet for packet in packets if packet.address not in listed or load.MARK in packet.payload]


class Chaos:
    def __init__(self, lab, seed):
        self.lab, self.rng = lab, random.Random(seed)
        self.disk = SmallDisk.for_all_state(lab, DISK_MEBIBYTES)
        self.daemon = WatchedDaemon(lab)
        lab.resolv_conf.write_text(f"nameserver {load.UPSTREAM}\noptions timeout:1\n")
        self.counts = collections.Counter()
        self.long_workloads = [Workload(lab, f"long-{hook}", hook, 1 << 40) for hook in HOOKS]
        self.short_workloads = [
            Workload(lab, f"short-{hook}", hook, SMALL_BUDGET) for hook in ("run", "cgroup")
        ]
        self.restarting = Workload(lab, "restarting", "cgroup", 1 << 40)
        self.workloads = [*self.long_workloads, *self.short_workloads, self.restarting]
        self.listed = {lab.world.dns.address}.union(*(workload.addresses for workload in self.workloads))
        self.releases = [BPF_OBJECT, next_release(lab)]
        self.install(self.releases[0])
        lab.configure(programs=lab.dir / "installed.bpf.o")
        self.witness = StrayWitness(lab.world, "eth0")
        self.highest = collections.defaultdict(int)
        self.received = {}
        self.true_ends = {}  # This has the state and reason with which each run must be recorded.
        self.held_tasks = []  # This has the flags of each run that exhausted its budget.
        self.over = threading.Event()

    def install(self, release):
        """Switch the programs in one step, since a `run` may start a daemon at any moment."""
        (self.lab.dir / "staged").symlink_to(release)
        (self.lab.dir / "staged").rename(self.lab.dir / "installed.bpf.o")

    def prove_the_probe(self):
        """Show that without the enforcer the witness sees each thing that it must never see with it."""
        workload, seen = Workload(self.lab, "control", None, 0), set()
        misused = (self.lab.world.place(f"{label}.control.example.test") for label in ("api", "tunnel"))
        wanted = {*load.PORTAL, load.UPSTREAM, *misused}
        workload.start_unenforced()

        def saw_all():
            seen.update(packet.address for packet in self.witness.strays(self.listed | workload.addresses))
            return wanted <= seen

        wait_for(saw_all, "the unenforced probe", TIMEOUT)
        workload.stop()
        self.listed |= workload.addresses
        self.witness.strays(self.listed)

    def run(self, kills, upgrades, others):
        """Each of the other kinds of fault strikes `others` times."""
        self.prove_the_probe()
        for workload in self.long_workloads:
            self.daemon.await_ready()  # The first `run` keeps it from retiring.
            workload.start()
        self.restarting.start()
        self.await_work()
        rarer = [
            self.fill_disk,
            self.stall,
            self.kill_workers,
            self.damage_records,
            self.take_descriptors,
            self.restart_sandbox,
        ]
        faults = [self.kill] * kills + [self.upgrade] * upgrades + rarer * others
        self.rng.shuffle(faults)
        with ThreadPoolExecutor() as pool:
            churn = [pool.submit(self.churn, workload) for workload in self.short_workloads]
            try:
                for number, fault in enumerate(faults, 1):
                    fault()
                    assert not (strays := self.witness.strays(self.listed)), (fault.__name__, strays)
                    for future in filter(lambda future: future.done(), churn):
                        future.result()
                    if not number % 20:
                        print(time.strftime("%X"), f"{number} of {len(faults)}", flush=True)
            finally:
                self.over.set()
                self.await_daemon()
            for future in churn:
                future.result()
        self.await_work()
        for workload in (*self.long_workloads, self.restarting):
            self.received[workload.run] = workload.stop()
            self.true_ends[workload.run] = "completed", None
            assert workload.process.returncode == 0, workload.errors
        self.check_the_outcome()
        return self.counts

    def await_daemon(self):
        pid = self.daemon.await_ready()
        status = ask(self.lab, "status")
        assert status["node"]["pid"] == pid, self.daemon.output()
        for run in status["runs"]:
            self.never_refunded("status", run["id"], run["budget"])
        return status["node"]

    def kill(self):
        early, worker_first, moment = (self.rng.random() for _ in range(3))
        if early < WHILE_STARTING:
            self.daemon.await_starting()
            time.sleep(self.daemon.start_seconds * moment)
            self.counts["kills before it was ready"] += not self.lab.daemon_pid()
        else:
            self.await_daemon()
            time.sleep(moment)
            for pid in ask(self.lab, "status")["node"]["broker_pids"][: worker_first < WORKER_FIRST]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    self.counts["kills of a broker worker"] += 1
                time.sleep(moment / 2)
        self.daemon.end(signal.SIGKILL)
        self.counts["kills of the daemon"] += 1

    def upgrade(self):
        self.await_daemon()
        time.sleep(self.rng.random())
        before = attached_programs(cgroup := self.long_workloads[HOOKS.index("cgroup")].cgroup)
        self.releases.reverse()
        self.install(self.releases[0])
        self.daemon.end(signal.SIGTERM)
        self.await_daemon()
        assert all(len(ids) == 1 and ids != before[hook] for hook, ids in attached_programs(cgroup).items())
        self.await_work()
        self.counts["upgrades"] += 1

    def fill_disk(self):
        """Runs exhaust their budgets meanwhile. Half the time, the daemon dies before there is room."""
        self.await_daemon()

        def log_is_unwritable():
            self.disk.fill()
            return not ask(self.lab, "status")["node"]["log"]["writable"]

        wait_for(log_is_unwritable, "the log to fail", TIMEOUT)
        time.sleep(3 * self.rng.random())
        if self.rng.random() < 0.5:
            self.daemon.end(signal.SIGKILL)
        self.disk.free()
        self.recovered_from("full disks")

    def stall(self):
        self.await_daemon()
        with stalled(self.lab):
            time.sleep(6 * self.rng.random())
        self.recovered_from("stalls of the daemon")

    def kill_workers(self):
        self.await_work()
        for pid in self.await_daemon()["broker_pids"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.recovered_from("kills of every broker worker")

    def damage_records(self):
        """Damage the records of an active run and of one that holds its task."""
        self.await_daemon()
        victim = insist(self.lab, "attach", flags={"allow": ["a.test"]}, cgroup=str(self.lab.cgroup()))["id"]
        wait_for(lambda: self.damage_and_kill(victim), "a moment when the records are not locked", TIMEOUT)
        self.await_daemon()
        self.true_ends[victim] = "revoked", "record-damaged"
        insist(self.lab, "detach", run=victim)
        self.recovered_from("damaged records")

    def damage_and_kill(self, victim):
        """The daemon is stopped first, so that it cannot write the records anew."""
        pid = self.daemon.await_ready()
        os.kill(pid, signal.SIGSTOP)
        try:
            for run in (victim, *(flags["id"] for flags in self.held_tasks[:1])):
                damage(self.lab, run, self.rng.randbytes(40), at=self.rng.randrange(300))
        except RuntimeError as failure:
            os.kill(pid, signal.SIGCONT)
            assert "locked" in str(failure)
            return False
        self.daemon.end(signal.SIGKILL)
        return True

    def take_descriptors(self):
        self.await_daemon()
        with out_of_descriptors(self.lab):
            time.sleep(self.rng.random())
        self.recovered_from("times without descriptors")

    def restart_sandbox(self):
        """Its new cgroup has the same path, and is attached before anything runs in it."""
        self.await_daemon()
        workload = self.restarting
        self.received[workload.run], self.true_ends[workload.run] = workload.destroy(), ("completed", None)
        before = workload.done("brokered")
        workload.start()
        wait_for(lambda: workload.done("brokered") > before, "work in the new sandbox", TIMEOUT)
        self.recovered_from("restarts of a sandbox")

    def recovered_from(self, fault):
        self.await_daemon()
        self.await_work()
        self.counts[fault] += 1

    def check_hold(self, flags):
        """A retry must be refused. While a fault lasts, that may be for another reason than the hold."""
        cgroup = self.lab.cgroup()
        try:
            ask(self.lab, "attach", flags=flags | {"id": None}, cgroup=str(cgroup))
        except EgressError as refusal:
            cgroup.rmdir()
            return str(refusal)
        raise AssertionError(f"task {flags['task']} was given a fresh budget")

    def churn(self, workload):
        """Keep starting runs that exhaust their budgets at any moment, with the daemon up or not."""
        while not self.over.is_set():
            workload.start()
            if workload.hook == "run":
                # 125: the daemon died as it started the run, and then the command must not have started.
                assert workload.process.wait(TIMEOUT) in (123, 125), workload.process.stderr.read()
            else:
                insist(self.lab, "wait", run=workload.run)
            self.received[workload.run] = workload.stop()
            if workload.process.returncode == 125:
                assert self.received[workload.run] == 0
            else:
                assert self.received[workload.run] <= workload.limit
                self.true_ends[workload.run] = "budget_exhausted", "bytes_out"
                self.check_hold(workload.flags)
                self.held_tasks.append(workload.flags)

    def await_work(self):
        """Wait until every kind of work succeeds again, also on the one connection that is never remade."""
        before = {
            (workload, kind): workload.done(kind)
            for workload in self.long_workloads
            for kind in (*load.WORK, "probe")
        }
        for (workload, kind), count in before.items():
            wait_for(lambda a=workload, k=kind, n=count: a.done(k) > n, f"{kind} in {workload.name}", 60)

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
            self.counts[f"runs {event['state']}"] += 1
        logged_ends = {event["run_id"]: (event["state"], event["reason"]) for event in ends}
        for run, true_end in self.true_ends.items():
            (status,) = ask(lab, "status", run=run)["runs"]
            assert logged_ends[run] == (status["state"], status["reason"]) == true_end, run
        for flags in self.held_tasks:
            assert "exhausted its budget" in self.check_hold(flags)
        self.counts["tasks that stayed held"] = len(self.held_tasks)
        for run, received in self.received.items():
            assert received <= self.highest["log", run, "bytes_out"], run
            with contextlib.suppress(UnknownRun):
                findings = ask(lab, "reconcile", run=run)["findings"]
                assert all("cause" in finding for finding in findings), (run, findings)
                self.counts["runs with a gap, stated with its cause"] += bool(findings)
        self.check_the_evidence(events)
        assert self.counts["runs budget_exhausted"]
        assert self.witness.strays(self.listed) == []
        tracebacks = self.daemon.output().split("Traceback")[1:]
        assert [text for text in tracebacks if not re.search(NO_DESCRIPTORS, text)] == []
        assert chain_verifies(lab)
        self.counts["audit events"] = len(events)
        for kind in (*load.WORK, "probe"):
            self.counts[f"steps: {kind}"] = sum(workload.done(kind) for workload in self.workloads)

    def check_the_evidence(self, events):
        """Each request that an origin received is logged once, and `reach` is never below the far side."""
        sent = [event for event in events if event.get("decision") == "allow" and event["layer"] == "http"]
        sent = [event for event in sent if not event.get("part")]
        logged = collections.Counter((event["agent"], event["path"]) for event in sent)
        for workload in self.workloads:
            assert [path for path in workload.requests() if logged[workload.name, path] != 1] == []
            self.counts["requests found in the log"] += len(workload.requests())
            answer = json.loads(self.lab.egress("reach", f"*.{workload.name}.example.test", "--json").stdout)
            totals = collections.Counter()
            for run in answer["runs"]:
                assert run["bytes_out"] >= self.received.get(run["id"], 0), run
                for where, size in run["destinations"].items():
                    totals[where.partition(":")[0]] += size
            for host, received in workload.received_by_host().items():
                assert totals[host] >= received, (host, totals[host], received)
        self.counts["requests recovered from a dead worker"] = sum(
            e.get("error") == "outcome-unknown" for e in sent
        )
        key = self.lab.write("key.pem", self.lab.egress("key", check=True).stdout)
        self.lab.egress("log", "verify", "--key", key, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--upgrades", type=int, default=20)
    parser.add_argument("--others", type=int, default=5, help="how often each other kind of fault strikes")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with Lab() as lab:
        counts = Chaos(lab, args.seed).run(args.kills, args.upgrades, args.others)
    for name, count in sorted(counts.items()):
        print(f"{count:>10,}  {name}")
    print(
        f"Seed {args.seed}: nothing unlisted arrived, no budget was exceeded or refunded, no hold was lost, "
        "each end is the true one, each request that arrived is in the log, and the signed chain verifies."
    )


if __name__ == "__main__":
    main()
