"""Gives `explain --run` its verdict, from what the log says of the run's policies, mode and lifetime."""

from collections.abc import Iterable

from ebpf_egress.audit.log.records import seconds
from ebpf_egress.model.events import Event, Narrowed, RunEnded, RunStarted, Widened
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.review.explain import DescribedRequest, Explanation, Revision, explain_run

_ENFORCED_IN_OBSERVE_MODE = (Reason.HOST_DENIED.slug, Reason.ADDRESS_GUARD.slug)


def explain_past(events: Iterable[Event], request: DescribedRequest, at: float | None) -> Explanation | None:
    """With no moment, say whether the run could have done it at any time. With no policy, give None."""
    history: list[Revision] = []
    started: RunStarted | None = None
    ended: RunEnded | None = None
    for event in events:
        if isinstance(event, RunStarted | Narrowed | Widened):
            history.append(Revision(seconds(event.ts), Policy.from_stored(event.policy)))
        started = event if isinstance(event, RunStarted) else started
        ended = event if isinstance(event, RunEnded) else ended
    if not history:
        return None
    answer = explain_run(history, request, at)
    if at is not None and started and at < seconds(started.ts):
        return _not_active(answer, Reason.RUN_NOT_STARTED, f"it began at {started.ts}")
    if at is not None and ended and at > seconds(ended.ts):
        return _not_active(answer, Reason.RUN_ENDED, f"it ended at {ended.ts}")
    denied = answer["decision"] == "deny"
    if denied and started and started.observe and answer["reason"] not in _ENFORCED_IN_OBSERVE_MODE:
        answer["decision"], answer["would_deny"] = "allow", True
        answer["note"] = "allowed by observe mode; the contract would deny it"
    return answer


def _not_active(answer: Explanation, reason: Reason, when: str) -> Explanation:
    answer["decision"], answer["reason"], answer["enforced_by"] = "deny", reason.slug, None
    answer["rule"], answer["nearest_rule"] = None, answer["rule"] or answer["nearest_rule"]
    answer["note"] = f"the run was not active then; {when}"
    return answer
