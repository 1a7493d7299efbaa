"""Joins a run's denials to the people who decide on them: by notification, by command and by the approver."""

from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.notify import notices
from ebpf_egress.audit.notify.throttle import DenialThrottle
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model import control, events
from ebpf_egress.model.status import PendingDenial
from ebpf_egress.model.worker import HoldAnswer, HoldQuestion
from ebpf_egress.node import recovery_flags, run_requests
from ebpf_egress.node.approver import Approver
from ebpf_egress.node.control import Caller
from ebpf_egress.policy.stored import encode_rule
from ebpf_egress.runs import denials
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.holds import Holds
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.table import RunTable


class RecoveryCalls:
    def __init__(self, settings: Settings, runs: RunTable, changes: RunChanges, journal: Journal) -> None:
        self._runs, self._outbox = runs, journal.outbox
        self.holds = Holds(runs, changes, journal, settings.require, self._announce)
        self._node, self._throttle = settings.node_name, DenialThrottle()
        self._approver = settings.approver and Approver(
            settings.approver,
            journal.outbox.target(settings.approver.target),
            runs,
            self.holds,
            changes,
            journal,
        )

    @property
    def busy(self) -> bool:
        return bool(self._approver and self._approver.busy)

    def pending(self, call: control.PendingCall) -> list[PendingDenial]:
        return self.holds.pending(call.run and self._runs.find(call.run).id)

    async def approve(self, caller: Caller, call: control.ApproveCall) -> tuple[Run, list[str]]:
        if call.once and call.duration is not None:
            raise InvalidInput("give --once or --for, not both")
        approval = run_requests.approval(caller, call.by, call.ticket)._replace(once=call.once)
        return await self.holds.approve(
            _denial_id(call.id), approval, recovery_flags.seconds("for", call.duration)
        )

    def reject(self, caller: Caller, call: control.RejectCall) -> Run:
        by = run_requests.stated_text("by", call.by)
        ticket = None if call.ticket is None else run_requests.stated_text("ticket", call.ticket)
        return self.holds.reject(_denial_id(call.id), by, ticket, run_requests.operator(caller), None)

    async def hold(self, question: HoldQuestion) -> HoldAnswer:
        outcome, once = await self.holds.wait(question.run, question.attempt, question.process)
        run = self._runs.open.get(question.run)
        if once and run and once in run.denials.once:
            return HoldAnswer(question.call, outcome, encode_rule(once), run.record.narrowings)
        return HoldAnswer(question.call, outcome)

    def tick(self) -> None:
        self.holds.review()
        if self._approver:
            self._approver.tick()

    def observe(self, event: events.Event) -> None:
        """Act on an event that has been logged."""
        if isinstance(event, events.DecisionEvent):
            if event.decision == "deny" and self._outbox.wants("denied"):
                self._tell_of_denial(event)
        elif isinstance(event, events.RunEnded):
            self._throttle.forget(event.run_id)
            if self._approver:
                self._approver.run_ended(event.run_id)

    def _tell_of_denial(self, event: events.DecisionEvent) -> None:
        """A person who was told of a hold is not told again that it ended in a refusal."""
        if event.held in ("rejected", "expired", "abandoned") or not denials.is_refusal(
            denials.row_of(event)
        ):
            return
        left_out = self._throttle.admit(event, uptime())
        if left_out is not None and (run := self._runs.get(event.run_id)):
            self._outbox.put(notices.denial_notice(event, left_out, run.record.approve_command), "denied")

    def _announce(self, run: Run, event: events.Held) -> None:
        event.node = self._node
        notice = notices.hold_notice(event, run.record.approve_command)
        self._outbox.put(notice, "held")
        if self._approver:
            self._approver.held(run, event.id, notice)


def _denial_id(text: str) -> str:
    return text.strip().lower()
