"""Counts which credentials a run's requests presented, whose they were, and where."""

from ebpf_egress.model.events import Alert, DecisionEvent
from ebpf_egress.model.status import CredentialTotal
from ebpf_egress.runs.records import RunRecord

QUOTA = 1024  # Past this many rows, a credential's further destinations share one that names none.


class CredentialUse:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._rows = {(r["name"], r["owner"], r["host"], r["port"], r["rule"]): r for r in record.credentials}

    def count(self, event: DecisionEvent) -> None:
        to, rule = event.destination, event.rule or event.nearest_rule or None
        for name, owner in (event.credential_owners or {}).items():
            key = (name, owner, to.host, to.port, rule)
            if key not in self._rows and len(self._rows) >= QUOTA:
                key = (name, owner, None, None, None)
            if key not in self._rows:
                row = CredentialTotal(name=name, owner=owner, host=key[2], port=key[3], rule=key[4], count=0)
                self._rows[key] = row
                self._record.credentials.append(row)
            self._rows[key]["count"] += event.count or 1


def masked_alert(run_id: str, name: str, host: str) -> Alert:
    message = (
        f'{host} sent the credential "{name}" back to run {run_id}, and it was masked; '
        "keep the rule off that path, and consider replacing the credential"
    )
    return Alert(kind="credential-masked", message=message, credential=name, destinations=[host])
