from hashlib import sha256

import pytest

from ebpf_egress.policy.load.assemble import assemble, budget_from, extra_rules
from tests.support.policies import NOW, ask, contract, error, load, reader, reason

CONTRACT = contract(
    "id: api, class: third-party, destination: a.test/v1, methods: [GET, POST], credential: t, "
    "justification: T",
    "id: pypi, destination: [pypi.test, '*.files.test']",
    "id: db, class: internal, destination: 'tcp://db.test:5432'",
    top="budget: {destinations: 5, bytes_out: 1MiB}\ndeny: [no.test]",
)
EXCEPTION = "requesting_agent: a\ndestination: https://portal.test/data\njustification: T-9"


def widen(files=None, expires_at=None, require=(), base=None, **flags):
    base = base or load(CONTRACT)
    return extra_rules(base, flags, reader(files or {}), NOW, "alice", "T-5", expires_at, require)


def test_allow_alone_is_a_policy():
    flags = {"allow": ["A.test", "https://a.test:443", "b.test/v1"], "max_bytes": "2GiB", "window": 90}
    loaded = assemble(flags, reader({}), NOW)
    assert (loaded.agent, [rule.id for rule in loaded.rules]) == ("ad-hoc", ["allow-1", "allow-2"])
    assert (loaded.budget.bytes_out, loaded.budget.window) == (2 << 30, 90)
    assert [reason(loaded, f"POST {url}") for url in ("a.test", "b.test/v1")] == [
        "allowed",
        "method-not-allowed",
    ]


def test_no_policy_is_an_error():
    assert "give -c FILE" in error(assemble, {}, reader({}), NOW)
    assert "no .yaml" in error(assemble, {"contracts": ["empty"]}, reader({}), NOW)


def test_a_folder_joins_a_contract_and_its_exceptions_and_pins_each():
    files = {
        "d/a.yaml": CONTRACT,
        "d/OPS 7.yaml": EXCEPTION,
        "d/b.yaml": contract(top="budget: {destinations: 9}"),
    }
    loaded = assemble({"contracts": ["d", "d/a.yaml"]}, reader(files), NOW)
    assert ask(loaded, "portal.test/data/1")["rule"] == "OPS-7"
    assert loaded.budget.destinations == 5
    assert loaded.sources == tuple((name, sha256(text.encode()).hexdigest()) for name, text in files.items())


def test_files_must_be_for_one_agent():
    files = {"x.yaml": EXCEPTION.replace("agent: a", "agent: b")}
    message = error(load, CONTRACT, files=files, contracts=["c.yaml", "x.yaml"])
    assert message.startswith('x.yaml:1: this file is for the agent "b"')


def test_the_node_can_require_tickets_expiries_and_identities():
    require = ("justification", "expires_at", "identity")
    lines = error(load, CONTRACT, require=require, reach=["api"]).split("\n")
    assert lines[0] == 'c.yaml:4: rule "api": this node requires "expires_at" on every rule'
    assert len(lines) == 2
    assert "requires an identity" in lines[1]
    assert load(f"{EXCEPTION}\nexpires_at: 2028-01-01T00:00:00Z", require=require, identity="me").rules


def test_widening_adds_rules_with_a_ticket_an_expiry_and_free_ids():
    start = load(CONTRACT)
    once = start.widened(widen(allow=["new.test"], expires_at=NOW + 60))
    twice = once.widened(widen({"api.yaml": EXCEPTION}, base=once, contracts=["api.yaml"], allow=["b.test"]))
    added = [(rule.id, rule.justification, rule.requested_by) for rule in twice.rules[3:]]
    assert added == [("widen-1", "T-5", "alice"), ("api-2", "T-9", "alice"), ("widen-2", "T-5", "alice")]
    assert [reason(twice, "new.test", now=NOW + n) for n in (59, 60)] == ["allowed", "rule-expired"]
    assert twice.budget == start.budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to add"),
        ({"allow": ["no.test"]}, "deny names no.test"),
        ({"allow": ["b.test"], "require": ["expires_at"]}, 'requires "expires_at"'),
        ({"files": {"x": f"{EXCEPTION}\ncredential: other"}}, "not in the run's budget"),
        ({"files": {"x": f"{EXCEPTION}\nexpires_at: 2020-01-01T00:00:00Z"}}, "already expired"),
        ({"files": {"x": EXCEPTION.replace("agent: a", "agent: b")}}, "not the run's"),
        ({"files": {"x": contract("destination: b.test", top="deny: [c.test]")}}, "rules only"),
    ],
)
def test_a_widening_that_would_not_work_is_refused(options, message):
    assert message in error(widen, contracts=list(options.get("files", ())), **options)


def test_reauthorizing_may_exceed_the_contract():
    budget = budget_from(load(CONTRACT).budget, {"max_bytes": "1GiB", "max_destinations": None})
    assert (budget.bytes_out, budget.destinations) == (1 << 30, 5)
