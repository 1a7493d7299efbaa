"""Live runs keep their counters and their enforcement while the release changes under them."""

import json
import shutil

import pytest

from ebpf_egress.lab import wait_for
from tests.support.internals import forbid_restarts
from tests.support.released import NEW, OLD
from tests.support.runc import Container
from tests.system.compat.compare import PROGRAMS, commands

LIMIT = 4 << 20
PYTHON = "/usr/bin/python3"


class LiveRun:
    """A sandbox of one kind, which streams to an echo server of its own for as long as it lives."""

    def __init__(self, lab, name, kind):
        self.lab, self.name = lab, name
        self.server = lab.world.tcp(f"{name}.test", 7)
        self.sink = lab.world.sink(f"{name}.test", 8)
        self.result = lab.dir / f"{name}.json"
        policy = ["--id", name, "--max-bytes", LIMIT, "--max-destinations", 8]
        for destination in (f"tcp://{name}.test:7", f"tcp://{name}.test:8", "tunnel.test", "api.test/v1/"):
            policy += ["--allow", destination]
        workload = [
            PYTHON,
            "-I",
            shutil.copy(PROGRAMS / "workload.py", lab.dir / f"{name}.py"),
            f"{name}.test",
        ]
        if kind == "run":
            self.process = lab.egress_popen("run", *policy, "--result-file", self.result, "--", *workload)
        elif kind == "cgroup":
            lab.egress("attach", "--cgroup", cgroup := lab.cgroup(), *policy, check=True)
            self.process = lab.popen(*workload, cgroup=cgroup)
        elif kind == "interface":
            lab.egress("attach", "--interface", (guest := lab.guest()).interface, *policy, check=True)
            self.process = guest.popen(*workload)
        else:
            lab.egress(
                "attach", "--container", (box := Container(lab).start()).reference, *policy, check=True
            )
            self.process = box.popen(*workload)
        self.keeps_sending()

    def keeps_sending(self):
        before = self.server.received
        wait_for(lambda: self.server.received > before + 500, f"{self.name} to send")

    def shell(self, command):
        print(command, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def is_enforced(self):
        curl = "curl -sm 20 -o /dev/null -w '%{http_code}'"
        assert self.shell(f"{curl} https://tunnel.test/") == [0, "200"]
        assert self.shell(f"{curl} --cacert node-ca.pem https://api.test/v1/7") == [0, "200"]
        assert self.shell(f"{curl} --cacert node-ca.pem https://api.test/admin") == [0, "403"]
        assert self.shell(f"{curl} https://denied.test/")[0] != 0
        self.shell("bash -c 'echo secret > /dev/udp/192.0.2.1/9'")

    def flood(self):
        """Send more than the whole budget, in the background."""
        self.shell(f"bash -c 'head -c {2 * LIMIT} /dev/zero > /dev/tcp/{self.name}.test/8' > /dev/null &")

    def leave(self):
        """Let the command of a `run` exit with status 7. Gives the status of `run` and its result."""
        _, errors = self.process.communicate(timeout=60)
        assert self.result.exists(), errors
        return self.process.returncode, json.loads(self.result.read_text())["state"]


def counters(release, lab, runs):
    """What each run has used. No more may have reached its server than its ledger has for that server."""
    arrived = [run.server.received for run in runs]
    answers = commands(release, [["status", run.name, "--json"] for run in runs], lab)
    found = {}
    for run, received, answer in zip(runs, arrived, answers, strict=True):
        (status,) = answer["stdout"][0]["runs"]
        rows = {(run.name, row["host"], row["port"]): row["bytes_out"] for row in status["destinations"]}
        assert status["state"] == "active"
        assert received <= rows[run.name, f"{run.name}.test", 7]
        found |= rows | {(run.name, name): figure["used"] for name, figure in status["budget"].items()}
        found[run.name, "denials"] = status["denials"]
    return found


@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)], ids=["from old", "from new"])
def test_runs_of_every_kind_keep_their_counters_there_and_back(lab, first, second):
    lab.world.https("tunnel.test")
    lab.world.https("api.test")
    lab.world.https("denied.test")
    lab.configure(broker_workers=1)
    witness = lab.world.witness()
    lab.program = first.program
    first.start_daemon(lab)
    forbid_restarts(lab)
    lab.write("node-ca.pem", lab.egress("ca", check=True).stdout)
    kinds = [LiveRun(lab, kind, kind) for kind in ("run", "cgroup", "interface", "container")]
    leaving = LiveRun(lab, "leaving", "run")
    runs = [*kinds, leaving]
    for run in kinds:
        run.is_enforced()
    used = counters(first, lab, runs)

    for release in (second, first, second):
        lab.stop_daemon()
        for run in runs:
            run.keeps_sending()
        release.start_daemon(lab)
        before, used = used, counters(release, lab, runs)
        assert {key: (was, used.get(key)) for key, was in before.items() if used.get(key, -1) < was} == {}
        for run in kinds:
            run.is_enforced()
            run.keeps_sending()
        used = counters(release, lab, runs)

    assert [len(run.server.connections) for run in runs] == [1] * len(runs)
    assert witness.packets("192.0.2.1") == witness.packets(lab.world.dns.addresses("denied.test")[0]) == []
    assert leaving.leave() == (7, "completed")
    for run in kinds:
        run.flood()
        ended = lab.wait_event(event="run_ended", run_id=run.name)
        assert (ended["state"], ended["reason"]) == ("budget_exhausted", "bytes_out")
        assert run.server.received + run.sink.received <= ended["budget"]["bytes_out"]["used"] <= LIMIT
        assert lab.wait_event(event="reconciled", run_id=run.name)["findings"] == []
    assert kinds[0].leave() == (123, "budget_exhausted")


