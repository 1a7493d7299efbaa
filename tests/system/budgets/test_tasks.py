"""Under `per: task`, the runs of one task draw on one budget, whatever happens between them."""

import pytest

from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.audit.report.history import RunHistory
from ebpf_egress.lab import wait_for
from tests.support.contracts import contract_flags
from tests.support.internals import forbid_restarts
from tests.support.sandboxes import InCgroup, Launched
from tests.system.budgets.helpers import (
    ISOLATE,
    POSTS,
    ending,
    new_name,
    new_sink,
    post,
    reauthorize,
    refusal,
    send,
    used,
)
from tests.system.resilience.faults import reboot, sql


def task_flags(lab, *sinks, key=None, **budget):
    rule = {"class": "web", "destination": [sink.url for sink in sinks]}
    return *contract_flags(lab, rule, budget={"per": "task", **budget}), "--task", key or new_name()


def attempt(lab, flags, sink, size):
    """Make one run that tries to send this much, and give its exit status."""
    script = f"head -c {size} /dev/zero > /dev/tcp/{sink.name}/{sink.port}"
    status = lab.egress("run", "--user", "nobody", *flags, "--", "bash", "-c", script).returncode
    sink.settle()
    return status


@pytest.mark.parametrize(("per", "statuses"), [("task", [0, 123, 125, 125]), ("run", [0, 0, 0, 0])])
def test_retries_get_what_is_left_only_under_per_task(site, per, statuses):
    sink = new_sink(site)
    flags = task_flags(site, sink, bytes_out="100KiB", per=per)
    assert [attempt(site, flags, sink, 60_000) for _ in statuses] == statuses
    assert 60_000 <= sink.received <= 102_400 if per == "task" else sink.received == 240_000


def test_the_evidence_says_that_the_task_ended_a_run_and_charts_only_the_runs_own_use(site):
    sink, last = new_sink(site), new_name()
    flags = task_flags(site, sink, bytes_out="100KiB")
    assert attempt(site, flags, sink, 90_000) == 0
    assert attempt(site, (*flags, "--id", last), sink, 20_000) == 123

    for words in (("log", "--run", last), ("report", last, "--format", "markdown")):
        assert "budget_exhausted (bytes_out) with its task" in site.egress(*words).stdout
    history = RunHistory()
    list(history.watch(LogCopy(str(site.state_dir / "audit")).events(run=last)))
    assert history.used["bytes_out"][-1].value == site.status(last)["budget"]["bytes_out"]["used"] < 12_400


def test_a_task_belongs_to_an_agent_an_identity_and_a_key(site):
    sink = new_sink(site)
    flags = task_flags(site, sink, bytes_out=1000)
    assert "needs --task KEY" in refusal(site, "run", *flags[:2], "--", "true")
    assert attempt(site, flags, sink, 2000) == 123
    assert attempt(site, (*flags, "--identity", "user:bob"), sink, 900) == 0
    assert attempt(site, (*flags[:3], new_name()), sink, 900) == 0
    said = refusal(site, "run", *flags, "--", "true")
    assert "exhausted its budget" in said
    new = reauthorize(site, said.split("reauthorize ")[1].split()[0], "--max-bytes", "5000")
    assert attempt(site, (*flags, "--identity", "user:bob"), sink, 900) == 123
    assert site.status(new)["unclaimed"]
    assert [attempt(site, flags, sink, size) for size in (1500, 3000, 1500)] == [0, 0, 123]


def test_the_first_run_fixes_the_limits(site):
    sink, key = new_sink(site), new_name()
    assert attempt(site, task_flags(site, sink, key=key, bytes_out=5000), sink, 3000) == 0
    assert (
        attempt(site, (*task_flags(site, sink, key=key, bytes_out=5000), "--max-bytes", "100"), sink, 500)
        == 123
    )
    assert attempt(site, task_flags(site, sink, key=key, bytes_out="1GiB"), sink, 1000) == 0
    assert attempt(site, task_flags(site, sink, key=key, bytes_out="1GiB", per="run"), sink, 2000) == 123
    assert sink.received == 4000


def test_destinations_and_shares_are_remembered_between_runs(site):
    sinks = [new_sink(site) for _ in range(3)]
    flags = task_flags(site, *sinks, destinations=3, classes={"web": {"destinations": 2}})
    assert [attempt(site, flags, sink, 10) for sink in (*sinks[:2], *sinks[1::-1], sinks[2])] == [
        0,
        0,
        0,
        0,
        123,
    ]

    site.world.http(host := new_name())
    once = {"destination": f"http://{host}/once", "budget": {"requests": 1}, **POSTS}
    model = {"destination": f"http://{host}/v1", "budget": {"bytes_out": 50_000, "separate": True}, **POSTS}
    contract = contract_flags(site, once, model, budget={"per": "task", "bytes_out": 2000})
    for path, size, reason in [("once", 1, "rule_requests"), ("v1", 30_000, "rule_bytes_out")]:
        first = Launched(site, *contract, "--task", path)
        assert post(first, f"http://{host}/{path}", size) == 200
        first.finish()
        second = Launched(site, *contract, "--task", path, *ISOLATE)
        assert post(second, f"http://{host}/{path}", size) == 403
        assert ending(site, second.id) == ("budget_exhausted", reason)


