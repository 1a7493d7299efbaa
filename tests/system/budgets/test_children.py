"""A child run has its parent's reach at most, and each of its debits is charged to all its ancestors."""

import json

import pytest

from ebpf_egress.lab import wait_for
from tests.support.contracts import allow, contract_flags
from tests.support.internals import forbid_restarts, pins
from tests.support.released import OLD
from tests.support.sandboxes import BehindVeth, InCgroup, Launched
from tests.system.budgets.helpers import (
    APPROVAL,
    ISOLATE,
    POSTS,
    ending,
    new_name,
    new_sink,
    open_run,
    post,
    reauthorize,
    reconciled,
    refusal,
    send,
    shares,
    used,
)

LIMIT = 3_000_000


@pytest.mark.parametrize("killed", [False, True], ids=["daemon up", "kill -9"])
def test_sixteen_children_at_once_deliver_no_more_than_the_parents_limit(make_lab, killed):
    lab = make_lab(broker_workers=2)
    lab.start_daemon()
    forbid_restarts(lab)
    origins = [lab.world.sink("direct.test", 9000), lab.world.tls("tunnel.test", handler=_sink)]
    origins.append(lab.world.sink("inspected.test", 80))
    rules = [{"destination": to} for to in ("tcp://direct.test:9000", "tunnel.test", "http://inspected.test")]
    parent = open_run(lab, *contract_flags(lab, *rules, budget={"bytes_out": LIMIT}))
    middle = open_run(lab, "--within", parent)
    children = [InCgroup(lab, "--within", (parent, middle)[number % 2]) for number in range(16)]
    paths = [("direct.test", 9000), ("tunnel.test", 443, "tls"), ("inspected.test", 80)]
    handles = [child.connect(*paths[number % 3]) for number, child in enumerate(children)]
    head = f"PUT / HTTP/1.1\r\nHost: inspected.test\r\nTransfer-Encoding: chunked\r\n\r\n{LIMIT:x}\r\n"
    for number, (child, handle) in enumerate(zip(children, handles, strict=True)):
        child.send(handle, (head if number % 3 == 2 else "") + "x" * 1000)
    wait_for(lambda: all(origin.received >= 5000 for origin in origins), "bytes by every path")
    if killed:
        lab.kill_daemon()
    for child, handle in zip(children, handles, strict=True):
        child.begin("push", handle, LIMIT)
    for child in children:
        child.outcome()
    if killed:
        assert {run["state"] for run in lab.status()["runs"]} == {"budget_exhausted"}
        assert LIMIT / 2 < sum(origin.received for origin in origins) <= LIMIT
        lab.start_daemon()

    runs = [parent, middle, *(child.id for child in children)]
    assert {ending(lab, run) for run in runs} == {("budget_exhausted", "bytes_out")}
    for origin in origins:
        origin.settle()
    assert LIMIT / 2 < sum(origin.received for origin in origins) <= LIMIT
    lab.stop_daemon()
    lab.start_daemon()
    ends = lab.events(event="run_ended")
    assert sorted(end["run_id"] for end in ends) == sorted(runs)
    sent = {end["run_id"]: used(end) for end in ends}
    assert sent[parent] == sum(sent[child.id] for child in children) <= LIMIT
    assert sent[middle] == sum(sent[child.id] for child in children[1::2])
    assert {end.get("ended_by") for end in ends if end["run_id"] != parent} == {parent}
    if not killed:
        assert len(reconciled(lab, parent)["descendants"]) == 17
        assert lab.events(event="alert", kind="reconcile") == []


def _sink(sock, connection):
    while chunk := sock.recv(65536):
        connection.note(chunk)


