"""Services under real systemd: the drop-in, a caller's limits, and restarts of the node agent."""

import json
import threading

import pytest

from ebpf_egress.lab import Lab, Reply, wait_for
from ebpf_egress.runs.departures import ALERT_KIND
from tests.support.vm.node import SOURCE, provisioned

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

CURL = "curl -s -m 60"
PATIENCE = 120
LOOPS = "Restart=always\nStartLimitInterval=0"


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def guest(lab):
    with provisioned(lab, "6.1") as guest:
        yield guest


@pytest.fixture
def unlisted(lab):
    return lab.world.http(None)


class Service:
    """Its contract allows `url`, which `api` serves under an inspected rule."""

    def __init__(self, lab, guest, name):
        self.guest, self.name, self.url = guest, name, f"https://{name}.test/v1/"
        self.api = lab.world.https(f"{name}.test")
        self.contract = f"/etc/ebpf-egress/contracts/{name}.yaml"

    def install(self, script, settings="", budget=None, drop_in=True):
        rules = [{"id": "api", "destination": self.url}]
        contract = {"version": 1, "agent": self.name, "rules": rules} | ({"budget": budget} if budget else {})
        unit = f"[Service]\nExecStart=/bin/sh /srv/{self.name}.sh\n{settings}\n"
        for suffix, text in (("sh", script), ("service", unit), ("yaml", json.dumps(contract))):
            (self.guest.share / f"{self.name}.{suffix}").write_text(text)
        self.guest.check(f"""
            install -m 644 /share/{self.name}.sh /srv/
            install -m 644 /share/{self.name}.yaml {self.contract}
            install -m 644 /share/{self.name}.service /etc/systemd/system/
        """)
        if drop_in:
            self.add_drop_in()
        return self

    def add_drop_in(self):
        folder = f"/etc/systemd/system/{self.name}.service.d"
        self.guest.check(f"install -D -m 644 -t {folder} {SOURCE}/configs/systemd/enforce.conf")
        self.guest.check("systemctl daemon-reload")

    def systemctl(self, verb):
        return self.guest.run(f"systemctl {verb} {self.name}")

    def journal(self):
        return self.guest.check(f"journalctl --no-pager -o cat -u {self.name}")

    def await_journal(self, text, times=1):
        wait_for(lambda: self.journal().count(text) >= times, f'"{text}" in the journal', PATIENCE)

    def await_requests(self, more):
        wanted = len(self.api.requests) + more
        wait_for(lambda: len(self.api.requests) >= wanted, f"requests from {self.name}", PATIENCE)

    def runs(self):
        everything = json.loads(self.guest.check("ebpf-egress status --all --json"))["runs"]
        return [run for run in everything if run["agent"] == self.name]

    def alerts(self):
        found = self.guest.run(f"grep -rh {ALERT_KIND} /var/lib/ebpf-egress/audit --include=*.jsonl").output
        return [
            alert["run_id"] for alert in map(json.loads, found.splitlines()) if alert["agent"] == self.name
        ]


@pytest.fixture
def service(lab, guest):
    service = Service(lab, guest, f"agent{lab.world.new_address().rpartition('.')[2]}")
    yield service
    service.systemctl("stop")
    print(service.journal()[-4000:])
    guest.check("systemctl start ebpf-egress")


def test_a_unit_that_exits_in_a_loop_never_reaches_an_unlisted_host(lab, guest, service, unlisted):
    probe, witness = f"/usr/bin/{CURL} {unlisted.address}", lab.world.witness()
    others = "\n".join(f"{key}=-{probe}" for key in ("ExecStartPre", "ExecStop", "ExecStopPost"))
    service.install(
        f"{probe}; {CURL} {service.url}$EBPF_EGRESS_RUN_ID; exit 1",
        f"{LOOPS}\nUser=nobody\nSuccessExitStatus=1 2 255\n{others}",
    )
    service.systemctl("start --no-block")
    service.await_requests(3)

    guest.check("systemctl stop ebpf-egress")
    service.await_journal("no daemon is running", times=2)
    guest.check("systemctl start ebpf-egress")
    service.await_requests(1)
    guest.check("systemctl kill --kill-whom=main -s KILL ebpf-egress")
    service.await_requests(2)
    service.systemctl("stop")

    assert witness.packets(unlisted.address) == []
    paths = [request.path.removeprefix("/v1/") for request in service.api.requests]
    assert len(set(paths)) == len(paths) and set(paths) <= {run["id"] for run in service.runs()}
    wait_for(lambda: {run["state"] for run in service.runs()} == {"completed"}, "each run's end", PATIENCE)
    assert service.alerts() == []
    assert guest.check(probe) == "ok\n"


def test_a_loop_gets_no_new_budget_after_exhaustion_until_reauthorize(guest, service):
    service.install(f"{CURL} {service.url}", f"{LOOPS}\nDynamicUser=yes", budget={"bytes_out": 10})
    service.systemctl("start --no-block")
    service.await_journal("exhausted its budget", times=2)
    (run,) = service.runs()
    assert (run["state"], service.api.requests) == ("budget_exhausted", [])
    guest.check(f"ebpf-egress reauthorize {run['id']} --by alice --ticket T-1 --max-bytes 1MiB")
    service.await_requests(1)
    assert service.runs()[1]["parent"] == run["id"]


