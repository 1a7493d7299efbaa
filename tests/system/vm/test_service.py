"""The installed service runs with real Podman, Docker and containerd. Most tests share one guest."""

import contextlib
import json
import re

import pytest

from ebpf_egress.lab import Lab
from ebpf_egress.lab.host import wait_for
from tests.support.paths import REPOSITORY
from tests.support.vm.node import SOURCE, provisioned

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

CONTRACT = """\
version: 1
agent: intake
rules:
  - {id: api, destination: "https://api.test/v1/"}
  - {id: files, destination: files.test}
"""
ENGINES = f"""
cp /share/intake.yaml /etc/ebpf-egress/contracts/
programs="/bin/sh /usr/bin/curl /usr/bin/sleep"
libraries=$(ldd $programs | grep -o '/[^ ]* (' | tr -d ' (' | sort -u)
tar -chf /root/box.tar $programs $libraries /etc/ssl/certs/ca-certificates.crt
podman import /root/box.tar box
python3 - <<'END'
import json
daemon = json.load(open("{SOURCE}/configs/docker/daemon.json"))
entry = daemon["runtimes"]["ebpf-egress"]
arguments = [*entry["runtimeArgs"][:-1], "--contract", "intake", "--"]
daemon["runtimes"]["intake"] = entry | {{"runtimeArgs": arguments}}
json.dump(daemon, open("/etc/docker/daemon.json", "w"))
END
systemctl restart docker
iptables -P FORWARD ACCEPT  # Docker's DROP would cut Podman off
docker import /root/box.tar box
docker network create agents
"""
ENFORCED = {
    "podman": "podman run --rm --annotation ebpf-egress/contract=intake",
    "podman-raw": "podman run --rm --annotation ebpf-egress/contract=intake --cap-add NET_RAW --user 1000",
    "docker": "docker run --rm --runtime intake",
    "docker-resolver": "docker run --rm --runtime intake --network agents",
}
UNTOUCHED = ("podman run --rm", "docker run --rm --runtime ebpf-egress")
CURL = "curl -sS -m 60"


@contextlib.contextmanager
def lab_with_origins():
    with Lab() as lab:
        lab.api, lab.unlisted = lab.world.https("api.test"), lab.world.http("unlisted.test")
        lab.world.https("files.test")
        yield lab


@contextlib.contextmanager
def node_with_engines(lab):
    with provisioned(lab, "6.1") as guest:
        (guest.share / "intake.yaml").write_text(CONTRACT)
        guest.check(ENGINES, 900)
        yield guest


@pytest.fixture(scope="module")
def lab():
    with lab_with_origins() as lab:
        yield lab


@pytest.fixture(scope="module")
def guest(lab):
    with node_with_engines(lab) as guest:
        yield guest


@pytest.fixture(autouse=True)
def journal(guest):
    yield
    print(guest.run("journalctl --no-pager -n 30 -t ebpf-egress").output)


def run_status(guest, run):
    return json.loads(guest.check(f"ebpf-egress status --json {run}"))["runs"][0]


def unit(guest, name):
    return guest.check(f"systemctl show --value -p {name} ebpf-egress").strip()


def test_the_unit_is_active_and_feeds_its_watchdog(guest):
    assert (unit(guest, "ActiveState"), unit(guest, "UnitFileState")) == ("active", "enabled")
    fed = unit(guest, "WatchdogTimestampMonotonic")
    wait_for(lambda: unit(guest, "WatchdogTimestampMonotonic") != fed, "the watchdog", 60)
    assert unit(guest, "NRestarts") == "0"
    assert guest.check(f"systemd-analyze verify {SOURCE}/configs/systemd/ebpf-egress.service") == ""


def test_the_demo_and_status_work(guest):
    print(guest.check("ebpf-egress demo", 900))
    assert json.loads(guest.check("ebpf-egress status --json"))["node"]


def test_run_works_against_the_hardened_unit(guest, lab):
    script = f"{CURL} https://api.test/v1/run; {CURL} {lab.unlisted.address} 2>/dev/null; echo $?"
    command = f"ebpf-egress run -c /share/intake.yaml --user nobody -- sh -c '{script}' 2>/dev/null"
    assert guest.check(command) == "ok\n7\n"


@pytest.mark.parametrize("engine", ENFORCED)
def test_a_container_is_enforced_from_its_start(guest, lab, engine):
    witness = lab.world.witness()
    script = f"""
        {CURL} {lab.unlisted.address} 2>/dev/null; echo $?
        {CURL} unlisted.test 2>/dev/null; echo $?
        {CURL} https://files.test
        {CURL} https://api.test/v1/{engine}
        {CURL} -o /dev/null -w "%{{http_code}}\\n" -d x https://api.test/v1/write
        echo $EBPF_EGRESS_RUN_ID
    """
    *outcomes, run = guest.check(f"{ENFORCED[engine]} box sh -c '{script}'").split()
    assert outcomes == ["7", "6", "ok", "ok", "403"]
    assert witness.packets(lab.unlisted.address) == []
    assert "unlisted.test" not in lab.world.dns.names
    assert lab.api.requests[-1].path == f"/v1/{engine}"
    guest.check(f"ebpf-egress wait {run}")
    status = run_status(guest, run)
    assert (status["state"], status["budget"]["destinations"]["used"]) == ("completed", 2)