@pytest.mark.parametrize("end", ["budget_exhausted", "revoked"])
def test_parallel_runs_end_together_and_carry_on_together(site, end):
    sinks = [new_sink(site), new_sink(site)]
    flags = task_flags(site, *sinks, bytes_out=10_000)
    one, other = InCgroup(site, *flags), InCgroup(site, *flags)
    child = InCgroup(site, "--within", other.id)
    assert send(one, sinks[0], 4000) and send(child, sinks[1], 4000)
    assert used(one.status()["task_budget"]) == used(one.status()) + used(other.status()) > 8000
    if end == "revoked":
        site.egress("revoke", one.id, check=True)
    assert not send(one, sinks[0], 4000)
    assert {ending(site, agent.id)[0] for agent in (one, other, child)} == {end}
    assert "only a person" in refusal(site, "run", *flags, "--", "true")

    new = reauthorize(site, one.id)
    assert send(child, sinks[1], 4000) and send(one, sinks[0], 4000)
    assert used(site.status(new)["task_budget"], "destinations") == 2
    assert attempt(site, flags, sinks[0], 4000) == 123


def test_a_withdrawn_reauthorization_gives_the_hold_back(site):
    sink = new_sink(site)
    flags = task_flags(site, sink, bytes_out=100)
    assert attempt(site, (*flags, "--id", "spent"), sink, 200) == 123
    site.egress("revoke", pending := reauthorize(site, "spent"), check=True)
    assert f"reauthorize {pending}" in refusal(site, "run", *flags, "--", "true")


def test_the_window_starts_with_the_first_run(site):
    sink = new_sink(site)
    flags = task_flags(site, sink, window="3s")
    site.egress("run", *flags, "--id", "early", "--", "true")
    wait_for(lambda: site.status("early")["task_budget"]["state"] == "expired", "the window's end")
    assert "past its window" in refusal(site, "run", *flags, "--", "true")
    reauthorize(site, "early", "--window", "1h")
    assert attempt(site, flags, sink, 10) == 0


@pytest.mark.parametrize("way", ["clean", "unclean"])
def test_a_reboot_keeps_an_idle_task_and_holds_an_active_one_unless_it_is_clean(lab, way):
    sink = new_sink(lab)
    systemctl = lab.write("bin/systemctl", "#!/bin/sh\necho stopping; exit 1\n", 0o755)
    lab.env["PATH"] = f"{systemctl.parent}:{lab.env['PATH']}"
    lab.start_daemon()
    forbid_restarts(lab)
    idle, busy = (task_flags(lab, sink, bytes_out=5000) for _ in range(2))
    assert attempt(lab, idle, sink, 3000) == 0
    agent = InCgroup(lab, *busy)
    assert send(agent, sink, 1000)
    lab.kill_daemon()
    lab.start_daemon()
    assert send(agent, sink, 2000)
    lab.stop_daemon() if way == "clean" else lab.kill_daemon()
    reboot(lab, agent.cgroup)

    lab.start_daemon()
    assert [attempt(lab, idle, sink, 1500) for _ in range(2)] == [0, 123]
    if way == "unclean":
        assert f"reauthorize {agent.id}" in refusal(lab, "run", *busy, "--", "true")
        reauthorize(lab, agent.id, "--max-bytes", "2000")
    assert [attempt(lab, busy, sink, 1500) for _ in range(2)] == [0, 123]


def test_an_autostarted_daemon_leaves_between_runs_and_a_damaged_task_is_held(lab):
    sink = new_sink(lab)
    flags = task_flags(lab, sink, bytes_out=5000)
    assert attempt(lab, flags, sink, 3000) == 0
    wait_for(lambda: not lab.daemon_pid(), "the idle daemon to exit")
    assert attempt(lab, (*flags, "--id", "second"), sink, 1000) == 0
    assert used(lab.status("second")["task_budget"]) == 4000 + 2 * len(sink.name)
    sql(lab, """UPDATE tasks SET record = replace(CAST(record AS TEXT), '"bytes_out":4', '"bytes_out":1')""")
    assert "reauthorize second" in refusal(lab, "run", *flags, "--", "true")
    reauthorize(lab, "second")
    assert [attempt(lab, flags, sink, 3000) for _ in range(2)] == [0, 123]