def test_a_delegated_notify_unit_keeps_its_run_while_its_cgroup_stays(lab, service, unlisted):
    witness = lab.world.witness()
    script = f"""
        {CURL} {unlisted.address}
        env -i {CURL} {service.url}$EBPF_EGRESS_RUN_ID
        sleep 3600 &
        systemd-notify --ready
        exec sleep 3600
    """
    settings = "Type=notify\nNotifyAccess=all\nDelegate=yes\nKillMode=process\nUser=nobody"
    service.install(script, f"{settings}\nExecReload=-/usr/bin/{CURL} {unlisted.address}")
    for verb in ("start", "reload", "restart"):
        assert service.systemctl(verb).status == 0
    (run,) = service.runs()
    assert [request.path for request in service.api.requests] == [f"/v1/{run['id']}"] * 2
    assert witness.packets(unlisted.address) == []
    service.systemctl("kill")


@pytest.mark.parametrize(
    ("settings", "budget", "cause"),
    [
        ("SuccessExitStatus=1 2 255", {"bytes_out": "much"}, "much"),
        ("ExecCondition=/bin/true", None, "runs before ours"),
        ("RemainAfterExit=yes\nExecStop=/bin/true", None, "in a new cgroup"),
    ],
    ids=["invalid-contract", "earlier-condition", "remain-after-exit"],
)
def test_a_unit_that_cannot_be_enforced_fails_and_says_why(service, settings, budget, cause):
    service.install(f"{CURL} {service.url}", settings, budget)
    assert service.systemctl("start").status
    assert service.systemctl("is-failed").status == 0
    service.await_journal(cause)
    assert service.api.connections == []


def test_a_restart_after_a_plain_attach_raises_an_alert_unless_the_drop_in_is_there(guest, service):
    service.install("exec sleep 3600", drop_in=False)
    attach = f"ebpf-egress attach --cgroup /sys/fs/cgroup/system.slice/{service.name}.service"
    service.systemctl("start")
    run = guest.check(f"{attach} -c {service.contract}").strip()
    service.systemctl("restart")
    wait_for(service.alerts, "the alert", PATIENCE)

    guest.check(f"{attach} -c {service.contract}")
    service.add_drop_in()
    assert service.systemctl("restart").status == 0
    assert [run["state"] for run in service.runs()] == ["completed", "completed", "active"]
    assert service.alerts() == [run]


@pytest.mark.parametrize("delegate", ["no", "yes"])
def test_the_limits_of_a_caller_of_run_bind_its_command(guest, delegate):
    def run(limit, command):
        unit = f"-p Delegate={delegate} -p {limit} -p MemorySwapMax=0 -p OOMPolicy=continue"
        return guest.run(
            f"systemd-run -q --wait --pipe {unit} ebpf-egress run --allow a.test --user nobody -- {command}"
        )

    allocate = """python3 -c 'print("began", flush=True); b"x" * (300 << 20); print("survived")'"""
    assert "survived" in run("MemoryMax=600M", allocate).output
    killed = run("MemoryMax=100M", allocate)
    assert killed.status == 137 and "began" in killed.output and "survived" not in killed.output

    fork = """python3 -c 'import subprocess as s; [s.Popen(["sleep", "600"]) for _ in range(30)]'"""
    assert run("TasksMax=100", fork).status == 0
    assert "BlockingIOError" in run("TasksMax=20", fork).output


def test_a_restart_of_the_node_agent_costs_a_run_nothing(guest, service):
    restarted = threading.Event()

    def slowly():
        yield b"first "
        restarted.wait(PATIENCE)
        yield b"second\n"

    service.api.app = lambda request: Reply(slowly())
    script = f"curl -sS {service.url} > /run/{service.name}.out; echo $? >> /run/{service.name}.out"
    service.install(f"ebpf-egress run -c {service.contract} --user nobody -- {script}", drop_in=False)
    service.systemctl("start")
    service.await_requests(1)
    guest.check("systemctl restart ebpf-egress")
    restarted.set()
    wait_for(lambda: service.systemctl("is-active").status, "the download", PATIENCE)
    assert guest.check(f"cat /run/{service.name}.out") == "first second\n0\n"
    main = guest.check("systemctl show --value -p MainPID ebpf-egress")
    assert json.loads(guest.check("ebpf-egress status --json"))["node"]["pid"] == int(main)


def test_a_lookup_waits_out_a_crash_of_the_node_agent_and_a_stop_leaves_no_process(guest, service):
    service.install("exec sleep 3600")
    service.systemctl("start")
    # An emulated daemon takes longer to start than a resolver waits by default.
    lookup = f"RES_OPTIONS='timeout:30 attempts:1' getent ahostsv4 {service.name}.test"
    found = guest.check(f"""
        systemctl kill --kill-whom=main -s KILL ebpf-egress
        echo $$ > /sys/fs/cgroup/system.slice/{service.name}.service/cgroup.procs
        {lookup}
    """)
    assert service.api.address in found
    guest.check("systemctl start ebpf-egress; systemctl stop ebpf-egress")
    procs = "cat /sys/fs/cgroup/system.slice/ebpf-egress.service/cgroup.procs 2>/dev/null"
    wait_for(lambda: not guest.run(procs).output, "the node agent's cgroup to empty", PATIENCE)
