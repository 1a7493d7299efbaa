"""A sandbox that comes back unenforced after a plain `attach` raises one alert."""

import contextlib
import json
import sqlite3

import pytest

from ebpf_egress.lab.host import wait_for
from ebpf_egress.runs.departures import ALERT_KIND, FACT, LINGER_SECONDS, MOST_DEPARTURES, WATCH_SECONDS
from tests.support.internals import call_daemon
from tests.support.processes import stalled
from tests.support.runc import Container


def attach(lab, **place):
    return call_daemon(lab, "attach", flags={"allow": ["api.test"]}, **place)["id"]


def attached_cgroup(lab):
    cgroup = lab.cgroup()
    return cgroup, attach(lab, cgroup=str(cgroup))


def come_back(lab, cgroup):
    cgroup.mkdir(parents=True)
    return lab.popen("sleep", "600", cgroup=cgroup)


def alert_for(lab, run):
    return lab.wait_event(event="alert", kind=ALERT_KIND, run_id=run)


def alerted(lab):
    """Give the runs that have an alert, once a later one shows that the daemon has looked again."""
    cgroup, last = attached_cgroup(lab)
    cgroup.rmdir()
    come_back(lab, cgroup)
    alert_for(lab, last)
    return [alert["run_id"] for alert in lab.events(event="alert", kind=ALERT_KIND)][:-1]


def edit_departures(lab, edit):
    with contextlib.closing(sqlite3.connect(lab.state_dir / "runs.db")) as records, records:
        (stored,) = records.execute("SELECT value FROM facts WHERE name = ?", (FACT,)).fetchone()
        records.execute("REPLACE INTO facts VALUES (?, ?)", (FACT, json.dumps(edit(json.loads(stored)))))


def test_the_run_completes_and_the_return_is_logged_notified_and_counted(lab):
    paged = lab.write("paged", "")
    lab.configure(notify=[{"exec": ["tee", "-a", paged]}], metrics="127.0.0.1:9464")
    lab.start_daemon()
    series = f'ebpf_egress_alerts_total{{kind="{ALERT_KIND}"}}'
    cgroup, run = attached_cgroup(lab)
    cgroup.rmdir()
    assert lab.wait_event(event="run_ended", run_id=run)["state"] == "completed"
    assert f"{series} 0" in lab.run("curl", "127.0.0.1:9464/metrics").stdout

    come_back(lab, cgroup)
    assert str(cgroup) in alert_for(lab, run)["message"]
    wait_for(lambda: ALERT_KIND in paged.read_text(), "the notification")
    assert f"{series} 1" in lab.run("curl", "127.0.0.1:9464/metrics").stdout
    assert lab.egress("reconcile", run).returncode == 0


@pytest.mark.parametrize("fate", ["stays", "exits", "is removed"])
def test_a_return_between_two_looks_is_found(node, fate):
    cgroup, run = attached_cgroup(node)
    with stalled(node):
        cgroup.rmdir()
        cgroup.mkdir()
        if fate == "stays":
            node.popen("sleep", "600", cgroup=cgroup)
        else:
            node.run("true", cgroup=cgroup)
        if fate == "is removed":
            cgroup.rmdir()
    alert_for(node, run)
    assert node.wait_event(event="run_ended", run_id=run)["state"] == "completed"


def test_a_crash_loop_raises_one_alert_though_the_parent_went_too(node):
    cgroup = node.cgroup() / "agent.service"
    cgroup.mkdir()
    run = attach(node, cgroup=str(cgroup))
    cgroup.rmdir()
    cgroup.parent.rmdir()
    assert alerted(node) == []
    for _ in range(2):
        process = come_back(node, cgroup)
        assert alerted(node).count(run) == 1
        process.kill()
        process.wait()
        cgroup.rmdir()


def test_an_empty_cgroup_raises_none_until_it_has_a_process(node):
    cgroup, run = attached_cgroup(node)
    cgroup.rmdir()
    cgroup.mkdir()
    assert alerted(node) == []
    (cgroup / "child").mkdir()
    node.popen("sleep", "600", cgroup=cgroup / "child")
    alert_for(node, run)


def test_none_after_a_detach_or_when_the_new_one_was_attached_first(node):
    detached, detached_late, attached_again = (attached_cgroup(node) for _ in range(3))
    call_daemon(node, "finish", run=detached[1])
    call_daemon(node, "detach", run=detached[1])
    for cgroup, _ in (detached, detached_late, attached_again):
        cgroup.rmdir()
    node.wait_event(event="run_ended", run_id=detached_late[1])
    call_daemon(node, "detach", run=detached_late[1])
    come_back(node, detached[0])
    come_back(node, detached_late[0])
    attached_again[0].mkdir()
    attach(node, cgroup=str(attached_again[0]))
    node.popen("sleep", "600", cgroup=attached_again[0])
    assert alerted(node) == []


