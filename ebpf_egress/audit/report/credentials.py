"""Renders the part of a report that says which credentials a run presented."""

from collections import Counter

from ebpf_egress.audit.describe.status import host_port
from ebpf_egress.audit.report.markup import Markup, table, tag
from ebpf_egress.model.events import DecisionEvent

MOST_ROWS = 500


class PresentedCredentials:
    """It counts the decisions themselves, so that it is right for a run that is still active."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str, str]] = Counter()

    def add(self, event: DecisionEvent) -> None:
        to = event.destination
        for name, owner in (event.credential_owners or {}).items():
            key = (name, owner, host_port(to.host, to.ip, to.port), event.rule or event.nearest_rule or "")
            if key not in self._counts and len(self._counts) >= MOST_ROWS:
                key = (name, owner, "others", "")
            self._counts[key] += event.count or 1

    def section(self) -> list[Markup]:
        rows = [(*key, str(count)) for key, count in self._counts.most_common()]
        headers = ("Credential", "Whose", "Presented to", "Rule", "Requests")
        return [tag("h2", "Credentials"), table(headers, rows)] if rows else []
