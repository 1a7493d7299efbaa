"""Gathers what a report needs of one agent's runs in a period, from any number of logs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_egress.audit.analysis.reach import ReachQuestion, reach
from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import place, state
from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Alert, DecisionEvent, Event, Reconciled, TotalsEvent
from ebpf_egress.model.evidence import ReachAnswer, RuleInReach
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import BudgetUsage
from ebpf_egress.policy.names import ANY_HOST

MAX_ROWS = 500


@dataclass
class PeriodRun:
    id: str
    node: str
    identity: str
    first_seen: str
    within: str | None  # Its use of the budget is also in that run's.
    state: str = "active"
    budget: BudgetUsage | None = None
    reconciles: bool | None = None
    denials: int = 0
    counted: Counter[tuple[str, str]] = field(default_factory=Counter)  # These are its denials so far.


class TemporaryRule(NamedTuple):
    """This rule has an expiry, or was added by a widening."""

    rule: RuleInReach
    runs: int


class AgentPeriod:
    def __init__(self, logs: Sequence[LogCopy], agent: str, since: str | None, until: str | None) -> None:
        self.agent = agent
        self.runs: list[PeriodRun] = []
        self.alerts: list[Alert] = []
        self.denied: Counter[tuple[str, str]] = Counter()
        self.times: dict[str, Counter[float]] = {"would-deny": Counter(), "deny": Counter()}
        self._since, last = query.period(since, until)
        self._seen: list[str] = []
        read: dict[tuple[str, str], LogCopy] = {}
        for log in sorted(logs, key=lambda log: -log.last.seq if log.last else 0):
            runs: dict[str, PeriodRun] = {}
            for event in log.events(agent=agent, since=since, until=until):
                # Two copies of one node's log have the same runs.
                if read.setdefault((event.node, event.run_id), log) is log:
                    if event.run_id not in runs:
                        runs[event.run_id] = self._begin(log, event)
                    self._add(runs[event.run_id], event)
            self.runs += runs.values()
        self.reach: ReachAnswer = reach(logs, ReachQuestion(ANY_HOST, agent, None, since, until))
        if not self.runs and not self.reach["runs"]:
            raise EgressError(
                f'the audit log has no run of the agent "{agent}"{" in that period" * bool(since or until)}'
            )
        self.runs.sort(key=lambda run: run.first_seen)
        self.start = self._since or self._seen[0]
        self.end = last if until else max([*self._seen, self.start])

    def destinations(self) -> list[tuple[str, int, int]]:
        """Give each destination with the bytes sent to it, and the number of runs that reached it."""
        sent: Counter[str] = Counter()
        runs: Counter[str] = Counter()
        for run in self.reach["runs"]:
            sent.update(run["destinations"])
            runs.update(run["destinations"].keys())
        return [(where, size, runs[where]) for where, size in sent.most_common()]

    def exceptions(self) -> list[TemporaryRule]:
        """Give the live ones first, by how soon they expire."""
        found: dict[tuple[object, ...], TemporaryRule] = {}
        for run in self.reach["runs"]:
            for rule in run["rules"]:
                if rule["expires_at"] or rule["ticket"]:
                    key = (
                        rule["id"],
                        *rule["destination"],
                        rule["expires_at"],
                        rule["approved_by"],
                        rule["ticket"],
                    )
                    found[key] = TemporaryRule(rule, found[key].runs + 1 if key in found else 1)
        return sorted(found.values(), key=lambda each: (each.rule["expired"], each.rule["expires_at"] or "~"))

    def _begin(self, log: LogCopy, event: Event) -> PeriodRun:
        run = PeriodRun(event.run_id, event.node, event.identity or "", event.ts, event.within)
        if self._since and event.name != "run_started":
            for kind in ("summary", "run_ended"):
                for totals in log.events(run=run.id, event=kind, until=self._since, last=1):
                    assert isinstance(totals, TotalsEvent)
                    run.counted |= _denials_in(totals)
        return run

    def _add(self, run: PeriodRun, event: Event) -> None:
        self._seen = [min([*self._seen, event.ts]), max([*self._seen, event.ts])]
        match event:
            case DecisionEvent() if event.is_denial and event.reason != Reason.SEARCH_DOMAIN_MISS.slug:
                kind = describe.destination(event), event.reason
                self._deny(run, describe.verdict(event), kind, event.count or 1, event.ts)
            case TotalsEvent():
                run.budget = event.budget
                run.state = state(event.state, event.reason)
                for kind, count in (_denials_in(event) - run.counted).items():
                    self._deny(run, "deny", kind, count, event.ts)
            case Reconciled():
                run.reconciles = event.ok
            case Alert():
                self.alerts.append(event)

    def _deny(self, run: PeriodRun, verdict: str, kind: tuple[str, str], count: int, at: str) -> None:
        run.counted[kind] += count
        run.denials += count
        self.denied[kind] += count
        self.times[verdict][round(seconds(at), 1)] += count


def _denials_in(totals: TotalsEvent) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for row in totals.denied:
        if row["reason"] != Reason.SEARCH_DOMAIN_MISS.slug:
            counts[place(row), row["reason"]] += row["count"]
    return counts


def ticket_of(rule: RuleInReach) -> str:
    return ", ".join(dict.fromkeys(filter(None, (rule["justification"], rule["ticket"]))))


def expiry_of(rule: RuleInReach) -> str:
    """A widening also ends with its run, whatever its expiry."""
    when = f"{rule['expires_at'][:19]}Z" if rule["expires_at"] else "with its run"
    if rule["expired"]:
        return f"{when} (expired)"
    return (
        f"{when} (no longer in force)"
        if rule["ticket"] and rule["until"] and rule["ended_by"] != "expiry"
        else when
    )
