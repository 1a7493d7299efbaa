"""`status`, `/healthz`, the metrics, `doctor` and an alert all name what is wrong with the running daemon."""

import json
import os
import resource
import shutil
import socket

import pytest
import yaml

from ebpf_egress.lab import wait_for
from tests.support.authorities import certificate_pem, write_ca
from tests.support.contracts import allow, contract_flags
from tests.support.internals import call_daemon
from tests.support.paths import REPOSITORY
from tests.support.sandboxes import InCgroup, Launched

METRICS = "127.0.0.1:9464"


@pytest.fixture
def webhook(lab):
    origin = lab.world.http(None)
    lab.configure(metrics=METRICS, notify=[{"webhook": f"http://{origin.address}/"}])
    return origin


def health(lab):
    return call_daemon(lab, "status")["node"]


def reaches_level(lab, name, level):
    def check():
        return next((c for c in health(lab)["checks"] if (c["name"], c["level"]) == (name, level)), None)

    return wait_for(check, f"{name} to be {level}", 60)


def scrape(lab, path):
    answer = lab.run("curl", "-s", "-w", "%{http_code}", f"http://{METRICS}{path}").stdout
    return int(answer[-3:]), answer[:-3]


def doctor(lab):
    return {check["name"]: check for check in json.loads(lab.egress("doctor", "--json").stdout)["checks"]}


def assert_failure_is_named(lab, webhook, name, cause):
    assert cause in reaches_level(lab, name, "fail")["detail"]
    printed = lab.egress("status").stdout
    assert "NOT HEALTHY" in printed and cause in " ".join(printed.split())
    status, body = scrape(lab, "/healthz")
    assert status == 503 and cause in body
    status, body = scrape(lab, "/metrics")
    assert status == 200 and f'ebpf_egress_health_check{{check="{name}"}} 2.0' in body
    checks = doctor(lab)
    assert cause in checks[name]["detail"] and checks[name]["remedy"]
    assert {other for other, check in checks.items() if check["level"] == "fail"} == {name, "daemon"}
    assert cause in lab.wait_event(event="alert", check=name, level="fail")["message"]
    wait_for(lambda: any(cause.encode() in (sent.body or b"") for sent in webhook.requests), "the webhook")


def assert_recovers(lab, name):
    reaches_level(lab, name, "ok")
    wait_for(lambda: scrape(lab, "/healthz")[0] == 200, "the node to be healthy")
    assert len(lab.events(event="alert", check=name, level="fail")) == 1


def fetch(lab, url):
    return lab.egress("run", *allow(url), "--", "curl", "-sf", url).returncode == 0


def test_upstream_dns_is_the_daemons_own_and_recovers_without_traffic(lab, world, webhook):
    used = world.new_address()
    lab.configure(upstream_dns=[used])
    lab.start_daemon()
    lab.configure(upstream_dns=[world.dns.address])  # The file is now right, but the daemon has not read it.
    assert InCgroup(lab, *allow("a.test")).attempt("resolve", "a.test") in ("unresolved", "SERVFAIL")
    assert_failure_is_named(lab, webhook, "upstream-dns", f"{used} cannot be reached")
    world.dns_server(used)
    assert_recovers(lab, "upstream-dns")


def test_doctor_has_an_idle_daemon_try_its_server(node, world):
    world.dns.close()
    assert doctor(node)["upstream-dns"]["level"] == "fail"
    assert not health(node)["healthy"]


def test_a_credential_that_a_run_needs(lab, world, webhook):
    origin = world.https("api.test")
    lab.start_daemon()
    agent = Launched(
        lab, *contract_flags(lab, {"destination": "https://api.test/v1/", "credential": "token"})
    )
    assert_failure_is_named(lab, webhook, "credentials", "token is missing")
    token = lab.write("credentials/token", "secret")
    assert_recovers(lab, "credentials")
    assert agent.request("GET", "https://api.test/v1/") == 200
    assert origin.requests[0].headers["Authorization"] == "Bearer secret"
    token.write_text("")
    reaches_level(lab, "credentials", "fail")
    agent.finish()
    reaches_level(lab, "credentials", "ok")


def test_the_remedy_for_an_expired_ca_works_with_no_restart(lab, world, webhook):
    world.https("api.test")
    lab.configure(broker_workers=1)
    lab.start_daemon()
    folder = lab.state_dir / "ca"
    write_ca(folder, 10)
    assert "expires on" in reaches_level(lab, "ca", "warn")["detail"]
    assert health(lab)["healthy"] and fetch(lab, "https://api.test/v1/")
    write_ca(folder, -1)
    assert not fetch(lab, "https://api.test/v1/")
    assert_failure_is_named(lab, webhook, "ca", "CA expired on")
    workers = health(lab)["broker_pids"]

    assert f"remove {folder}" in reaches_level(lab, "ca", "fail")["remedy"]
    shutil.rmtree(folder)
    assert fetch(lab, "https://api.test/v1/")
    assert_recovers(lab, "ca")
    assert health(lab)["broker_pids"] == workers