def test_a_child_that_passes_its_own_limit_ends_alone_and_is_charged_nothing_for_it(site):
    origin = site.world.http(host := new_name())
    parent = Launched(site, *allow(f"http://{host}"), "--max-bytes", "100KiB", "--identity", "user:ann")
    small = Launched(site, "--within", parent.id, "--max-bytes", "10KiB", *ISOLATE)
    other = BehindVeth(site, "--within", parent.id)
    assert [post(agent, f"http://{host}/", 6000) for agent in (parent, small, other)] == [200] * 3
    before = used(parent.status())
    assert post(small, f"http://{host}/", 6000) == 403
    assert ending(site, small.id) == ("budget_exhausted", "bytes_out")
    assert (small.exit(), used(parent.status()), origin.received) == (123, before, 18_000)
    assert post(other, f"http://{host}/", 60_000) == 200
    status = other.status()
    assert (status["within"], status["parent"], status["identity"]) == (parent.id, None, "user:ann")
    last = site.wait_event(run_id=other.id, event="decision", layer="http")
    assert (last["within"], last["remaining"]["bytes_out"]) == (parent.id, 102_400 - before)

    parent.finish()
    assert ending(site, other.id) == ("completed", "ancestor-ended")
    result = reconciled(site, parent.id)
    assert result["destinations"][0]["decisions"] == 4
    assert result["totals"]["bytes_out"]["ledger"] == used(site.status(parent.id)) > 78_000


def test_a_debit_that_an_ancestor_refuses_is_charged_to_nobody(site):
    origin = site.world.http(host := new_name())
    rule = {"destination": f"http://{host}", "class": "web", "budget": {"bytes_out": "1MiB", "requests": 9}}
    budget = {"bytes_out": 10_000, "classes": {"web": {"bytes_out": "1MiB"}}}
    top = open_run(site, *contract_flags(site, rule, budget=budget))
    middle = open_run(site, "--within", top)
    child = InCgroup(site, "--within", middle)
    assert post(InCgroup(site, "--within", top), f"http://{host}/", 6000) == 200
    assert post(child, f"http://{host}/", 6000) == 403
    assert ending(site, top) == ending(site, child.id) == ("budget_exhausted", "bytes_out")
    for status in (child.status(), site.status(middle)):
        assert (used(status), used(status, "destinations")) == (len(host), 0)
        assert [share["bytes_out"]["used"] for share in status["shares"]] == [0, 0]
    assert (origin.received, child.status()["refused"]["host"]) == (6000, host)


def test_a_destination_and_a_name_count_once_for_each_run_that_they_are_new_to(site):
    sinks = [new_sink(site) for _ in range(3)]
    parent = open_run(site, *allow(*(sink.url for sink in sinks)), "--max-destinations", "2")
    first, second = InCgroup(site, "--within", parent), InCgroup(site, "--within", parent)
    assert all(send(first, sink, 10) for sink in sinks[:2])
    assert all(send(second, sink, 10) for sink in reversed(sinks[:2]))
    for status in (site.status(parent), first.status(), second.status()):
        assert (used(status, "destinations"), used(status, "names")) == (2, 2)
    assert not send(second, sinks[2], 10)
    assert ending(site, parent) == ending(site, first.id) == ("budget_exhausted", "destinations")


def test_children_draw_on_their_parents_shares(site):
    origin = site.world.http(host := new_name())
    once = {"id": "once", "destination": f"http://{host}/once", "budget": {"requests": 1}, **POSTS}
    model = {"id": "model", "destination": f"http://{host}/v1", **POSTS}
    model["budget"] = {"bytes_out": "1MiB", "separate": True}
    parent = open_run(site, *contract_flags(site, once, model, budget={"bytes_out": 5000}))
    renamed = [
        {"id": f"my-{name}", "destination": f"http://{host}/{name}/mine", **POSTS} for name in ("once", "v1")
    ]
    first = InCgroup(site, "--within", parent)
    second = InCgroup(site, "--within", parent, *contract_flags(site, *renamed))
    assert [post(agent, f"http://{host}/v1/mine", 100_000) for agent in (first, second)] == [200, 200]
    assert post(second, f"http://{host}/v1/other", 1) == 403
    assert shares(site.status(parent))["model"]["bytes_out"]["used"] > 200_000
    assert [post(agent, f"http://{host}/once/mine", 1) for agent in (first, second)] == [200, 403]
    assert ending(site, parent) == ("budget_exhausted", "rule_requests")
    assert len(origin.requests) == 3
    reconciled(site, parent)


