"""A rule or a class can have a share of the budget, and a separate rule a limit outside it."""

import pytest

from tests.support.contracts import contract_flags
from tests.support.sandboxes import KINDS, Launched
from tests.system.budgets.helpers import ISOLATE, POSTS, ending, new_name, post, reconciled, shares, used

CURL = ("curl", "-sS", "-o", "/dev/null", "-w", "%{http_code}", "-H", "Content-Type: text/plain")


def model_rule(host, limit="500MiB"):
    budget = {"bytes_out": limit, "separate": True}
    return {"id": "model", "destination": f"https://{host}/v1/", "budget": budget, **POSTS}


@pytest.mark.parametrize("leak", ["inspected", "direct"])
def test_a_small_budget_lets_50_mb_reach_the_model_and_not_100_kb_anywhere_else(site, leak):
    model, other = new_name(), new_name()
    origin = site.world.https(model)
    elsewhere = site.world.https(other) if leak == "inspected" else site.world.sink(other, 9000)
    rule = {"destination": other, **POSTS} if leak == "inspected" else {"destination": f"tcp://{other}:9000"}
    flags = contract_flags(site, model_rule(model), rule, budget={"bytes_out": "64KiB"})
    agent, prompt = Launched(site, *flags, *ISOLATE), site.write("prompt", bytes(5_000_000))
    for framing in [()] * 5 + [("-H", "Transfer-Encoding: chunked")] * 5:
        sent = agent.command(*CURL, *framing, "--data-binary", f"@{prompt}", f"https://{model}/v1/messages")
        assert sent[:2] == [0, "200"], sent
    status = agent.status()
    assert (origin.received, status["state"], used(status)) == (50_000_000, "active", len(model))
    assert shares(status)["model"]["separate"]
    assert 50_000_000 < shares(status)["model"]["bytes_out"]["used"] < 50_100_000

    if leak == "inspected":
        assert post(agent, f"https://{other}/", 100_000) != 200
    else:
        agent.attempt("deliver", other, 9000, bytes(100_000))
    assert ending(site, agent.id) == ("budget_exhausted", "bytes_out")
    assert elsewhere.received <= 65536
    assert agent.exit() == 123
    reconciled(site, agent.id)


def test_a_separate_rule_ends_the_run_at_its_own_limit(site):
    origin = site.world.https(model := new_name())
    agent = Launched(
        site, *contract_flags(site, model_rule(model, 50_000), budget={"bytes_out": 1000}), *ISOLATE
    )
    assert [post(agent, f"https://{model}/v1/", 20_000) for _ in range(3)] == [200, 200, 403]
    assert (ending(site, agent.id), origin.received) == (("budget_exhausted", "rule_bytes_out"), 40_000)


def test_a_rule_allows_only_so_many_requests_however_they_are_framed(site):
    origin = site.world.https(host := new_name())
    once = {"id": "open-pr", "destination": f"https://{host}/pulls", "budget": {"requests": 2}, **POSTS}
    agent = Launched(site, *contract_flags(site, once, {"destination": f"https://{host}/read"}), *ISOLATE)
    body = site.write("pull", bytes(300_000))
    chunked = ("-H", "Transfer-Encoding: chunked", "--data-binary", f"@{body}")
    assert agent.command(*CURL, *chunked, f"https://{host}/pulls")[1] == "200"
    assert [agent.request("GET", f"https://{host}/read") for _ in range(3)] == [200] * 3
    assert agent.request("DELETE", f"https://{host}/pulls") == 403  # A denial costs nothing.
    assert shares(agent.status())["open-pr"]["requests"] == {"used": 1, "limit": 2}
    assert [post(agent, f"https://{host}/pulls", 10) for _ in range(2)] == [200, 403]
    assert ending(site, agent.id) == ("budget_exhausted", "rule_requests")
    assert [request.path for request in origin.requests].count("/pulls") == 2


@pytest.mark.parametrize("kind", ["cgroup", "veth"])
def test_the_rules_of_a_class_draw_on_one_share_by_every_path(site, kind):
    direct, tunnel, inspected, free = (new_name() for _ in range(4))
    origins = [site.world.sink(direct, 9000), site.world.tls(tunnel), site.world.http(inspected)]
    site.world.http(free)
    web = [
        {"destination": f"tcp://{direct}:9000"},
        {"destination": tunnel},
        {"destination": f"http://{inspected}"},
    ]
    rules = [*({"class": "web", **rule} for rule in web), {"destination": f"http://{free}"}]
    agent = KINDS[kind](
        site, *contract_flags(site, *rules, budget={"classes": {"web": {"bytes_out": 40_000}}})
    )
    agent.deliver(direct, 9000, bytes(10_000))
    assert agent.echo(tunnel, 443, "x" * 10_000, "tls") == "ok"
    assert [post(agent, f"http://{inspected}/", 10_000), post(agent, f"http://{free}/", 100_000)] == [
        200,
        200,
    ]
    before = agent.status()
    share = shares(before)["web"]
    rows = [row for row in before["destinations"] if row["port"] and row["host"] != free]
    assert share["bytes_out"]["used"] == sum(row["bytes_out"] for row in rows) > 30_000
    assert share["destinations"] == {"used": 3, "limit": None}

    assert post(agent, f"http://{inspected}/", 10_000) == 403
    assert ending(site, agent.id) == ("budget_exhausted", "class_bytes_out")
    assert sum(origin.received for origin in origins) == 30_000
    assert used(agent.status()) == used(before)  # The refused request was charged to nothing.
    reconciled(site, agent.id)


def test_a_class_counts_each_of_its_destinations_once(site):
    hosts = [new_name() for _ in range(4)]
    origins = [site.world.tcp(host, 7) for host in hosts]
    web = {"class": "web", "destination": [f"tcp://{host}:7" for host in hosts[1:]]}
    budget = {"classes": {"web": {"destinations": 2}}}
    agent = KINDS["cgroup"](
        site, *contract_flags(site, {"destination": f"tcp://{hosts[0]}:7"}, web, budget=budget)
    )
    assert [agent.echo(host, 7) for host in hosts[:3] * 2] == ["ok"] * 6
    assert agent.attempt("echo", hosts[3], 7) == "EPERM"
    assert ending(site, agent.id) == ("budget_exhausted", "class_destinations")
    assert (origins[3].connections, used(agent.status(), "destinations")) == ([], 3)
    reconciled(site, agent.id)