def test_an_unknown_contract_stops_the_container(guest):
    refused = guest.run("podman run --rm --annotation ebpf-egress/contract=absent box sh -c 'echo started'")
    assert refused.status and "started" not in refused.output
    assert 'unknown contract "absent"' in guest.check("journalctl -t ebpf-egress")


@pytest.mark.parametrize("engine", ["podman", "docker", "containerd"])
def test_attach_to_a_running_container(guest, lab, engine):
    client = "podman" if engine == "podman" else "docker"
    container = guest.check(f"{client} run -d --name web box sleep 3600").strip()
    probe = f"{client} exec web {CURL} {lab.unlisted.address}"
    try:
        assert guest.check(probe) == "ok\n"
        reference = f"containerd://{container}" if engine == "containerd" else "web"
        run = guest.check(f"ebpf-egress attach --container {reference} -c /share/intake.yaml").strip()
        assert guest.run(probe).status == 7
        assert guest.check(f"{client} exec web {CURL} -k https://files.test") == "ok\n"
    finally:
        guest.check(f"{client} kill web; {client} rm -f web")
    guest.check(f"ebpf-egress wait {run}")


def test_a_restart_policy_raises_an_alert_after_a_plain_attach(guest):
    guest.check("docker run -d --name web --restart always box sleep 3600")
    try:
        run = guest.check("ebpf-egress attach --container web -c /share/intake.yaml").strip()
        guest.check("kill -KILL $(docker inspect --format '{{.State.Pid}}' web)")
        alerts = f"ebpf-egress log --json --event alert --run {run}"
        wait_for(lambda: "sandbox-not-enforced" in guest.check(alerts), "the alert", 300)
        assert run_status(guest, run)["state"] == "completed"
    finally:
        guest.check("docker rm -f web")


def test_a_stopped_agent_opens_nothing_and_stops_only_the_containers_that_opt_in(guest, lab):
    guest.check("docker run -d --name web --runtime intake box sleep 3600; systemctl stop ebpf-egress")
    try:
        assert guest.run(f"docker exec web {CURL} {lab.unlisted.address}").status == 7
        for engine in ("podman", "docker"):
            refused = guest.run(f"{ENFORCED[engine]} box sh -c 'echo started'")
            assert refused.status and "started" not in refused.output
        assert "ebpf-egress: " in refused.output
        for command in UNTOUCHED:
            assert guest.check(f"{command} box {CURL} {lab.unlisted.address}") == "ok\n"
        guest.check("systemctl start ebpf-egress")
        assert guest.check(f"docker exec web {CURL} https://api.test/v1/again") == "ok\n"
    finally:
        guest.check("systemctl start ebpf-egress; docker rm -f web")


def test_uninstall_refuses_while_a_container_runs_unless_forced(guest):
    guest.check("docker run -d --name web --runtime intake box sleep 3600")
    try:
        assert "--force" in guest.run("ebpf-egress uninstall").output
        assert guest.check("ls /sys/fs/bpf").startswith("ebpf-egress")
        guest.check("systemctl stop ebpf-egress; ebpf-egress uninstall --force")
        assert guest.check("ls /sys/fs/bpf") == ""
    finally:
        guest.check("docker rm -f web; systemctl start ebpf-egress")


class TestRemoval:
    """Removal cannot be undone, so it has a guest of its own."""

    @pytest.fixture
    def lab(self):
        with lab_with_origins() as lab:
            yield lab

    @pytest.fixture
    def guest(self, lab):
        with node_with_engines(lab) as guest:
            yield guest

    def test_the_documented_removal_leaves_containers_working_and_keeps_the_log(self, guest, lab):
        guest.check("ebpf-egress run -c /share/intake.yaml --user nobody -- true")
        manual = (REPOSITORY / "docs/deployment.md").read_text()
        (steps,) = re.findall(r"To remove the files as well:\n\n((?: {4}.*\n)+)", manual)
        guest.check("ebpf-egress uninstall\n" + steps.replace("sudo ", ""))
        assert unit(guest, "ActiveState") == "inactive"
        assert guest.check("ls /sys/fs/bpf") == ""
        assert guest.run("command -v ebpf-egress").status
        assert "run_ended" in guest.check("grep -rh run_ended /var/lib/ebpf-egress")
        for engine in ("podman", "docker"):
            assert guest.check(f"{engine} run --rm box {CURL} {lab.unlisted.address}") == "ok\n"
