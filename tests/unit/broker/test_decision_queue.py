from types import SimpleNamespace

import msgspec

from ebpf_egress.audit.decisions import decision_event
from ebpf_egress.broker import limits
from ebpf_egress.broker.decision_queue import DecisionQueue
from ebpf_egress.model.events import Charge, EventDestination
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.verdict import refused


def denial(port, paid=0):
    to = EventDestination("a.test", None, port)
    decision = refused(Reason.PATH_NOT_ALLOWED)
    return decision_event(decision, layer="http", protocol="tcp", destination=to, debit=Charge(paid))


def records_past_the_burst(events):
    sent = []
    queue = DecisionQueue(1, SimpleNamespace(send=sent.append), SimpleNamespace(wake=lambda: None), None)
    for event in [*(denial(443) for _ in range(limits.DENIAL_BURST)), *events]:
        queue.add(event)
    queue.each_second()
    queue.close()
    records = [msgspec.to_builtins(event) for message in sent for event in message.events]
    assert not any("count" in record for record in records[: limits.DENIAL_BURST])
    return records[limits.DENIAL_BURST :]


def test_like_denials_are_counted_but_an_event_that_debited_something_is_not():
    records = records_past_the_burst([denial(1), denial(2), denial(1), denial(1, paid=5)])
    assert [(r["destination"]["port"], r.get("count")) for r in records] == [(1, None), (1, 2), (2, 1)]


def test_too_many_unlike_denials_become_one_that_has_no_class():
    *folded, rest = records_past_the_burst(denial(port) for port in range(limits.FOLDED_DENIALS + 3))
    assert len(folded) == limits.FOLDED_DENIALS
    assert (rest["decision"], rest["reason"], rest["count"]) == ("deny", "rate-limited", 3)
    assert rest["destination"] == {"host": None, "ip": None, "port": None}
    assert "class" not in rest
