"""Keeps the denials that wait for a person, and carries out that person's decision.

Only `approve` gives a run anything, and no message from a sandbox or a broker worker leads to it.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.config.sources import PolicyError, quoted
from ebpf_egress.errors import EgressError, UnknownRun
from ebpf_egress.model import events
from ebpf_egress.model.holds import Attempt, HoldOutcome
from ebpf_egress.model.status import PendingDenial
from ebpf_egress.policy import approvals
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load import merge
from ebpf_egress.policy.rules import Rule
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval, Operator
from ebpf_egress.runs.table import RunTable

MAX_PENDING = 16  # for each run
MAX_UNAPPROVED = 64  # Once this many of a run's holds were rejected or have expired, it holds no more.
ONCE_SECONDS = 3600
TIMER_SECONDS = 0.005  # The loop's timers may be this early.


class HoldResult(NamedTuple):
    """With no outcome, the attempt was not held. `once` is a rule that this request alone may use."""

    outcome: HoldOutcome | None = None
    once: Rule | None = None


@dataclass
class Hold:
    id: str
    run: Run
    attempt: Attempt
    remedy: approvals.Remedy
    since: float
    process: events.Process | None
    revision: int
    waiters: list[asyncio.Future[HoldResult]] = field(default_factory=list)

    @property
    def until(self) -> float:
        return self.since + self.run.record.recovery.hold_for

    def describe(self) -> PendingDenial:
        attempt, rule = self.attempt, self.remedy.rule
        return PendingDenial(
            id=self.id,
            run_id=self.run.id,
            agent=self.run.record.agent,
            destination={"host": attempt.host, "ip": None, "port": attempt.port},
            scheme=attempt.scheme,
            method=attempt.method,
            path=attempt.path,
            reason=self.remedy.denial.reason.slug,
            rule=approvals.rule_document(rule),
            held_at=timestamp(self.since),
            expires_at=timestamp(self.until),
            waiting=len(self.waiters),
        )


class Holds:
    def __init__(
        self,
        runs: RunTable,
        changes: RunChanges,
        journal: Journal,
        require: tuple[str, ...],
        announce: Callable[[Run, events.Held], None],
    ) -> None:
        """`announce` tells people of a new hold, which is in the log by then."""
        self._runs, self._changes, self._journal = runs, changes, journal
        self._require, self._announce = require, announce
        self._holds: dict[str, Hold] = {}
        self._deciding: set[str] = set()

    def __contains__(self, denial_id: str) -> bool:
        return denial_id in self._holds

    def pending(self, run: str | None = None) -> list[PendingDenial]:
        self.review()
        return [hold.describe() for hold in self._holds.values() if run in (None, hold.run.id)]

    async def wait(self, number: int, attempt: Attempt, process: events.Process | None) -> HoldResult:
        """Return once an attempt that the broker has denied may be judged again, or is to be refused."""
        run = self._runs.open.get(number)
        if not run or not run.active:
            return HoldResult()
        denial_id = run.denials.id_of(attempt)
        if once := run.denials.once.take(attempt, run.now()):
            return HoldResult("approved", once)
        hold = self._holds.get(denial_id) or self._open(denial_id, run, attempt, process)
        if isinstance(hold, HoldResult):
            return hold
        waiter: asyncio.Future[HoldResult] = asyncio.get_running_loop().create_future()
        hold.waiters.append(waiter)
        try:
            return await waiter
        finally:
            hold.waiters.remove(waiter)

    async def approve(
        self, denial_id: str, approval: Approval, seconds: float | None
    ) -> tuple[Run, list[str]]:
        """Widen a run by the narrowest rule for a denial. Give the run, and the id of that rule."""
        for run in self._runs.open.values():
            if approval.call_id in run.record.calls:
                return run, run.record.calls[approval.call_id]
        run, attempt = self._find(denial_id)
        if denial_id in self._deciding:
            raise EgressError(f"somebody else is approving {denial_id} at this moment")
        if approval.once and not attempt.method and not run.record.recovery.explains:
            raise EgressError(
                f"--once cannot count the connections of run {run.id}, which has --on-deny refuse; use --for"
            )
        seconds = ONCE_SECONDS if approval.once else seconds
        expires_at = seconds and round(run.now() + seconds, 3)
        approval = approval._replace(denial_id=denial_id)

        def narrowest(policy: Policy) -> tuple[Rule, ...]:
            return (self._rule(run, policy, attempt, approval, expires_at),)

        self._deciding.add(denial_id)
        try:
            if approval.once:
                added = [await self._changes.allow_once(run, attempt, narrowest, approval)]
            else:
                added = await self._changes.widen(run, narrowest, approval, expires_at)
        finally:
            self._deciding.remove(denial_id)
        run.denials.rejected.discard(denial_id)
        if approval.once and (hold := self._holds.get(denial_id)):
            self._release_one(hold)
        self.review()
        return run, added

    def reject(self, denial_id: str, by: str, ticket: str | None, operator: Operator, via: str | None) -> Run:
        """Refuse a held denial now. For the rest of its run, like requests are refused without asking."""
        self.review()
        hold = self._holds.get(denial_id)
        if not hold or denial_id in self._deciding:
            raise UnknownRun(f"no denial {quoted(denial_id)} is held; see `ebpf-egress pending`")
        uid, sudo_uid = operator
        event = events.Rejected(id=denial_id, by=by, ticket=ticket, uid=uid, sudo_uid=sudo_uid, via=via)
        self._journal.emit(hold.run.own(event))
        hold.run.denials.rejected.add(denial_id)
        self._close(hold, "rejected")
        return hold.run

    def review(self) -> None:
        """End the holds whose time is up, whose run has ended, or that a new policy has settled."""
        for hold in list(self._holds.values()):
            run = hold.run
            if hold.id in self._deciding:
                continue
            if not run.active:
                if run.life.concluded:  # By now the broker has stopped or paused what was waiting.
                    self._close(hold, None)
            elif run.now() >= hold.until:
                self._close(hold, "expired")
            elif hold.revision != run.revision:
                hold.revision = run.revision
                found = approvals.remedy(run.policy, hold.attempt, run.now())
                if found and found.may_be_held:
                    hold.remedy = found
                else:
                    self._close(hold, "approved" if _is_allowed(run, hold.attempt) else None)

    def _open(
        self, denial_id: str, run: Run, attempt: Attempt, process: events.Process | None
    ) -> Hold | HoldResult:
        found = approvals.remedy(run.policy, attempt, run.now())
        if found is None and _is_allowed(run, attempt):
            return HoldResult("approved")  # The approval overtook this request.
        if not (
            found and found.may_be_held and run.record.recovery.on_deny == "hold" and self._journal.writable
        ):
            return HoldResult()
        if denial_id in run.denials.rejected:
            return HoldResult("rejected")
        waiting = sum(hold.run is run for hold in self._holds.values())
        if waiting >= MAX_PENDING or waiting + run.record.unapproved >= MAX_UNAPPROVED:
            return HoldResult("over-limit")
        hold = self._holds[denial_id] = Hold(denial_id, run, attempt, found, run.now(), process, run.revision)
        asyncio.get_running_loop().call_later(run.record.recovery.hold_for + TIMER_SECONDS, self.review)
        run.denials.remember(attempt)
        shown = hold.describe()
        event = events.Held(
            id=denial_id,
            destination=events.EventDestination(attempt.host, None, attempt.port),
            scheme=attempt.scheme,
            method=attempt.method,
            path=attempt.path,
            reason=shown["reason"],
            rule=shown["rule"],
            expires_at=shown["expires_at"],
            process=process,
        )
        self._journal.emit(run.own(event))
        self._announce(run, event)
        return hold

    def _release_one(self, hold: Hold) -> None:
        """Let the first like request go. Any others wait on, and with none, the client's retry will pass."""
        waiting = [waiter for waiter in hold.waiters if not waiter.done()]
        if waiting and (once := hold.run.denials.once.take(hold.attempt, hold.run.now())):
            waiting[0].set_result(HoldResult("approved", once))
        if len(waiting) <= 1:
            self._close(hold, None)

    def _close(self, hold: Hold, outcome: HoldOutcome | None) -> None:
        del self._holds[hold.id]
        if outcome in ("rejected", "expired"):
            hold.run.record.unapproved += 1
            hold.run.unsaved = True
        for waiter in hold.waiters:
            if not waiter.done():
                waiter.set_result(HoldResult(outcome))

    def _find(self, denial_id: str) -> tuple[Run, Attempt]:
        if hold := self._holds.get(denial_id):
            return hold.run, hold.attempt
        for run in self._runs.open.values():
            if attempt := run.denials.attempt(denial_id):
                return run, attempt
        raise UnknownRun(
            f"no live run has the denial {quoted(denial_id)}; see `ebpf-egress pending` or `status`"
        )

    def _rule(
        self, run: Run, policy: Policy, attempt: Attempt, approval: Approval, expires_at: float | None
    ) -> Rule:
        found = approvals.remedy(policy, attempt, run.now())
        if found is None:
            if approvals.is_allowed(policy, attempt, run.now()):
                raise EgressError(f"run {run.id} allows {approval.denial_id} already")
            raise EgressError(f"an approval cannot allow {approval.denial_id}; see `ebpf-egress explain`")
        taken = set(run.record.rule_ids)
        ids = (f"{approvals.RULE_STEM}-{number}" for number in range(1, len(taken) + 2))
        rule = replace(
            found.rule,
            id=next(rule_id for rule_id in ids if rule_id not in taken),
            requested_by=approval.by,
            approved_by=approval.by,
            justification=approval.ticket,
            expires_at=expires_at,
        )
        if problems := [*merge.unmet([rule], self._require), *merge.ties(policy.widened([rule]), run.now())]:
            raise PolicyError(problems)
        return rule


def _is_allowed(run: Run, attempt: Attempt) -> bool:
    return approvals.is_allowed(run.policy, attempt, run.now())
