import pytest
from msgspec.structs import replace

from ebpf_egress.audit.analysis.reconcile import reconcile
from ebpf_egress.audit.log import records
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.events import Charge, FlowSent
from ebpf_egress.policy.load.assemble import extra_rules
from tests.support.events import decision, ended, narrowed, policy, started, total, widened

POLICY = policy("""
    version: 1
    agent: intake
    rules:
      - {id: records, destination: https://api.example.test/v1/, methods: [GET]}
      - {id: mirror, destination: "*.mirror.test"}
      - {id: spare, destination: "tcp://203.0.113.0/24:22"}
    deny: [bad.mirror.test]
""")
GET = decision(rule="records", method="GET", capability="read-only-fetch", debit=Charge(bytes_out=80))
LOOKUP = decision(port=None, layer="dns")
API = [total("api.example.test", 80), total("api.example.test", 16, port=0, counted=False)]


def reconciled(*events):
    """A number among the events sets the clock."""
    now, logged = 0, []
    for event in events:
        if isinstance(event, int):
            now = event
        else:
            logged.append(replace(event, seq=len(logged) + 1, ts=records.timestamp(now)))
    return reconcile(logged)


def findings(*events):
    result = reconciled(*events)
    assert result["ok"] == (not result["findings"])
    return [(finding["kind"], finding["destination"]) for finding in result["findings"]]


def test_a_run_within_its_contract():
    refused = decision(host="paste.test", verdict="deny")
    result = reconciled(
        started(POLICY), LOOKUP, GET, refused, replace(refused, count=4), ended(destinations=API)
    )

    assert (result["ok"], result["state"]) == (True, "completed")
    assert result["totals"]["bytes_out"] == {"ledger": 96, "log": 96}
    assert [(row["destination"], row["bytes_out"]) for row in result["destinations"]] == [
        ("api.example.test:443", 80)
    ]
    assert result["attempts"] == [{"destination": "paste.test:443", "reason": "host-not-allowed", "count": 5}]
    assert result["rules"] == [
        {
            "id": "records",
            "declared": ["read-only-fetch", "file-transfer-inbound"],
            "observed": ["read-only-fetch"],
        }
    ]
    assert result["unused_rules"] == ["mirror", "spare"]


@pytest.mark.parametrize(
    ("allowed", "where"),
    [
        (decision(host="paste.test", rule="mirror"), "paste.test:443"),
        (decision(host="bad.mirror.test", rule="mirror"), "bad.mirror.test:443"),
        (decision(host="a.mirror.test", port=8443, rule="mirror"), "a.mirror.test:8443"),
        (replace(GET, method="HEAD"), "api.example.test:443"),
        (replace(GET, capability="authenticated-write"), "api.example.test:443"),
        (replace(GET, would_deny=True, reason="path-not-allowed"), "api.example.test:443"),
    ],
)
def test_reach_that_no_rule_declared(allowed, where):
    assert findings(started(POLICY), GET, allowed) == [("undeclared", where)]


def test_an_address_is_declared_by_its_network():
    rows = [{**total(None, 5, port=22), "ip": "203.0.113.10"}]
    assert findings(started(POLICY), decision(host=None, port=22), ended(destinations=rows)) == []


def test_the_policy_in_force_at_the_time_decides():
    less = narrowed(POLICY.narrowed(["records"]))
    assert findings(started(POLICY), GET, 100, less, 101, GET) == []
    assert findings(started(POLICY), GET, 100, less, 200, GET) == [("undeclared", "api.example.test:443")]

    rules = extra_rules(POLICY, {"allow": ["extra.test"]}, None, 0, "bob", "OPS-1", None, ())
    more, extra = widened(POLICY.widened(rules)), decision(host="extra.test")
    assert findings(started(POLICY), more, extra) == []
    assert findings(started(POLICY), extra, more) == [("undeclared", "extra.test:443")]


def test_a_destination_that_the_log_cannot_account_for():
    end = ended(destinations=[*API, total("a.mirror.test", 9), total("paste.test", 1)])
    assert findings(started(POLICY), LOOKUP, GET, decision(host="a.mirror.test", verdict="deny"), end) == [
        ("unaccounted", "a.mirror.test:443"),
        ("unaccounted", "paste.test:443"),
        ("undeclared", "paste.test:443"),
    ]


def test_a_request_stopped_part_way_accounts_for_its_bytes():
    stopped = replace(GET, decision="deny", reason="bytes-exhausted")
    assert findings(started(POLICY), LOOKUP, stopped, ended(destinations=API)) == []


def test_totals_that_disagree():
    end = ended(destinations=API)
    assert findings(started(POLICY), LOOKUP, GET, GET, end) == [("totals", "api.example.test:443")]
    end.budget["bytes_out"] = {"used": 97, "limit": 90}
    assert findings(started(POLICY), LOOKUP, GET, end) == [
        ("totals", "bytes_out"),
        ("over-budget", "bytes_out"),
    ]


def test_missing_evidence_is_never_a_pass():
    assert findings(LOOKUP, GET, ended(destinations=API)) == [("incomplete", None)]
    with pytest.raises(InvalidInput):
        reconcile([])


def test_a_remainder_at_an_inspected_destination_is_a_finding_with_its_size():
    request = replace(GET, layer="http", flow=7)
    more = FlowSent(
        flow=7,
        part=1,
        started_at="",
        destination=GET.destination,
        path="/",
        rule="records",
        debit=Charge(900),
    )
    end = ended(destinations=[total("api.example.test", 980)])
    assert reconciled(started(POLICY), request, more, end)["unaccounted_bytes"] == 0

    result = reconcile(
        [replace(e, ts=records.timestamp(0)) for e in (started(POLICY), request, end)], lambda *_: ["a crash"]
    )
    [finding] = result["findings"]
    assert (result["unaccounted_bytes"], finding["bytes_out"], finding["cause"]) == (900, 900, "a crash")


def test_a_dead_workers_record_may_overstate():
    unknown = replace(GET, layer="http", flow=7, error="outcome-unknown", debit=Charge(500))
    assert findings(started(POLICY), LOOKUP, unknown, ended(destinations=API)) == []


def test_a_first_contact_that_a_crash_repeated_counts_once():
    contact = decision(host="a.mirror.test", rule="mirror", debit=Charge(517, 1))
    assert (
        findings(started(POLICY), contact, contact, ended(destinations=[total("a.mirror.test", 517)])) == []
    )
