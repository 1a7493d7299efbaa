"""An upgrade swaps the programs or changes nothing. A reboot closes the runs that it cut short."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.support.internals import attached_programs, forbid_restarts, pins
from tests.support.sandboxes import InCgroup, Launched
from tests.system.resilience.faults import reboot
from tests.system.resilience.helpers import (
    all_paths_work,
    build_release,
    chain_verifies,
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


def test_an_upgrade_and_its_rollback_swap_every_program_and_keep_the_maps(node, origins):
    agent = InCgroup(node, *three_paths(node))
    assert all_paths_work(agent)
    flow = agent.connect("tunnel.test", 443, "tls")
    for programs in (next_release(node), None):
        assert agent.exchange(flow) == "ok"
        before, used = attached_programs(agent.cgroup), agent.used("bytes_out")
        node.stop_daemon()
        node.configure(programs=programs)
        node.start_daemon()
        after = attached_programs(agent.cgroup)
        assert before
        assert after.keys() == before.keys()
        assert all(len(ids) == 1 and ids != before[hook] for hook, ids in after.items())
        assert agent.echo(origins.db.address, 7, "x" * 100) == "ok"
        assert agent.used("bytes_out") == used + 100
        assert agent.attempt("echo", origins.portal.address, 7) == "EPERM"
    assert agent.exchange(flow) == "ok"


def test_a_failed_or_incompatible_upgrade_changes_nothing_and_says_why(node, origins):
    agent = InCgroup(node, *three_paths(node))
    assert all_paths_work(agent)
    used = agent.used("bytes_out")
    node.stop_daemon()
    longer = (r"u64 events_lost;", r"\g<0> u64 added;")
    releases = {
        "No such file": node.dir / "missing.o",
        "cannot load": node.write("cut.o", next_release(node).read_bytes()[:5000]),
        "invalid mem access": build_release(node, "careless", "char LICENSE", UNVERIFIABLE),
        'incompatible with the pinned map "ledgers"': build_release(node, "longer", *longer),
        "lacks programs/on_connect6": build_release(node, "less", r"CALL_HOOK\(connect6.*", ""),
    }

    def state():
        pinned = {path: path.stat().st_ino for path in pins(node).rglob("*")}
        return attached_programs(agent.cgroup), pinned, node.events()

    before = state()
    for why, programs in releases.items():
        node.configure(programs=programs)
        done = node.egress("daemon")
        assert (done.returncode, why in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
            done.stderr
        )
        assert state() == before
        assert agent.echo(origins.db.address, 7, "x") == "ok"
        assert agent.attempt("echo", origins.portal.address, 7) == "EPERM"
    node.configure(programs=None)
    node.start_daemon()
    assert agent.used("bytes_out") == used + len(releases)
    assert all_paths_work(agent)


def test_records_from_a_later_release_are_refused_before_anything_changes(node, origins):
    agent = InCgroup(node, *three_paths(node))
    node.stop_daemon()
    before = attached_programs(agent.cgroup)
    with contextlib.closing(sqlite3.connect(node.state_dir / "runs.db")) as records:
        records.execute("PRAGMA user_version = 99")
    done = node.egress("daemon")
    assert (done.returncode, "from a later release" in done.stderr) == (1, True)
    assert attached_programs(agent.cgroup) == before


def test_after_a_reboot_active_runs_are_closed_as_interrupted(node, origins):
    forbid_restarts(node)
    agents = [
        InCgroup(node, *three_paths(node), id="attached"),
        Launched(node, *three_paths(node), id="launched"),
    ]
    assert all(map(all_paths_work, agents))
    node.egress("run", "--id", "done", *three_paths(node), "--", "true", check=True)
    node.kill_daemon()
    for agent in agents:
        agent.process.kill()
    reboot(node, agents[0].cgroup)

    node.start_daemon()
    assert [node.egress("wait", agent.id).returncode for agent in agents] == [122, 122]
    restart(node)
    assert sorted((end["run_id"], end["state"], end["reason"]) for end in node.events(event="run_ended")) == [
        ("attached", "revoked", "interrupted"),
        ("done", "completed", None),
        ("launched", "revoked", "interrupted"),
    ]
    assert all_paths_work(Launched(node, *three_paths(node), id="new"))
    assert chain_verifies(node)


@pytest.mark.parametrize("start", [InCgroup, Launched], ids=["attached", "launched"])
def test_a_sandbox_that_outlives_the_pins_is_closed_when_its_run_is_said_to_be(node, world, origins, start):
    forbid_restarts(node)
    agent = start(node, *three_paths(node))
    assert all_paths_work(agent)
    node.kill_daemon()
    shutil.rmtree(pins(node))
    assert agent.attempt("echo", origins.portal.address, 7) == "EPERM"
    node.start_daemon()
    assert node.wait_event(event="run_ended")["reason"] == "interrupted"
    if start is Launched:
        assert agent.process.wait(20) == 122
    else:
        witness = world.witness()
        for host in (origins.portal, origins.db):
            assert agent.attempt("echo", host.address, 7) == "EPERM"
        assert witness.packets() == []


def test_a_daemon_that_a_departing_run_started_stops_when_asked(node, origins):
    """`run` blocks signals while it has a command, and the daemon must not inherit that."""
    forbid_restarts(node)
    InCgroup(node, *three_paths(node), id="staying")
    leaving = Launched(node, *three_paths(node))
    node.kill_daemon()
    assert leaving.exit() == 0
    status = Path(f"/proc/{node.daemon_pid()}/status").read_text()
    assert "SigBlk:\t0000000000000000" in status
    node.stop_daemon()
