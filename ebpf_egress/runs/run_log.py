"""Builds and logs the events about a run, apart from its decisions."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from ebpf_egress.audit.analysis.family import reconcile_family
from ebpf_egress.audit.analysis.gaps import gaps_between
from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.writer import LogUnwritable
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel.ledger import Ledger, LedgerEntry
from ebpf_egress.model import events
from ebpf_egress.model.dimensions import WINDOW
from ebpf_egress.model.reconciliation import Reconciliation
from ebpf_egress.model.status import BudgetUsage, Totals
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.stored import encode_rule, timestamp
from ebpf_egress.runs import totals
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.run import Run

T = TypeVar("T", bound=events.TotalsEvent)

ALERT_SHARE = 0.8
SUMMARY_SECONDS = 60
LISTED_OPEN_FLOWS = 200


class Operator(NamedTuple):
    """The kernel says that this user called. The caller's environment says whom sudo acted for."""

    uid: int
    sudo_uid: int | None


class Approval(NamedTuple):
    """A person allows a run more. `call_id` is the same for each attempt of their command."""

    by: str
    ticket: str
    operator: Operator
    call_id: str | None
    via: str | None = None
    denial_id: str | None = None
    once: bool = False
    discard: bool = False


class RunLog:
    """A method whose name starts with `require` raises LogUnwritable, so that nothing goes ahead unlogged."""

    def __init__(self, journal: Journal, ledger: Ledger, drain_kernel_events: Callable[[], None]) -> None:
        self._journal, self._ledger, self._drain_kernel_events = journal, ledger, drain_kernel_events
        self._reconciler = ThreadPoolExecutor(1, "reconcile")

    def require_writable(self) -> None:
        if not self._journal.writable:
            raise LogUnwritable(f"{self._journal.log.problem}; no run starts until it can be written")

    def require_start(self, run: Run) -> None:
        self._tell_parent(run)
        self._journal.require(_started(run))

    def inherited_start(self, run: Run) -> None:
        """The authorisation is in the log already, so this start need not wait for it."""
        self._tell_parent(run)
        self._journal.emit(_started(run))

    def require_reauthorization(self, run: Run, approval: Approval, budget: BudgetUsage | None) -> None:
        logged = (
            query.events(self._journal.folder, run=run.id, event="reauthorized") if approval.call_id else ()
        )
        if any(
            isinstance(event, events.Reauthorized) and event.call_id == approval.call_id for event in logged
        ):
            return  # The last daemon died between logging this and storing the run.
        event = events.Reauthorized(
            parent=run.record.parent,
            by=approval.by,
            ticket=approval.ticket,
            uid=approval.operator.uid,
            sudo_uid=approval.operator.sudo_uid,
            call_id=approval.call_id,
            via=approval.via,
            discard=approval.discard,
            budget=budget,
            policy=run.policy.to_stored(),
            policy_hash=run.policy.hash,
        )
        self._journal.require(run.own(event))

    def require_widening(
        self, run: Run, widened: Policy, rules: tuple[Rule, ...], approval: Approval, expires_at: float | None
    ) -> None:
        event = events.Widened(
            by=approval.by,
            ticket=approval.ticket,
            uid=approval.operator.uid,
            sudo_uid=approval.operator.sudo_uid,
            call_id=approval.call_id,
            via=approval.via,
            approves=approval.denial_id,
            once=approval.once,
            expires_at=expires_at,
            rules=tuple(map(encode_rule, rules)),
            budget=totals.headline(run, self._ledger)[0],
            policy=widened.to_stored(),
            policy_hash=widened.hash,
        )
        self._journal.require(run.own(event))

    def require_detachment(self, run: Run, operator: Operator) -> None:
        self._journal.require(run.own(events.Detached(uid=operator.uid, sudo_uid=operator.sudo_uid)))

    def narrowed(
        self,
        run: Run,
        drop: list[str],
        operator: Operator | None,
        rule: str | None = None,
        by: str | None = None,
    ) -> None:
        """With no operator, the agent asked for it, unless `rule` did or `by` says who."""
        event = events.Narrowed(
            drop=drop,
            by=by or ("operator" if operator else "rule" if rule else "agent"),
            rule=rule,
            uid=operator.uid if operator else None,
            sudo_uid=operator.sudo_uid if operator else None,
            policy=run.policy.to_stored(),
            policy_hash=run.policy.hash,
        )
        self._journal.emit(run.own(event))

    def alert(self, run: Run, kind: str, message: str) -> None:
        self._journal.emit(run.own(events.Alert(kind=kind, message=message)))

    def alert_once(self, run: Run, kind: str, message: str) -> None:
        if _first_alert(run, kind):
            self.alert(run, kind, message)

    def watch(self, run: Run, entry: LedgerEntry) -> None:
        """Log what the ledger of a run that has a sandbox gives cause to say, short of its end."""
        if run.active:
            self._alert_on_budget(run, entry)
            self._log_expiries(run, run.now())
        if run.active or run.life.concluded:
            self._count_losses(run, entry)
        # Repeats and bytes make no events of their own, so a run that has any tells its totals once a minute.
        when, *told = run.summarised
        figures = [entry.used["bytes_out"], entry.denials + run.record.denials]
        if uptime() - when >= SUMMARY_SECONDS and figures != told:
            run.summarised = (uptime(), figures[0], figures[1])
            self._journal.emit(self._with_totals(run, events.Summary))

    def next_watch(self, run: Run, entry: LedgerEntry) -> float:
        """Give the time on the boot clock at which `watch` may next log something, if nothing changes."""
        times, window = [run.expiries_due[1] - run.record.clock_offset], run.policy.budget.limit(WINDOW)
        if entry.deadline and window and WINDOW.name not in run.record.alerted:
            times.append(entry.deadline / 1e9 - (1 - ALERT_SHARE) * window)
        if (summary := run.summarised[0] + SUMMARY_SECONDS) > uptime():
            times.append(summary)
        return min(times)

    def end(self, run: Run, done: Callable[[], None], logged_before: bool) -> None:
        """Log a run's end and notify of it. `done` is called once it is in the log, which may be later."""
        self._drain_kernel_events()
        template = run.record.reauthorize_command
        command = template and template.replace("{run}", run.record.ended_by or run.id)
        if run.record.ended_by and not command:
            command = f"ebpf-egress reauthorize {run.record.ended_by} --by WHO --ticket TICKET"
        if logged_before:
            self._keep_totals(run)
            for logged in query.events(self._journal.folder, run=run.id, event="run_ended", last=1):
                self._journal.tell(logged, command)
            done()
            return
        if entry := self._ledger.read(run.number):
            self._count_losses(run, entry)
            self._alert_on_budget(run, entry)
            if entry.ended_at:
                self._log_expiries(run, run.record.clock_offset + entry.ended_at / 1e9)
        uid, sudo_uid = run.revoked_by or (None, None)
        status = run.record.exit_status
        ended = self._with_totals(run, events.RunEnded, exit_status=status, uid=uid, sudo_uid=sudo_uid)
        ended.ended_by, ended.task_snapshot = run.record.ended_by, run.record.task_snapshot
        ended.ended_with_task = run.record.ended_with_task
        flows, run.open_flows = sorted(run.open_flows, key=lambda flow: -flow.bytes_out), []
        ended.open_flows, ended.open_flows_left_out = (
            flows[:LISTED_OPEN_FLOWS],
            len(flows[LISTED_OPEN_FLOWS:]),
        )
        ended.by, ended.ticket = run.revocation
        ended.keeps_connections = run.keeps_connections
        self._journal.emit_end(ended, command, done)

    def last_totals(self, run: Run) -> None:
        """Keep the figures of a run that leaves its sandbox, and log them if it was denied since its end."""
        self._drain_kernel_events()
        if entry := self._ledger.read(run.number):
            self._count_losses(run, entry)
        before = run.record.totals
        summary = self._with_totals(run, events.Summary)
        if not before or summary.denials != before["denials"]:
            self._journal.emit(summary)

    async def reconcile(self, run: Run) -> Reconciliation:
        """Compare what the run did with what it declared, log the result, and raise an alert on a finding."""
        folder = self._journal.folder
        result = await asyncio.get_running_loop().run_in_executor(
            self._reconciler,
            lambda: reconcile_family(
                lambda one: query.events(folder, run=one), run.id, partial(gaps_between, folder)
            ),
        )
        self._journal.emit(run.own(events.Reconciled(**result)))
        if not result["ok"]:
            message = (
                f"run {run.id} does not reconcile with its contract and log: ebpf-egress reconcile {run.id}"
            )
            alert = events.Alert(kind="reconcile", message=message, findings=result["findings"])
            self._journal.emit(run.own(alert))
        return result

    async def reconcile_or_alert(self, run: Run) -> None:
        try:
            await self.reconcile(run)
        except EgressError as error:
            self.alert(run, "reconcile", f"cannot reconcile: {error}")

    async def reached(self, run: Run) -> set[str]:
        """Give the hosts that the run has reached, and each address that the log has for one of them."""
        rows = [row for row in totals.detailed(run, self._ledger)["destinations"] if row["port"]]
        places = {place for row in rows for place in (row["host"], row["ip"]) if place}

        def addresses() -> set[str]:
            logged = query.events(self._journal.folder, run=run.id)
            allowed = (e for e in logged if isinstance(e, events.DecisionEvent) and e.decision == "allow")
            return {e.destination.ip for e in allowed if e.destination.ip and e.destination.host in places}

        self._drain_kernel_events()
        with contextlib.suppress(EgressError):  # A damaged log must not stop the daemon's start.
            places |= await asyncio.to_thread(addresses)
        return places

    def _tell_parent(self, run: Run) -> None:
        if isinstance(run.above, Run):
            self._journal.emit(run.above.own(events.ChildStarted(child=run.id)))

    def _keep_totals(self, run: Run) -> Totals:
        run.record.totals = figures = totals.detailed(run, self._ledger)
        run.unsaved = True
        return figures

    def _with_totals(self, run: Run, kind: Callable[..., T], **fields: int | None) -> T:
        end = run.life.stated_end
        figures = self._keep_totals(run)
        lost = [loss.copy() for loss in run.record.service_lost]
        event = kind(state=run.life.state, reason=end and end.reason, service_lost=lost, **figures, **fields)
        event.credentials = [row.copy() for row in run.record.credentials]
        return run.own(event)

    def _alert_on_budget(self, run: Run, entry: LedgerEntry) -> None:
        for subject, dimension, usage in totals.watched(run, entry, self._ledger):
            used, limit = usage["used"], usage["limit"]
            if limit and used >= ALERT_SHARE * limit and _first_alert(run, subject):
                message = f"{used / limit:.0%} of the {subject} budget is used"
                alert = events.Alert(
                    kind="budget", message=message, dimension=dimension, used=used, limit=limit
                )
                self._journal.emit(run.own(alert))

    def _log_expiries(self, run: Run, now: float) -> None:
        """Log once each rule that has expired during the run, even if no daemon was up at the time."""
        revision, due = run.expiries_due
        if revision == run.revision and now < due:
            return
        began, due = run.record.clock_offset + run.record.started_boot / 1e9, math.inf
        for rule in run.policy.rules:
            if rule.expires_at is None or rule.expires_at <= began:
                continue
            if rule.live(now):
                due = min(due, rule.expires_at)
            elif _first_alert(run, f"expiry of {rule.id}"):
                expired = events.RuleExpired(
                    rule=rule.id,
                    destinations=tuple(map(str, rule.destinations)),
                    expires_at=timestamp(rule.expires_at),
                    justification=rule.justification,
                    approved_by=rule.approved_by,
                )
                self._journal.emit(run.own(expired))
        run.expiries_due = run.revision, due

    def _count_losses(self, run: Run, entry: LedgerEntry) -> None:
        """Count decisions that found the ring buffer full, or came after the quota of distinct denials."""
        lost = entry.events_lost - run.record.events_lost
        if lost or run.denials.unlisted:
            self._journal.emit(run.own(events.EventsLost(count=lost + run.denials.unlisted)))
            run.record.events_lost += lost
            run.denials.unlisted, run.unsaved = 0, True


def _started(run: Run) -> events.RunStarted:
    record = run.record
    return run.own(
        events.RunStarted(
            policy=run.policy.to_stored(),
            policy_hash=run.policy.hash,
            on_terminal=record.on_terminal,
            observe=record.observe,
            task=record.task,
            parent=record.parent,
            hook=record.hook,
            on_deny=record.recovery.on_deny,
        )
    )


def _first_alert(run: Run, subject: str) -> bool:
    if subject in run.record.alerted:
        return False
    run.record.alerted.append(subject)
    run.unsaved = True
    return True
