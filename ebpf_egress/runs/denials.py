"""Counts a run's denials by the resolver and the broker, as the kernel counts its own."""

from ebpf_egress.kernel.tallies import TallyKey
from ebpf_egress.model.events import DecisionEvent
from ebpf_egress.model.status import DenialTotal
from ebpf_egress.runs.records import RunRecord

QUOTA = 1024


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
    return row


class Denials:
    def __init__(self, record: RunRecord) -> None:
        self.unlisted = 0  # distinct ones past the quota, since this was last logged
        self.kernel_rows: dict[TallyKey, DenialTotal] = {}  # how the kernel's denials were explained
        self._record = record
        self._rows = {_key(row): row for row in record.denied}

    def count(self, event: DecisionEvent) -> bool:
        """Give True if the denial is the first of its kind, and there is room to remember it."""
        row = row_of(event)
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


def _key(row: DenialTotal) -> tuple[object, ...]:
    """All the misses under one search domain are one kind."""
    if "search_domain" in row:
        return (row["search_domain"],)
    return row["host"], row["ip"], row["port"], row["protocol"], row["layer"], row["reason"]
