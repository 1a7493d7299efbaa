import json

from msgspec.structs import replace

from ebpf_egress.audit.analysis.reconcile import reconcile
from ebpf_egress.audit.log import records
from ebpf_egress.audit.report.history import LISTED_AT_EACH_END, RunFacts, RunHistory
from ebpf_egress.audit.report.page import render
from ebpf_egress.model.events import Charge, Process
from ebpf_egress.text import printable
from tests.support.events import HOSTILE, decision, ended, narrowed, policy, started, total
from tests.support.pages import Page


def page(*events, limit=1000):
    rules = [{"id": "api", "destination": "api.example.test"}]
    contract = json.dumps({"version": 1, "agent": "intake", "budget": {"bytes_out": limit}, "rules": rules})
    events = [started(policy(contract)), *events]
    stamped = (replace(e, seq=n, ts=records.timestamp(n), hash="ab") for n, e in enumerate(events))
    history = RunHistory()
    return Page(render(RunFacts(history, reconcile(history.watch(stamped)), None)))


def curve(page):
    return next(attributes["d"] for _, attributes in page.elements if attributes.get("class") == "line")


def test_the_burn_down_follows_the_ledger():
    half = decision(rule="api", remaining={"bytes_out": 500}, debit=Charge(bytes_out=500))
    end = ended(destinations=[total("api.example.test", 1000)])
    assert curve(page(half, end)) == "M70 20.0H265V75.0L460 130.0V130.0H460.0"
    assert curve(page(half, end, limit="unlimited")) == "M70 130.0H265V75.0L460 20.0V20.0H460.0"


def test_hostile_text_stays_text():
    hostile = decision(host=HOSTILE, path=HOSTILE, process=Process(1, HOSTILE), class_=HOSTILE)
    less = narrowed(policy("{version: 1, agent: a, rules: []}"), drop=[HOSTILE])
    shown = page(hostile, replace(hostile, decision="deny"), less, ended(destinations=[total(HOSTILE, 1)]))

    assert shown.is_inert()
    assert printable(HOSTILE) in shown.text
    assert "does not reconcile" in shown.text


def test_a_long_run_lists_only_its_ends():
    shown = page(*(decision(rule="api", path=f"/n{n}/") for n in range(3000)))
    assert "3000 allow" in shown.text
    assert shown.text.count("api.example.test:443/n") == 2 * LISTED_AT_EACH_END
    assert "/n0/" in shown.text
    assert "/n2999/" in shown.text


def test_a_run_that_has_only_just_started():
    assert "active" in page().text


def test_a_dimension_of_a_later_release_gets_a_card():
    end = ended()
    end.budget["tokens"] = {"used": 3, "limit": 9}
    assert "Tokens 3 of 9" in page(end).text
