"""Counts a run's denials by the resolver and the broker, and gives an id to each that can be approved."""

import hashlib

import msgspec

from ebpf_egress.kernel.tallies import TallyKey
from ebpf_egress.model.dimensions import TERMINAL_REASONS
from ebpf_egress.model.events import DecisionEvent
from ebpf_egress.model.holds import Attempt
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import DenialTotal
from ebpf_egress.model.worker import LOGGED_PATH_BYTES
from ebpf_egress.policy import approvals
from ebpf_egress.policy.destinations import DEFAULT_PORTS
from ebpf_egress.runs.once import OnceRules
from ebpf_egress.runs.records import RunRecord

QUOTA = 1024
REMEMBERED_ATTEMPTS = 256
_APPROVED = {reason.slug for reason in (*approvals.APPROVED_REASONS, Reason.ADDRESS_NOT_RESOLVED)}
_NO_FAULT = {reason.slug for reason in (*TERMINAL_REASONS, Reason.SEARCH_DOMAIN_MISS)}


def row_of(event: DecisionEvent) -> DenialTotal:
    """Give what a summary keeps of a denial's event."""
    to = event.destination
    row = DenialTotal(
        host=to.host,
        ip=to.ip,
        port=to.port,
        protocol=event.protocol,
        layer=event.layer,
        reason=event.reason,
        count=event.count or 1,
    )
    if event.scheme:
        row["scheme"] = event.scheme
    if event.method:
        row["method"] = event.method
    if event.path:
        row["path"] = event.path
    if event.search_domain:
        row["search_domain"] = event.search_domain
    if event.reason == Reason.CAPABILITY_NOT_ALLOWED.slug and event.capability:
        row["capability"] = event.capability
    if event.answered:
        row["answered"] = True
    return row


def attempt_of(row: DenialTotal) -> Attempt | None:
    """Give what was tried, if the row has enough of it. Of a lookup, only the name is known."""
    host, port, path = row["host"] or row["ip"], row["port"], row.get("path")
    if not host or row["protocol"] not in ("tcp", "udp", None) or not (port or row["layer"] == "dns"):
        return None
    if "method" in row and port:
        if not path or not is_whole(path):
            return None
        return approvals.attempt_at(row["scheme"], host, port, row["method"], path, row.get("capability"))
    if not port:
        return Attempt("https", host, DEFAULT_PORTS["https"])
    is_tls = row["layer"] == "tls" or (row["host"] and row["protocol"] == "tcp" and port == 443)
    return Attempt("https" if is_tls else row["protocol"] or "tcp", host, port)


def is_whole(logged_path: str) -> bool:
    """Say whether a logged path is the one that was sent: it was not cut short, masked or respelt."""
    return len(logged_path) < LOGGED_PATH_BYTES and "[secret]" not in logged_path and "\\x" not in logged_path


def is_refusal(row: DenialTotal) -> bool:
    """Say whether the agent was kept from something, other than by the end of its run."""
    return row["reason"] not in _NO_FAULT and not row.get("answered")


class Denials:
    def __init__(self, record: RunRecord) -> None:
        self.unlisted = 0  # distinct ones past the quota, since this was last logged
        self.kernel_rows: dict[TallyKey, DenialTotal] = {}  # how the kernel's denials were explained
        self.once = OnceRules()
        self.rejected: set[str] = set()
        self._record = record
        self._rows = {_key(row): row for row in record.denied}
        self._attempts: dict[str, Attempt] = {}  # the latest last

    def count(self, event: DecisionEvent) -> bool:
        """Give True if the denial is the first of its kind, and there is room to remember it."""
        row = self._identify(event)
        self._record.denials += row["count"]
        key = _key(row)
        if known := self._rows.get(key):
            known["count"] += row["count"]
            return False
        if len(self._rows) >= QUOTA:
            self.unlisted += event.layer == "dns"  # The broker's are logged one by one regardless.
            return False
        self._rows[key] = row
        self._record.denied.append(row)
        return True

    def note_kernel(self, key: TallyKey, event: DecisionEvent) -> None:
        """Keep how a denial was explained. The kernel counts it."""
        self.kernel_rows[key] = self._identify(event)

    def id_of(self, attempt: Attempt) -> str:
        """The id survives a restart. The agent cannot work it out, so it cannot give two attempts one id."""
        record = self._record
        text = msgspec.json.encode([record.id, record.started_boot, record.started_at, attempt])
        return f"d-{hashlib.blake2s(text, digest_size=6).hexdigest()}"

    def id_of_row(self, row: DenialTotal) -> str | None:
        attempt = _approvable(row)
        return self.id_of(attempt) if attempt else None

    def remember(self, attempt: Attempt) -> str:
        denial_id = self.id_of(attempt)
        self._attempts.pop(denial_id, None)
        self._attempts[denial_id] = attempt
        if len(self._attempts) > REMEMBERED_ATTEMPTS:
            del self._attempts[next(iter(self._attempts))]
        return denial_id

    def attempt(self, denial_id: str) -> Attempt | None:
        """Find an attempt among the latest, or among those that `status` lists."""
        kept = self._record.totals["denied"] if self._record.totals else []
        listed = filter(None, map(_approvable, (*self._rows.values(), *self.kernel_rows.values(), *kept)))
        return self._attempts.get(denial_id) or next((a for a in listed if self.id_of(a) == denial_id), None)

    def latest(self) -> dict[str, Attempt]:
        return dict(reversed(self._attempts.items()))

    def _identify(self, event: DecisionEvent) -> DenialTotal:
        row = row_of(event)
        self._record.was_refused |= is_refusal(row)
        if not event.inbound and (attempt := _approvable(row)):
            event.id = self.remember(attempt)
        return row


def _approvable(row: DenialTotal) -> Attempt | None:
    return attempt_of(row) if row["reason"] in _APPROVED and not row.get("answered") else None


def _key(row: DenialTotal) -> tuple[object, ...]:
    """All the misses under one search domain are one kind."""
    if "search_domain" in row:
        return (row["search_domain"],)
    return row["host"], row["ip"], row["port"], row["protocol"], row["layer"], row["reason"]