def test_a_link_of_the_same_name_raises_one_once_it_has_a_carrier(node):
    guest = node.guest()
    run = attach(node, interface=guest.interface)
    guest.close()
    with node.netlink() as ip:
        ip.link("add", ifname=guest.interface, kind="veth", peer="far", state="up")
        assert alerted(node) == []
        ip.link("set", ifname="far", state="up")
    assert guest.interface in alert_for(node, run)["message"]


def test_none_for_a_pod_since_each_of_its_sandboxes_is_attached_first(node):
    guest = node.guest()
    attach(node, interface=guest.interface, reauthorize_command="kubectl")
    guest.close()
    assert node.guest().interface == guest.interface
    assert alerted(node) == []


def test_a_restarted_container_raises_one_when_it_starts(node):
    box = Container(node).start()
    run = node.egress("attach", "--container", box.reference, "--allow", "api.test").stdout.strip()
    box.runtime("delete", "--force", check=True)
    assert box.create() == 0
    assert alerted(node) == []
    box.runtime("start", check=True)
    assert box.id in alert_for(node, run)["message"]


def test_none_for_a_container_of_the_hook_even_if_its_next_start_is_refused(node):
    contract = node.write("contracts/intake.yaml", "{version: 1, agent: intake, rules: []}")
    box = Container(node, annotations={"ebpf-egress/contract": "intake"})
    box.spec["hooks"] = {"createRuntime": [{"path": box.hook[0], "args": box.hook}]}
    box.start().runtime("delete", "--force", check=True)
    contract.unlink()
    assert box.create()
    assert alerted(node) == []


def test_a_departure_outlives_the_daemon(node):
    before, meanwhile = attached_cgroup(node), attached_cgroup(node)
    before[0].rmdir()
    node.wait_event(event="run_ended", run_id=before[1])
    node.kill_daemon()
    meanwhile[0].rmdir()
    come_back(node, meanwhile[0])
    node.start_daemon()
    alert_for(node, meanwhile[1])
    come_back(node, before[0])
    alert_for(node, before[1])
    node.stop_daemon()
    node.start_daemon()
    assert alerted(node) == [meanwhile[1], before[1]]


def test_a_cgroup_that_is_back_after_a_reboot_raises_one(node):
    cgroup, run = attached_cgroup(node)
    node.stop_daemon()
    cgroup.rmdir()
    with contextlib.closing(sqlite3.connect(node.state_dir / "runs.db")) as records, records:
        records.execute("UPDATE facts SET value = 'earlier' WHERE name = 'boot_id'")
    come_back(node, cgroup)
    node.start_daemon()
    assert node.wait_event(event="run_ended", run_id=run)["reason"] == "interrupted"
    alert_for(node, run)


def test_an_autostarted_daemon_lingers_and_the_next_one_carries_on(lab):
    cgroup = lab.cgroup()
    run = lab.egress("attach", "--cgroup", cgroup, "--allow", "api.test").stdout.strip()
    cgroup.rmdir()
    lab.wait_event(event="reconciled", run_id=run)
    with pytest.raises(TimeoutError):
        wait_for(lambda: not lab.daemon_pid(), timeout=3.5)
    lab.stop_daemon()
    edit_departures(lab, lambda gone: [gone[0] | {"at": gone[0]["at"] - LINGER_SECONDS}])
    lab.egress("wait", run, check=True)
    wait_for(lambda: not lab.daemon_pid(), "the idle exit")
    come_back(lab, cgroup)
    lab.egress("wait", run, check=True)
    alert_for(lab, run)


def test_the_oldest_are_forgotten_past_the_limits_of_time_and_number(node):
    cgroup, run = attached_cgroup(node)
    cgroup.rmdir()
    node.wait_event(event="run_ended", run_id=run)

    def restart_with(count, age):
        def copies(gone):
            first = gone[-1] | {"at": gone[-1]["at"] - age}
            return [
                (gone[-1] if n else first)
                | {"place": ["cgroup", f"{cgroup}-{age}-{n}"], "run_id": f"{age}-{n}"}
                for n in range(count)
            ]

        node.stop_daemon()
        edit_departures(node, copies)
        node.start_daemon()
        alerted(node)  # This is one more departure.
        for n in range(2):
            come_back(node, cgroup.with_name(f"{cgroup.name}-{age}-{n}"))
        alert_for(node, f"{age}-1")
        assert f"{age}-0" not in alerted(node)

    restart_with(MOST_DEPARTURES, age=0)
    restart_with(2, age=WATCH_SECONDS)