def test_narrowing_goes_down_only_and_widening_reaches_only_later_children(site):
    one, two, three, later = hosts = [new_name() for _ in range(4)]
    for host in hosts:
        site.world.tcp(host, 7)
    parent = InCgroup(site, *allow(*(f"tcp://{host}:7" for host in hosts[:3])))
    child, sibling = InCgroup(site, "--within", parent.id), InCgroup(site, "--within", parent.id)
    grandchild = InCgroup(site, "--within", child.id)
    family = [parent, child, grandchild, sibling]

    def reach(host):
        return [agent.attempt("echo", host, 7) == "ok" for agent in family]

    flow = grandchild.connect(one, 7)
    site.egress("narrow", parent.id, "--drop", "allow-1", check=True)
    assert grandchild.attempt("exchange", flow) != "ok"
    assert reach(one) == [False] * 4
    assert grandchild.events(event="narrowed")[0]["by"] == "ancestor"
    site.egress("narrow", child.id, "--drop", "allow-2", check=True)
    assert (reach(two), reach(three)) == ([True, False, False, True], [True] * 4)

    site.egress("widen", parent.id, "--allow", f"tcp://{later}:7", *APPROVAL, check=True)
    family += [InCgroup(site, "--within", parent.id), InCgroup(site, "--within", child.id)]
    assert reach(later) == [True, False, False, False, True, False]
    site.egress("revoke", child.id, check=True)
    assert reach(three) == [True, False, False, True, True, False]
    assert ending(site, grandchild.id) == ("revoked", "ancestor-ended")


def test_a_child_cannot_ask_for_more_than_its_parent_has(site):
    rule = {"destination": "https://a.example.test/v1", "methods": ["GET"]}
    parent = open_run(site, *contract_flags(site, rule, budget={"bytes_out": "1MiB"}))
    for flags, message in [
        (allow("b.example.test"), "a child can only narrow"),
        (("--max-bytes", "2MiB"), "can only ask for less"),
        (("--max-names", "unlimited"), "can only ask for less"),
        (("--identity", "user:ann"), "has no identity"),
        (("--observe",), "cannot --observe"),
        (("--credentials", "key"), "is not in the budget"),
        (contract_flags(site, rule | POSTS), "methods: the parent has GET"),
        (contract_flags(site, {"destination": "a.example.test"}), "the parent cannot reach it"),
        (contract_flags(site, rule, agent="other"), "a child has its parent's"),
        (contract_flags(site, rule, inbound=[{"port": 80, "from": "10.0.0.0/8"}]), "does not accept this"),
    ]:
        assert message in refusal(site, "open", "--within", parent, *flags)
    assert "no-such" in refusal(site, "run", "--within", "no-such", "--", "true")
    inside = "run", "--user", "root", "--within", parent, "--", *site.program
    assert "inside a sandbox" in refusal(site, *inside, "open", "--within", parent)
    assert len(site.events(event="child_started", run_id=parent)) == 1
    site.egress("finish", parent, check=True)
    assert "is completed" in refusal(site, "run", "--within", parent, "--", "true")


def test_eight_levels_are_charged_together_and_a_ninth_is_refused(site):
    sink = new_sink(site)
    chain = [
        open_run(
            site, *contract_flags(site, {"destination": sink.url}, budget={"per": "task"}), "--task", "deep"
        )
    ]
    for _ in range(7):
        chain.append(open_run(site, "--within", chain[-1]))
    deepest = InCgroup(site, "--within", chain[-1])
    assert "8 levels deep" in refusal(site, "open", "--within", deepest.id)
    assert send(deepest, sink, 5000)
    status = deepest.status()
    assert {used(site.status(run)) for run in chain} == {used(status), used(status["task_budget"])}
    assert used(status) == 5000 + len(sink.name)


