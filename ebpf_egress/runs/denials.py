"""A run's denials by the resolver and the broker, counted as the kernel counts its own."""

from ebpf_egress.runs.records import Json, Record

QUOTA = 1024
_IDENTIFYING = ("host", "ip", "port", "protocol", "layer", "reason")


def row_of(event: Json) -> Json:
    """What a summary keeps of a denial's event."""
    flat = event | (event.get("destination") or {})
    row = {name: flat.get(name) for name in _IDENTIFYING}
    return row | {name: flat[name] for name in ("scheme", "method", "path") if flat.get(name)}


class Denials:
    def __init__(self, record: Record) -> None:
        self.unlisted = 0  # distinct ones past the quota, since this was last logged
        self.kernel_rows: dict[bytes, Json] = {}  # how the kernel's denials were explained, by tally
        self._record = record
        self._rows = {_key(row): row for row in record.denied}

    def count(self, row: Json, times: int = 1) -> bool:
        """True if it is the first of its kind, and there is room to remember it."""
        self._record.denials += times
        key = _key(row)
        if known := self._rows.get(key):
            known["count"] += times
            return False
        if len(self._rows) >= QUOTA:
            self.unlisted += row["layer"] == "dns"  # the broker's are logged one by one regardless
            return False
        self._rows[key] = row = {**row, "count": times}
        self._record.denied.append(row)
        return True


def _key(row: Json) -> tuple[object, ...]:
    """All the misses under one search domain are one kind."""
    if "search_domain" in row:
        return (row["search_domain"],)
    return tuple(row[name] for name in _IDENTIFYING)
