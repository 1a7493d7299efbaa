"""An upgrade swaps the programs or changes nothing. A reboot closes the runs that it cut short."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.system.resilience.helpers import (
    all_paths_work,
    attached,
    build_release,
    chain_verifies,
    hooked_programs,
    launched,
    next_release,
    restart,
    three_paths,
)

UNVERIFIABLE = r"""
SEC("cgroup/sock_release")
int careless(struct bpf_sock *sk)
{
    u32 number = 1;
    return !((struct sandbox *)bpf_map_lookup_elem(&sandboxes, &number))->run;
}
\g<0>"""


def pins(lab):
    own = lab.inside(lab.state_dir / "bpf/pins")
    return own if own.exists() else next(lab.inside("/sys/fs/bpf").glob("ebpf-egress-*"))


def test_an_upgrade_and_its_rollback_swap_every_program_and_keep_the_maps(node, origins):
    agent = attached(node, *three_paths(node))
    assert all_paths_work(agent)
    assert agent.hold("open", "tunnel.test", 443, "tunnel.test") == "ok"
    for programs in (next_release(node), None):
        assert agent.echo_held("open") == "ok"
        before, used = hooked_programs(agent.cgroup), agent.used()
        node.stop_daemon()
        node.configure(programs=programs)
        node.start_daemon()
        after = hooked_programs(agent.cgroup)
        assert before
        assert after.keys() == before.keys()
        assert all(len(ids) == 1 and ids != before[hook] for hook, ids in after.items())
        assert agent.echo(origins.db.address, 7, 100) == "ok"
        assert agent.used() == used + 100
        assert agent.echo(origins.portal.address, 7) == "EPERM"
    assert agent.echo_held("open") == "ok"


def test_a_failed_or_incompatible_upgrade_changes_nothing_and_says_why(node, origins):
    agent = attached(node, *three_paths(node))
    assert all_paths_work(agent)
    used = agent.used()
    node.stop_daemon()
    longer = (r"u64 events_lost;", r"\g<0> u64 added;")
    releases = {
        "No such file": node.dir / "missing.o",
        "cannot load": node.write("cut.o", next_release(node).read_bytes()[:5000]),
        "invalid mem access": build_release(node, "careless", "egress.c", "char LICENSE", UNVERIFIABLE),
        'incompatible with the pinned map "ledgers"': build_release(node, "longer", "maps.h", *longer),
        "lacks programs/on_connect6": build_release(
            node, "less", "cgroup_calls.h", r"CALL_HOOK\(connect6.*", ""
        ),
    }

    def state():
        pinned = {path: path.stat().st_ino for path in pins(node).rglob("*")}
        return hooked_programs(agent.cgroup), pinned, node.events()

    before = state()
    for why, programs in releases.items():
        node.configure(programs=programs)
        done = node.egress("daemon")
        assert (done.returncode, why in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
            done.stderr
        )
        assert state() == before
        assert (agent.echo(origins.db.address, 7), agent.echo(origins.portal.address, 7)) == ("ok", "EPERM")
    node.configure(programs=None)
    node.start_daemon()
    assert agent.used() == used + len(releases)
    assert all_paths_work(agent)


def test_records_from_a_later_release_are_refused_before_anything_changes(node, origins):
    agent = attached(node, *three_paths(node))
    node.stop_daemon()
    before = hooked_programs(agent.cgroup)
    with contextlib.closing(sqlite3.connect(node.state_dir / "runs.db")) as records:
        records.execute("PRAGMA user_version = 99")
    done = node.egress("daemon")
    assert (done.returncode, "from a later release" in done.stderr) == (1, True)
    assert hooked_programs(agent.cgroup) == before


def test_after_a_reboot_active_runs_are_closed_as_interrupted(node, origins):
    """What a reboot does: no process, cgroup or pin is left, and the boot id is another."""
    agents = [start(node, *three_paths(node), id=start.__name__) for start in (attached, launched)]
    assert all(map(all_paths_work, agents))
    node.egress("run", "--id", "done", *three_paths(node), "--", "true", check=True)
    node.kill_daemon()
    for agent in agents:
        agent.process.kill()
    for cgroup in (agents[0].cgroup, *(path.parent for path in node.cgroup_parent.glob("*/cgroup.kill"))):
        (cgroup / "cgroup.kill").write_text("1")
        wait_for(lambda events=cgroup / "cgroup.events": "populated 0" in events.read_text())
        cgroup.rmdir()
    shutil.rmtree(pins(node))
    with contextlib.closing(sqlite3.connect(node.state_dir / "runs.db")) as records, records:
        assert records.execute("UPDATE facts SET value = 'earlier' WHERE name = 'boot_id'").rowcount == 1

    node.start_daemon()
    assert [node.egress("wait", agent.id).returncode for agent in agents] == [122, 122]
    restart(node)
    assert sorted((end["run_id"], end["state"], end["reason"]) for end in node.events(event="run_ended")) == [
        ("attached", "revoked", "interrupted"),
        ("done", "completed", None),
        ("launched", "revoked", "interrupted"),
    ]
    assert all_paths_work(launched(node, *three_paths(node), id="new"))
    assert chain_verifies(node)


@pytest.mark.parametrize("start", [attached, launched])
def test_a_sandbox_that_outlives_the_pins_is_closed_when_its_run_is_said_to_be(node, world, origins, start):
    agent = start(node, *three_paths(node))
    assert all_paths_work(agent)
    node.kill_daemon()
    shutil.rmtree(pins(node))
    assert agent.echo(origins.portal.address, 7) == "EPERM"
    node.start_daemon()
    assert node.wait_event(event="run_ended")["reason"] == "interrupted"
    if start is launched:
        assert agent.process.wait(20) == 122
    else:
        witness = world.witness()
        assert [agent.echo(host.address, 7) for host in (origins.portal, origins.db)] == ["EPERM", "EPERM"]
        assert witness.packets() == []


def test_a_daemon_that_a_departing_run_started_stops_when_asked(node, origins):
    """`run` blocks signals while it has a command, and the daemon must not inherit that."""
    attached(node, *three_paths(node), id="staying")
    leaving = launched(node, *three_paths(node))
    node.kill_daemon()
    assert leaving.leave() == 0
    status = Path(f"/proc/{node.daemon_pid()}/status").read_text()
    assert "SigBlk:\t0000000000000000" in status
    node.stop_daemon()