def test_the_parents_window_ends_its_children(site):
    sink = new_sink(site)
    child = InCgroup(site)
    parent = open_run(site, *allow(sink.url), "--window", "4s")
    child.attach("--within", parent)
    assert ending(site, child.id) == ending(site, parent) == ("expired", "window")
    assert (child.status()["ended_by"], send(child, sink, 1)) == (parent, False)


@pytest.mark.parametrize("top", ["open", "attached", "killed"])
def test_reauthorizing_an_ancestor_carries_its_waiting_descendants_on(site, top):
    first, second = new_sink(site), new_sink(site)
    flags = *allow(first.url, second.url), "--max-bytes", "10000", "--max-destinations", "2"
    parent = (
        open_run(site, *flags)
        if top == "open"
        else (InCgroup if top == "attached" else Launched)(site, *flags).id
    )
    middle = open_run(site, "--within", parent)
    frozen = Launched(site, "--within", middle, "--on-terminal", "freeze")
    alone, spender = (
        InCgroup(site, "--within", parent, "--max-bytes", "100"),
        InCgroup(site, "--within", parent),
    )
    killed = Launched(site, "--within", parent)
    assert send(frozen, second, 100) and send(spender, first, 100)
    assert not send(alone, first, 200) and not send(spender, first, 20_000)
    assert ending(site, frozen.id) == ("budget_exhausted", "bytes_out")
    assert killed.exit() == 123
    assert f"reauthorize {parent}" in refusal(site, "reauthorize", spender.id, *APPROVAL)

    new = reauthorize(site, parent, "--max-bytes", "50000")
    if top == "killed":
        claimer = Launched(site, "--id", new)
        assert send(claimer, first, 1)
    assert send(spender, first, 20_000) and send(frozen, second, 20_000) and send(frozen, first, 1)
    assert (send(alone, first, 1), alone.status()["successor"], killed.status()["successor"]) == (
        False,
        None,
        None,
    )
    carried = site.status(frozen.status()["successor"])
    assert site.status(carried["within"])["within"] == new
    assert site.events(event="reauthorized", run_id=carried["id"])[0]["ticket"] == "OPS-1"
    assert {row["host"] for row in site.status(new)["destinations"]} == {first.name, second.name}

    assert "is more than" in refusal(site, "reauthorize", alone.id, *APPROVAL, "--max-bytes", "1MiB")
    reauthorize(site, alone.id, "--max-bytes", "1000")
    assert send(alone, first, 500) and send(InCgroup(site, "--within", parent), first, 1)
    assert not send(spender, first, 20_000)
    assert ending(site, new) == ("budget_exhausted", "bytes_out")
    reconciled(site, new)


def test_a_run_of_the_release_keeps_its_counters_as_a_parent_and_the_release_refuses_a_family(lab):
    sinks = [new_sink(lab), new_sink(lab)]
    OLD.start_daemon(lab)
    forbid_restarts(lab)
    rule = {"destination": [sink.url for sink in sinks], "budget": {"bytes_out": 50_000}}
    lab.program, program = OLD.program, lab.program
    parent = InCgroup(lab, *contract_flags(lab, rule))
    assert send(parent, sinks[0], 10_000) and send(parent, sinks[1], 10_000)
    lab.stop_daemon()
    lab.program = program
    lab.start_daemon()
    child = InCgroup(lab, "--within", parent.id)
    assert send(child, sinks[1], 10_000)
    status = parent.status()
    assert (shares(status)["rule-0"]["bytes_out"]["used"], used(status, "destinations")) == (30_000, 2)

    lab.stop_daemon()
    refused = lab.run(*OLD.program, "daemon")
    assert (refused.returncode, "nothing was changed" in refused.stderr) == (1, True), refused.stderr
    lab.start_daemon()
    for command in ("finish", "detach"):
        lab.egress(command, child.id, check=True)
    wait_for(lambda: not (pins(lab) / "v1/lineages").exists(), "the map to be unpinned")
    lab.stop_daemon()
    OLD.start_daemon(lab)
    assert send(parent, sinks[0], 10_000) and not send(parent, sinks[0], 11_000)
    assert json.loads(lab.run(*OLD.program, "status", "--all", "--json", check=True).stdout)["runs"]
