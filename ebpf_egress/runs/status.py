"""Describes a run, as `status --json` prints it."""

from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.kernel.control import boot_ns
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.dimensions import END_REASONS, WINDOW
from ebpf_egress.model.status import DenialTotal, RunStatus, State
from ebpf_egress.runs import totals
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.suggestions import suggestion


def describe(run: Run, ledger: Ledger | None, detailed: bool = False) -> RunStatus:
    record, life = run.record, run.life
    state, reason = _state(run, ledger)
    budget, denials = totals.headline(run, ledger)
    status = RunStatus(
        id=record.id,
        agent=record.agent,
        identity=run.identity,
        state=state,
        reason=reason,
        budget=budget,
        shares=totals.shares(run, ledger),
        denials=denials,
        hook=record.hook,
        attached=life.has_sandbox,
        unclaimed=life.phase is Phase.PENDING,
        observe=record.observe,
        on_terminal=record.on_terminal,
        task=record.task,
        within=record.within,
        ended_by=record.ended_by,
        parent=record.parent,
        successor=life.successor,
        sandbox=record.labels,
        policy_hash=run.policy_hash,
        started_at=timestamp(record.started_at),
        ended_at=life.stated_end and timestamp(life.stated_end.at),
        exit_status=record.exit_status,
        service_lost=record.service_lost,
        on_deny=record.recovery.on_deny,
        failed_on_deny=record.recovery.fail_on_deny and record.was_refused,
    )
    if record.task_snapshot:
        status["task_snapshot"] = record.task_snapshot
    if detailed:
        figures = totals.detailed(run, ledger)
        status["budget"], status["denials"] = figures["budget"], figures["denials"]
        status["credentials"] = record.credentials
        status["destinations"] = figures["destinations"]
        status["denied"] = [_denial(run, row) for row in figures["denied"]]
        status["failed"] = record.failed
        if "refused" in figures:
            status["refused"] = figures["refused"]
    return status


def _state(run: Run, ledger: Ledger | None) -> tuple[State, str | None]:
    """The kernel may have ended a run, or its window may be over, before the daemon has noticed."""
    if end := run.life.stated_end:
        return end.state, end.reason
    entry = ledger and ledger.read(run.number)
    if entry and entry.state != "active":
        return entry.state, END_REASONS.get(entry.reason)
    return ("expired", WINDOW.name) if entry and entry.is_due(boot_ns()) else ("active", None)


def _denial(run: Run, row: DenialTotal) -> DenialTotal:
    shown = row | {"suggestion": suggestion(run, row)}
    denial_id = run.denials.id_of_row(row)
    return shown | {"id": denial_id} if denial_id else shown