def test_a_mended_upstream_ca_is_used_with_no_restart(make_lab):
    lab = make_lab(system_trust=False, broker_workers=1)
    lab.world.https("api.test")
    file = lab.write("upstream.pem", certificate_pem(-1))
    lab.configure(upstream_ca=file)
    write_ca(lab.state_dir / "ca", 100)
    (lab.state_dir / "ca/ca-key.pem").unlink()
    checks = doctor(lab)  # No daemon is up yet.
    assert (
        "expired on" in checks["upstream-ca"]["detail"] and "ca-key.pem is missing" in checks["ca"]["detail"]
    )

    shutil.rmtree(lab.state_dir)
    lab.start_daemon()
    reaches_level(lab, "upstream-ca", "fail")
    assert not fetch(lab, "https://api.test/v1/")
    file.write_bytes(lab.ca.path.read_bytes())
    reaches_level(lab, "upstream-ca", "ok")
    assert fetch(lab, "https://api.test/v1/")


def test_a_daemon_with_no_descriptor_left_still_says_so(lab, webhook):
    lab.write("credentials/token", "secret")
    lab.start_daemon()
    InCgroup(lab, *contract_flags(lab, {"destination": "https://api.test/v1/", "credential": "token"}))
    daemon = lab.daemon_pid()
    limits = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
    used = len(os.listdir(f"/proc/{daemon}/fd"))
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (used + 10, limits[1]))
    assert f"its limit is {used + 10}" in reaches_level(lab, "descriptors", "warn")["detail"]

    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (used // 2, limits[1]))
    assert_failure_is_named(lab, webhook, "descriptors", "no file descriptors left")
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, limits)
    assert_recovers(lab, "descriptors")


def test_waiting_commands_cannot_use_up_the_reserve(node):
    agent = InCgroup(node, *allow("a.test"))
    daemon = node.daemon_pid()
    limit = len(os.listdir(f"/proc/{daemon}/fd")) + 5
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (limit, limit))
    call = json.dumps({"v": 1, "op": "wait", "args": {"run": agent.id}}).encode() + b"\n"
    waiting = [socket.socket(socket.AF_UNIX) for _ in range(50)]
    for caller in waiting:
        caller.connect(str(node.state_dir / "control.sock"))
        caller.sendall(call)
    assert "file descriptors" in " ".join(health(node)["problems"])
    for caller in waiting:
        caller.close()
    wait_for(lambda: health(node)["healthy"], "the daemon to recover")


def test_the_disk_warns_before_the_log_fails(lab):
    disk = lab.dir / "disk"
    disk.mkdir()
    lab.run("mount", "-t", "tmpfs", "-o", "size=1g,mode=700", "none", disk, check=True)
    lab.configure(state_dir=disk)
    lab.egress_popen("daemon")

    def node():
        return json.loads(lab.egress("status", "--json").stdout)["node"]

    wait_for(lambda: node()["daemon"] == "up", "the daemon", 120)
    assert node()["problems"] == []
    for option, cause in ("size=64m", "of space left"), ("size=1g,nr_inodes=500", "inodes left"):
        lab.run("mount", "-o", f"remount,{option}", disk, check=True)
        wait_for(lambda cause=cause: [cause in problem for problem in node()["problems"]] == [True], cause)
        assert node()["healthy"]


def test_a_table_full_denial_is_a_warning(lab, world):
    world.dns.set("many.test", *(f"192.0.2.{number}" for number in range(1, 41)))
    lab.configure(grant_quota=16)
    lab.start_daemon()
    reaches_level(lab, "tables", "ok")
    InCgroup(lab, *allow("tcp://many.test:7")).resolve("many.test")
    assert "table-full" in reaches_level(lab, "tables", "warn")["detail"]
    assert health(lab)["healthy"]


def test_the_kubelet_does_not_act_on_the_nodes_health():
    """A restart mends no upstream server, and one run's credential is no reason to take a node out."""
    manifest = yaml.safe_load((REPOSITORY / "configs/kubernetes/daemonset.yaml").read_text())
    containers = manifest["spec"]["template"]["spec"]["containers"]
    probes = json.dumps(
        [value for each in containers for key, value in each.items() if key.endswith("Probe")]
    )
    assert not any(word in probes for word in ("healthz", "doctor"))