def test_an_old_run_ends_properly_after_its_own_files_were_replaced(lab):
    """With no daemon up, the waiting `run` imports the modules that start one, and gets the new ones."""
    installed = shutil.copytree(OLD.package, lab.dir / "site-packages/ebpf_egress")
    OLD.start_daemon(lab)
    # The new release's interpreter has the libraries that an upgrade would bring.
    lab.program = ["env", f"PYTHONPATH={installed.parent}", NEW.interpreter, "-P", "-m", "ebpf_egress"]
    where = lab.run(*lab.program[:-2], "-c", "import ebpf_egress; print(*ebpf_egress.__path__)")
    assert where.stdout == f"{installed}\n"
    run = LiveRun(lab, "waiting", "run")

    lab.stop_daemon()
    shutil.rmtree(installed)
    shutil.copytree(NEW.package, installed)
    run.keeps_sending()
    assert run.leave() == (7, "completed")
    ended = lab.wait_event(event="run_ended")
    assert ended["exit_status"] == 7
    assert run.server.received <= ended["budget"]["bytes_out"]["used"]


def test_an_old_daemon_whose_files_were_replaced_starts_runs_and_leaves_no_request_hanging(lab):
    installed = shutil.copytree(OLD.package, lab.dir / "site-packages/ebpf_egress")
    lab.program = ["env", f"PYTHONPATH={installed.parent}", NEW.interpreter, "-P", "-m", "ebpf_egress"]
    lab.start_daemon()
    shutil.rmtree(installed)
    shutil.copytree(NEW.package, installed)
    lab.world.https("tunnel.test")
    inspected = lab.world.http("web.test")

    def fetch(url):
        return lab.egress("run", "--allow", url, "--", "curl", "-fsS", "--max-time", "60", url).returncode

    assert fetch("https://tunnel.test") == 0
    assert fetch("http://web.test") in (52, 55, 56)  # These are curl's codes for a connection that was cut.
    assert (inspected.requests, bool(lab.wait_event(reason="service-down"))) == ([], True)
    assert "restart the daemon" in lab.daemon_log.read_text()
