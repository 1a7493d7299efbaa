"""A run's figures and status, read from its ledger for as long as it has one."""

import shlex

from ebpf_egress.audit.log.records import timestamp
from ebpf_egress.kernel import structs
from ebpf_egress.kernel.ledger import Ledger, boot_ns
from ebpf_egress.kernel.structs import Layer, RunState, TallyKind
from ebpf_egress.model.reasons import Reason
from ebpf_egress.runs import decisions
from ebpf_egress.runs.records import SPENT, STATES, Json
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


def budget(run: Run, entry: structs.Ledger) -> Json:
    limits = run.policy.budget
    until = min(entry.ended_at or boot_ns(), entry.deadline)
    elapsed = max(until - run.record.started_boot, 0) / 1e9
    window = limits.window and (int(limits.window) if limits.window % 1 == 0 else limits.window)
    return {
        "bytes_out": {"used": entry.bytes_used, "limit": limits.bytes_out},
        "destinations": {"used": entry.destinations_used, "limit": limits.destinations},
        "names": {"used": entry.names_used, "limit": limits.names},
        "window": {"used": round(elapsed, 3), "limit": window},
    }


def totals(run: Run, ledger: Ledger | None, detailed: bool = True) -> Json:
    """What `summary` and `run_ended` carry. The destinations' bytes add up to the budget's."""
    entry = ledger and ledger.read(run.number)
    if not ledger or not entry:
        blank = {"budget": budget(run, structs.Ledger()), "denials": 0, "destinations": [], "denied": []}
        kept = run.record.totals or blank
        return kept if detailed else {name: kept[name] for name in ("budget", "denials")}

    figures = {"budget": budget(run, entry), "denials": entry.denials + run.record.denials}
    if not detailed:
        return figures
    destinations, denied = [], [dict(row) for row in run.record.denied]
    for key, tally in ledger.tallies(entry):
        if key.kind == TallyKind.DENIAL:
            row = run.denials.kernel_rows.get(bytes(key)) or _denial(run, key)
            denied.append({**row, "count": tally.amount})
        elif tally.contacted:
            counted = key.kind == TallyKind.DESTINATION
            destinations.append({**_destination(run, key), "bytes_out": tally.amount, "counted": counted})
    return figures | {
        "destinations": sorted(destinations, key=lambda row: -row["bytes_out"]),
        "denied": sorted(denied, key=lambda row: -row["count"]),
        "refused": _refused(run, entry) if entry.state == RunState.EXHAUSTED else None,
    }


def describe(run: Run, ledger: Ledger | None, detailed: bool = False) -> Json:
    record = run.record
    state, reason = record.state, record.reason
    entry = ledger.read(run.number) if ledger and run.active else None
    if entry and entry.state != RunState.ACTIVE:  # the kernel has ended it, and nobody has noticed yet
        state, reason = STATES[RunState(entry.state)], SPENT.get(Reason(entry.reason))
    elif entry and boot_ns() >= entry.deadline:
        state, reason = STATES[RunState.EXPIRED], SPENT[Reason.WINDOW_OVER]

    status = {
        "id": record.id,
        "agent": record.agent,
        "identity": run.policy.identity,
        "state": state,
        "reason": reason,
        **totals(run, ledger, detailed),
        "hook": record.site and record.site.hook,
        "attached": record.attached,
        "unclaimed": record.unclaimed,
        "observe": record.observe,
        "on_terminal": record.on_terminal,
        "task": record.task,
        "parent": record.parent,
        "successor": record.successor,
        "sandbox": record.label,
        "policy_hash": run.policy.hash,
        "started_at": timestamp(record.started_at),
        "ended_at": record.ended_at and timestamp(record.ended_at),
        "exit_status": record.exit_status,
    }
    if detailed:
        status["denied"] = [{**row, "suggestion": _suggestion(run, row)} for row in status["denied"]]
    return status


def _destination(run: Run, key: structs.TallyKey) -> Json:
    row = {
        "host": decisions.name_of(run, key.name),
        "ip": decisions.address_of(key.address),
        "port": key.port,
    }
    return row | {"inbound": True} if key.kind == TallyKind.INBOUND else row


def _refused(run: Run, entry: structs.Ledger) -> Json:
    key = entry.refused
    return _destination(run, key) | {
        "bytes_out": entry.refused_bytes,
        "destinations": entry.refused_first if key.kind == TallyKind.DESTINATION else 0,
        "rule": run.record.rule_ids[entry.refused_rule - 1] if entry.refused_rule else None,
    }


def _denial(run: Run, key: structs.TallyKey) -> Json:
    """For a denial whose event this daemon did not see. The server name of a hello was in that alone."""
    ip = decisions.address_of(key.address)
    host = None if key.layer == Layer.TLS else decisions.name_at(run, ip)
    reason = decisions.explain(run, Reason(key.reason), host, ip, key.port, key.protocol).reason
    return {
        "host": host,
        "ip": ip,
        "port": key.port or None,
        "protocol": decisions.protocol_name(key.protocol),
        "layer": Layer(key.layer).name.lower(),
        "reason": reason.slug,
    }


def _suggestion(run: Run, row: Json) -> str | None:
    """The rule that would allow a denial, where another rule is the remedy."""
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
