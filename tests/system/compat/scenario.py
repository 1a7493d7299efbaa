"""One scripted day on a node, which provokes as many kinds of answer, event and stored record as it can."""

import json
import os
import resource
import shutil

from ebpf_egress.lab import Reply, wait_for
from tests.support.released import OLD
from tests.system.compat.compare import PROGRAMS, documents, results

CONTRACT = """
    version: 1
    agent: worker
    budget: {destinations: 20, bytes_out: 1MiB, window: 1h}
    rules:
      - {id: records, destination: api.test/v1/, class: api, credential: token, justification: OPS-1}
      - {id: echo, destination: api.test/echo, methods: [POST], justification: OPS-1}
      - {id: down, destination: "api.test:8443/"}
      - {id: tunnel, destination: tunnel.test}
      - {id: database, destination: "tcp://db.test:7"}
"""
IDENTITY = ["--identity", "user:alice"]
POLICY = ["-c", "contract.yaml", *IDENTITY]
AUTHORIZATION = ["--by", "dana", "--ticket", "OPS-2"]
METRICS = "127.0.0.1:9464"
TRAFFIC = """
    curl -s https://tunnel.test/ https://api.test/v1/7 https://api.test/admin https://denied.test/
    curl -sk --connect-to other.test:443:tunnel.test:443 https://other.test/
    curl -s http://192.0.2.1/
    exit 3
"""
FLOOD = "head -c 100000 /dev/zero > /dev/tcp/db.test/7; exec sleep infinity"


