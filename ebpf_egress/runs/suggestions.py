"""Words the rule that would allow a denial, so that it can be pasted into a contract or a command."""

import json
import shlex
from dataclasses import replace
from ipaddress import ip_network

from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import DenialTotal
from ebpf_egress.policy import approvals, names
from ebpf_egress.policy.capabilities import READING
from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.destinations import parse_destination
from ebpf_egress.policy.review.compare import permits
from ebpf_egress.policy.rules import PRESET_SOURCE, Rule
from ebpf_egress.runs import denials
from ebpf_egress.runs.run import Run

STILL_DENIED_SHOWN = 8
_UNLISTED = {
    reason.slug
    for reason in (
        *approvals.HELD_REASONS,
        Reason.ADDRESS_NOT_RESOLVED,
        Reason.LOCAL_LISTENER,
        Reason.SERVER_NAME_MISMATCH,
        Reason.NOT_TLS,
    )
}


def suggestion(run: Run, row: DenialTotal) -> str | None:
    """Give the rule that would allow a denial, where another rule is the remedy."""
    if row.get("method") == "CONNECT":
        return _without_proxy(run, row.get("path", ""))
    if row["reason"] == Reason.ADDRESS_GUARD.slug:
        return _past_guard(run, row)
    attempt = denials.attempt_of(row)
    found = approvals.remedy(run.policy, attempt, run.now()) if attempt else None
    if row["reason"] == Reason.RULE_EXPIRED.slug and row["layer"] == "dns" and row["host"]:
        return _pasted(reach.name_decision(run.policy, row["host"], run.now()).nearest_rule)
    if row["reason"] in (Reason.CAPABILITY_NOT_ALLOWED.slug, Reason.RULE_EXPIRED.slug):
        return _pasted(found and found.rule)
    if found and (found.rule.credential or found.rule.networks):
        return _pasted(found.rule)  # A bare destination would lose these, and be denied again.
    return _by_destination(run, row) if row["reason"] in _UNLISTED else None


def _by_destination(run: Run, row: DenialTotal) -> str | None:
    host, port = row["host"] or row["ip"], row["port"]
    if not host or row["protocol"] not in ("tcp", "udp", None):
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
        method = row["method"]
        return f"a rule {{destination: {json.dumps(destination)}, methods: [{method}], justification: ...}}"
    return _plain(run, destination)


def _plain(run: Run, destination: str) -> str:
    if any(not name.startswith(PRESET_SOURCE) for name, _ in run.policy.sources):
        return f"a rule {{destination: {json.dumps(destination)}}}"
    return f"--allow {shlex.quote(destination)}"


def _without_proxy(run: Run, target: str) -> str | None:
    """CONNECT would carry anything to anywhere, so the remedy is a rule for the host that it named."""
    try:
        return f"{_plain(run, str(parse_destination(target)))}, with the client's proxy setting removed"
    except ValueError:
        return None


def _past_guard(run: Run, row: DenialTotal) -> str | None:
    """Give the name's rule again, with `networks` open to the one address that was refused."""
    host, address = row["host"], row["ip"]
    if not host or not address or names.is_address(host):
        return None
    rule = reach.name_decision(run.policy, host, run.now()).rule
    if rule is None:
        return None
    destinations = tuple(replace(to, host=host) for to in rule.destinations if names.covers(to.host, host))
    opened = replace(rule, destinations=destinations, networks=(ip_network(address),))
    return _pasted(opened) if guard.may_connect(opened, host, address, own=()) else None


def _pasted(rule: Rule | None) -> str | None:
    if rule is None:
        return None
    fields = [f"{key}: {json.dumps(value)}" for key, value in approvals.rule_document(rule).items()]
    writes = not rule.opaque and not rule.capabilities <= READING
    return f"a rule {{{', '.join(fields + ['justification: ...'] * writes)}}}"


def grants(run: Run, added: list[str]) -> list[str]:
    """Say what each of these rules permits."""
    rules = filter(None, map(run.policy.rule, added))
    return [f"{rule.id}: {', '.join(map(str, rule.destinations))} ({permits(rule)})" for rule in rules]


def still_denied(run: Run, added: list[str]) -> list[str]:
    """Say what the run has tried on the hosts of these rules, and would be denied again."""
    hosts = [to.host for rule in filter(None, map(run.policy.rule, added)) for to in rule.destinations]
    found = []
    for denial_id, attempt in run.denials.latest().items():
        is_near = any(names.covers(host, attempt.host) for host in hosts)
        if is_near and (remedy := approvals.remedy(run.policy, attempt, run.now())):
            what = f"{attempt.method or attempt.scheme} {remedy.rule.destinations[0]}"
            command = f"ebpf-egress approve {denial_id} --by WHO --ticket TICKET"
            found.append(f"{what} ({remedy.denial.reason.slug}); to allow it: {command}")
        if len(found) == STILL_DENIED_SHOWN:
            break
    return found
