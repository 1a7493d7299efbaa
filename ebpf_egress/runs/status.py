"""Describes a run, as `status --json` prints it."""

import shlex

from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.kernel.ledger import Ledger, boot_ns
from ebpf_egress.model.dimensions import END_REASONS, WINDOW
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import DenialTotal, RunStatus, State
from ebpf_egress.pki.trust import TRUST_REMEDY
from ebpf_egress.runs import totals
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.run import Run

_A_RULE_WOULD_ALLOW = {
    reason.slug
    for reason in (
        Reason.HOST_NOT_ALLOWED,
        Reason.ADDRESS_NOT_RESOLVED,
        Reason.PORT_NOT_ALLOWED,
        Reason.PROTOCOL_NOT_ALLOWED,
        Reason.LOCAL_LISTENER,
        Reason.SERVER_NAME_MISMATCH,
        Reason.NOT_TLS,
        Reason.SCHEME_NOT_ALLOWED,
        Reason.PATH_NOT_ALLOWED,
        Reason.METHOD_NOT_ALLOWED,
    )
}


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
        parent=record.parent,
        successor=life.successor,
        sandbox=record.labels,
        policy_hash=run.policy_hash,
        started_at=timestamp(record.started_at),
        ended_at=life.stated_end and timestamp(life.stated_end.at),
        exit_status=record.exit_status,
        service_lost=record.service_lost,
    )
    if detailed:
        figures = totals.detailed(run, ledger)
        status["budget"], status["denials"] = figures["budget"], figures["denials"]
        status["destinations"] = figures["destinations"]
        status["denied"] = [row | {"suggestion": _suggestion(run, row)} for row in figures["denied"]]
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


def _suggestion(run: Run, row: DenialTotal) -> str | None:
    """Give the rule that would allow a denial, where another rule is the remedy."""
    if row["reason"] == Reason.CERTIFICATE_REJECTED.slug:
        return TRUST_REMEDY
    host, port = row["host"] or row["ip"], row["port"]
    if row["reason"] not in _A_RULE_WOULD_ALLOW or not host or row["protocol"] not in ("tcp", "udp", None):
        return None
    host = f"[{host}]" if ":" in host else host
    if row["layer"] == "dns":
        destination = host
    elif "method" in row or (row["host"] and row["protocol"] == "tcp" and port in (80, 443)):
        scheme = row.get("scheme") or ("http" if port == 80 else "https")
        destination = f"{scheme}://{host}" + ("" if port in (80, 443) else f":{port}") + row.get("path", "")
    else:
        destination = f"{row['protocol']}://{host}:{port}"
    if row["reason"] == Reason.NOT_TLS.slug:
        destination = f"tcp://{host}:{port}"

    if row.get("method", "GET") not in ("GET", "HEAD"):
        return f'a rule {{destination: "{destination}", methods: [{row["method"]}], justification: ...}}'
    return (
        f'a rule {{destination: "{destination}"}}'
        if run.policy.sources
        else f"--allow {shlex.quote(destination)}"
    )
