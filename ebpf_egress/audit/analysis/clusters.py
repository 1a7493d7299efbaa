"""Counts one run's denials by class, repeats included, and raises the alerts that need no warm-up."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import place
from ebpf_egress.model.events import Alert, DecisionEvent, TotalsEvent
from ebpf_egress.model.reasons import Reason

CLUSTER_DENIALS = 200
NOISE = Reason.SEARCH_DOMAIN_MISS.slug, Reason.RUN_ENDED.slug
# A count is usual for an agent once this many of its recent runs have reached it.
_USUAL_RUNS = 3
_UNKNOWN = "unknown"
_MAX_KINDS = 4096
_SHOWN = 20


class ClassDenials:
    def __init__(self, past: Sequence[Mapping[str, int]]) -> None:
        """`past` has what `notable` gave for the agent's recent runs."""
        self._past = past
        self._by_class: Counter[str] = Counter()
        # These are by destination and reason.
        self._counted: Counter[tuple[str, str]] = Counter()
        self._classes: dict[tuple[str, str], str] = {}
        self._alerted: set[tuple[str, str]] = set()

    def add(self, denial: DecisionEvent) -> list[Alert]:
        kind, class_ = (describe.destination(denial), denial.reason), denial.class_ or _UNKNOWN
        if len(self._classes) < _MAX_KINDS:
            self._classes.setdefault(kind, class_)
        alerts = self._count(kind, class_, denial.count or 1)
        named = denial.reason == Reason.HOST_DENIED.slug and class_ != _UNKNOWN
        if named and self._is_first("denied-class", class_):
            message = f"tried {kind[0]}, which the contract denies as {class_}"
            alerts.append(self._alert("denied-class", class_, message))
        return alerts

    def catch_up(self, totals: TotalsEvent) -> tuple[Counter[str], list[Alert]]:
        """Count the denials that only the totals have. Give them by destination, and any alerts."""
        stated: Counter[tuple[str, str]] = Counter()
        for row in totals.denied:
            if row["reason"] not in NOISE:
                stated[place(row), row["reason"]] += row["count"]
        repeats: Counter[str] = Counter()
        alerts = []
        for kind, times in (stated - self._counted).items():
            if len(self._classes) < _MAX_KINDS:
                self._classes.setdefault(kind, _UNKNOWN)
            if kind in self._classes:
                repeats[kind[0]] += times
                alerts += self._count(kind, self._classes[kind], times)
        return repeats, alerts

    def notable(self, most: int) -> dict[str, int]:
        """Give the counts that would raise a later run's threshold."""
        return {name: n for name, n in self._by_class.most_common(most) if 2 * n > CLUSTER_DENIALS}

    def _count(self, kind: tuple[str, str], class_: str, times: int) -> list[Alert]:
        if kind in self._classes:
            self._counted[kind] += times
        self._by_class[class_] += times
        total = self._by_class[class_]
        if total < CLUSTER_DENIALS or ("denial-cluster", class_) in self._alerted:
            return []
        past = sorted((run.get(class_, 0) for run in self._past), reverse=True)
        if len(past) >= _USUAL_RUNS and total < 2 * past[_USUAL_RUNS - 1]:
            return []
        self._alerted.add(("denial-cluster", class_))
        return [self._alert("denial-cluster", class_, f"denied {total} times in the class {class_}")]

    def _is_first(self, kind: str, class_: str) -> bool:
        is_first = (kind, class_) not in self._alerted
        self._alerted.add((kind, class_))
        return is_first

    def _alert(self, kind: str, class_: str, message: str) -> Alert:
        tried = (key[0] for key, _ in self._counted.most_common() if self._classes[key] == class_)
        destinations = list(dict.fromkeys(tried))[:_SHOWN]
        return Alert(
            kind=kind,
            message=message,
            class_=class_,
            denials=self._by_class[class_],
            destinations=destinations,
        )