class Scenario:
    """The commands come from one release and the daemon from `daemon`. `seen` keeps every answer."""

    def __init__(self, lab, release, daemon):
        self.lab, self.release, self.daemon, self.seen = lab, release, daemon, {}
        lab.program = release.program
        lab.world.https("api.test")
        lab.world.https("tunnel.test")
        lab.world.http("undeclared.test")
        lab.world.sink("db.test", 7)
        # It refuses every notification, so that they stay in the outbox.
        self.webhook = lab.world.http(None, app=lambda request: Reply(status=503))
        lab.write("contract.yaml", CONTRACT)
        lab.write("credentials/token", "secret", 0o600)
        lab.configure(
            version=1,
            upstream_dns=lab.resolv_conf.read_text().split()[1:],
            require=["identity"],
            control_group="adm",
            notify=[{"webhook": f"http://{self.webhook.address}/"}, {"exec": ["true"]}],
            metrics=METRICS,
            node_name="node-1",
            retention="30d",
            audit_stdout=False,
            broker_workers=1,
            splice_tunnels=False,
            grant_quota=1024,
            event_buffer="16KiB",
        )
        self.start_daemon(daemon)

    def start_daemon(self, release):
        self.lab.configure(programs=next(release.package.rglob("*.bpf.o")))
        release.start_daemon(self.lab)

    def do(self, *lines):
        self.seen |= results(self.release, lines, self.lab)

    def run(self, name, *flags, script="true"):
        """Gives the exit status, and keeps it with the result file and what a script prints as JSON."""
        result = self.lab.dir / f"{name}.json"
        done = self.lab.egress(
            "run", "--id", name, "--result-file", result, *flags, "--", "bash", "-c", script
        )
        self.seen[f"run {name}"] = {
            "exit": done.returncode,
            "result": documents(result.read_text()) if result.exists() else None,
            "printed": json.loads(done.stdout) if done.stdout.startswith("{") else None,
        }
        return done.returncode

    def attach(self, name, script, *flags):
        cgroup = self.lab.cgroup()
        self.lab.egress("attach", "--cgroup", cgroup, "--id", name, *flags, check=True)
        self.lab.run("bash", "-c", script, cgroup=cgroup)
        return cgroup

    def stray(self, name, count):
        """A run of the agent `ad-hoc` that is denied `count` names which it has never asked for."""
        lookups = f"getent ahostsv4 {name}-{{1..{count}}}.test"
        self.run(name, "--allow", "tunnel.test", *IDENTITY, script=lookups)

    def ordinary_work(self):
        lab = self.lab
        assert self.run("traffic", *POLICY, script=TRAFFIC) == 3
        self.run("observed", *POLICY, "--observe", script="curl -s http://undeclared.test/")
        self.attach("expired", "true", *POLICY, "--window", "0.1s")
        self.run("anonymous", "-c", "contract.yaml")
        self.run("not-found", *POLICY, script="absent")
        shutil.copy(PROGRAMS / "tool.py", lab.dir)
        for name, release in {"copied": OLD, "installed": self.release}.items():
            shutil.copy(release.package / "sandbox.py", lab.dir / f"{name}.py")
            assert self.run(name, *POLICY, script=f"/usr/bin/python3 -I tool.py {name}.py") == 0
        for task in ("held", "pending", "claimed"):
            assert self.run(task, *POLICY, "--task", task, "--max-bytes", "4KiB", script=FLOOD) == 123
        self.run("retry", *POLICY, "--task", "held")
        self.do(
            *(["reauthorize", t, "--id", f"{t}-2", "--json", *AUTHORIZATION] for t in ("pending", "claimed"))
        )
        assert self.run("claimed-2") == 0

        given = {"config": lab.config, "cgroup": lab.cgroup(), "contract": "contract.yaml"}
        self.seen["orchestrator"] = self.release.ask(PROGRAMS / "orchestrator.py", given, lab)
        self.attach("operated", "curl -sk https://api.test/v1/7 https://denied.test/", *POLICY)
        self.do(
            ["attach", "--interface", lab.guest().interface, "--id", "link", *POLICY, "--json"],
            ["narrow", "operated", "--drop", "api", "--json"],
            ["widen", "operated", "--allow", "more.test", *AUTHORIZATION, "--json"],
            ["detach", "operated", "--json"],
            ["revoke", "operated", "--json"],
            ["wait", "operated", "--json"],
            ["reauthorize", "operated", "--id", "operated-2", *AUTHORIZATION],
            ["finish", "link", "--json"],
            ["detach", "link", "--json"],
            *(["wait", run, "--json"] for run in ("traffic", "expired", "held", "absent")),
            *(["reconcile", run, "--json"] for run in ("traffic", "observed", "operated-2", "absent")),
            *(["status", run, "--json"] for run in ("--all", "traffic", "held", "pending-2", "absent")),
            ["explain", "--run", "operated", "--json", "https://api.test/v1/7"],
            ["propose", "--agent", "worker", "--run", "observed", "--json"],
            ["log", "--run", "traffic", "--decision", "deny", "--json"],
            ["log", "verify", "--json"],
            ["log", "verify", "--head", "1:000000000000", "--json"],
            ["log", "verify", "--run", "traffic"],
            ["report", "absent"],
            ["ca", "--json"],
            ["uninstall", "--json"],
        )

    def mishaps(self):
        """An agent drifts, the disk fills, and the daemon is killed in the middle of a record."""
        lab = self.lab
        for name, count in {"usual-1": 1, "usual-2": 1, "usual-3": 1, "unusual": 12}.items():
            self.stray(name, count)
        lab.wait_event(kind="new-denied-destinations")
        cgroup = self.attach("unlucky", "true", *POLICY)

        limits = resource.prlimit(lab.daemon_pid(), resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        lab.run("getent", "ahostsv4", "denied.test", cgroup=cgroup)
        wait_for(lambda: not json.loads(self.scrape("healthz"))["healthy"], "the log to fail")
        resource.prlimit(lab.daemon_pid(), resource.RLIMIT_FSIZE, limits)
        lab.wait_event(event="log_resumed")
        wait_for(lambda: json.loads(self.scrape("healthz"))["healthy"], "the records to be saved too")
        self.seen["metrics"] = self.metrics()
        self.seen["healthz"] = json.loads(self.scrape("healthz"))

        lab.stop_daemon()
        self.start_daemon(self.daemon)
        lab.kill_daemon()
        self.do(["status", "unlucky", "--json"])
        lab.run("bash", "-c", "for port in {101..300}; do : > /dev/tcp/192.0.2.1/$port; done", cgroup=cgroup)
        with max(lab.state_dir.glob("audit/*.jsonl")).open("a") as log:
            log.write('{"v":1,"seq"')
        self.start_daemon(self.daemon)
        for event in ("log_repaired", "daemon_recovered", "events_lost"):
            lab.wait_event(event=event)

    def outlive_retention(self):
        """Begin a second file of the log, and make the first one old enough to be removed."""
        lab = self.lab
        self.run("forgotten", *POLICY)
        lab.stop_daemon()
        (first,) = lab.state_dir.glob("audit/*.jsonl")
        first.with_stem(str(lab.events()[-1]["seq"] + 1).zfill(len(first.stem))).touch()
        os.utime(first, (0, 0))
        self.start_daemon(self.daemon)
        wait_for(lambda: not first.exists(), "the first file to be removed")

    def whole_day(self):
        self.outlive_retention()
        self.ordinary_work()
        self.mishaps()

    def scrape(self, route):
        return self.lab.run("curl", "-s", f"http://{METRICS}/{route}", check=True).stdout

    def metrics(self):
        """The type of each metric, and the name and labels of each sample."""
        lines = [line for line in self.scrape("metrics").splitlines() if not line.startswith("# HELP")]
        return [line if line.startswith("#") else line.rpartition(" ")[0] for line in lines]

    def notifications(self):
        """Each notification that the webhook has been offered, under its id."""
        offered = [json.loads(request.body) for request in self.webhook.requests if request.body]
        return {notification["notification_id"]: notification for notification in offered}
