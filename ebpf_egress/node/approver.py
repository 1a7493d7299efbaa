"""Asks the node's approver for a person's decision on each held denial, and on exhausted runs.

Anything but a well-formed approval changes nothing, so a broken approver leaves a hold to end in a refusal.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Literal

import msgspec

from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.log import query, records
from ebpf_egress.audit.notify.notices import notification
from ebpf_egress.audit.notify.targets import NotDelivered, NotifyTarget
from ebpf_egress.config.targets import ApproverSetting
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Alert, Rejected
from ebpf_egress.node import recovery_flags, run_requests
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.holds import Holds
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval, Operator
from ebpf_egress.runs.table import RunTable

VIA = "approver"
FIRST_PAUSE_SECONDS = 0.25
LAST_PAUSE_SECONDS = 2.0
ASKED_AT_ONCE = 32
# An exhausted run is asked about for as long as it has a sandbox, and otherwise for this long.
SANDBOX_GONE_SECONDS = 3600


class ApproverAnswer(msgspec.Struct, forbid_unknown_fields=True):
    """An unknown key is refused, because a misspelt `once` would approve more than the person meant."""

    decision: Literal["approve", "reject"]
    by: str
    ticket: str | None = None
    once: bool = False
    duration: str | None = msgspec.field(default=None, name="for")

    def approval(self) -> Approval:
        by, ticket = run_requests.stated_text("by", self.by), run_requests.stated_text("ticket", self.ticket)
        return Approval(by, ticket, Operator(os.getuid(), None), None, VIA, once=self.once)


class Approver:
    def __init__(
        self,
        setting: ApproverSetting,
        target: NotifyTarget,
        runs: RunTable,
        holds: Holds,
        changes: RunChanges,
        journal: Journal,
    ) -> None:
        self._reauthorizations, self._target = setting.reauthorizations, target
        self._runs, self._holds, self._changes, self._journal = runs, holds, changes, journal
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(ASKED_AT_ONCE)
        self._has_looked = False

    @property
    def busy(self) -> bool:
        return bool(self._asking)

    def tick(self) -> None:
        """At first, take up the exhausted runs that the last daemon was asking about."""
        if not self._has_looked:
            self._has_looked = True
            for run in list(self._runs.open.values()):
                if run.life.end_logged:
                    self.run_ended(run.id)

    def held(self, run: Run, denial_id: str, notice: Mapping[str, object]) -> None:
        async def act(answer: ApproverAnswer) -> None:
            if answer.decision == "approve":
                await self._holds.approve(
                    denial_id, answer.approval(), recovery_flags.seconds("for", answer.duration)
                )
            else:
                by = run_requests.stated_text("by", answer.by)
                ticket = run_requests.optional_text("ticket", answer.ticket or None)
                self._holds.reject(denial_id, by, ticket, Operator(os.getuid(), None), VIA)

        self._start(denial_id, self._ask(run, notice, lambda: denial_id in self._holds, act))

    def run_ended(self, run_id: str) -> None:
        run = self._runs.get(run_id) if self._reauthorizations else None
        if run and run.life.state == "budget_exhausted" and run.id not in self._asking:
            record = run.record
            if record.relayed_reauthorizations < self._reauthorizations and not record.approver_rejected:
                self._start(run.id, self._ask_to_reauthorize(run))

    async def _ask_to_reauthorize(self, run: Run) -> None:
        until = uptime() + SANDBOX_GONE_SECONDS

        def is_open() -> bool:
            life = (self._runs.get(run.id) or run).life
            is_wanted = life.has_sandbox or (run.record.task is not None and uptime() < until)
            return is_wanted and not life.successor

        async def act(answer: ApproverAnswer) -> None:
            old = self._runs.find(run.id)
            if answer.decision == "approve":
                await self._changes.reauthorize(old, None, old.policy.budget, answer.approval())
            else:
                old.record.approver_rejected = old.unsaved = True
                by = run_requests.stated_text("by", answer.by)
                ticket = run_requests.optional_text("ticket", answer.ticket or None)
                self._journal.emit(
                    old.own(Rejected(id=old.id, by=by, ticket=ticket, uid=os.getuid(), via=VIA))
                )

        await run.until(lambda life: life.concluded)
        template, folder = run.record.reauthorize_command, self._journal.folder
        for event in query.events(folder, run=run.id, event="run_ended", last=1):
            notice = notification(folder, event, template and template.replace("{run}", run.id)) or {}
            await self._ask(run, {**notice, "id": run.id}, is_open, act)

    async def _ask(
        self,
        run: Run,
        notice: Mapping[str, object],
        is_open: Callable[[], bool],
        act: Callable[[ApproverAnswer], Awaitable[None]],
    ) -> None:
        """Ask until there is a decision, or no longer a question."""
        body, pause = records.encode(notice), FIRST_PAUSE_SECONDS
        while is_open():
            try:
                async with self._turns:
                    said = await self._target.ask(body)
                if said is not None and is_open():
                    await act(msgspec.json.decode(said, type=ApproverAnswer))
                    return
            except (NotDelivered, EgressError, *records.NOT_JSON) as error:
                self._complain(run, str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_PAUSE_SECONDS)

    def _complain(self, run: Run, cause: str) -> None:
        if VIA not in run.record.alerted:
            run.record.alerted.append(VIA)
            message = f"the approver ({self._target.label}) gave no decision that can be used: {cause[:300]}"
            self._journal.emit(run.own(Alert(kind=VIA, message=message)))

    def _start(self, key: str, asking: Coroutine[object, None, None]) -> None:
        if earlier := self._asking.get(key):
            earlier.cancel()  # Its hold has ended, and its answer is not one to this question.
        task = self._asking[key] = asyncio.create_task(asking)
        task.add_done_callback(lambda _: self._asking.get(key) is task and self._asking.pop(key))
