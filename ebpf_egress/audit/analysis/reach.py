"""Answers for a destination and a period: which runs could have reached it, and which did."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ebpf_egress.audit.analysis import gaps
from ebpf_egress.audit.analysis.permissions import RuleHistory, names_destination, other_hosts
from ebpf_egress.audit.analysis.traffic import RunTraffic, SentFigure
from ebpf_egress.audit.describe.status import host_port
from ebpf_egress.audit.log import index, query
from ebpf_egress.audit.log.copies import LogCopy
from ebpf_egress.audit.log.hosts import WantedDestination
from ebpf_egress.audit.log.records import RecordHeader, seconds, timestamp
from ebpf_egress.model.events import (
    DaemonRecovered,
    DecisionEvent,
    Event,
    EventsLost,
    FlowSent,
    Narrowed,
    RunEnded,
    RunStarted,
    TotalsEvent,
    Widened,
)
from ebpf_egress.model.evidence import ReachAnswer, RunReach
from ebpf_egress.policy import names
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Rule

MAX_CAUSES = 50
# A daemon that is up logs the totals of an active run within this long of any change.
_TOTALS_SECONDS = 65


class ReachQuestion(NamedTuple):
    destination: str
    agent: str | None = None
    identity: str | None = None
    since: str | None = None
    until: str | None = None


class _Scope(NamedTuple):
    wanted: WantedDestination
    since: str
    until: str
    now: str


class _ReviewedRun:
    def __init__(self, scope: _Scope, first: Event, earlier: "_ReviewedRun | None") -> None:
        self.first, self.last_seq = first, first.seq
        self.started = isinstance(first, RunStarted)
        self.within = first.within
        self.observe = isinstance(first, RunStarted) and first.observe
        self.end: RunEnded | None = None
        self.lost = 0
        self.open_to_it = False  # Observe mode or an `inbound` rule let it through with no rule.
        self.traffic = RunTraffic(scope.wanted, scope.since, scope.until)
        self.rules: RuleHistory = RuleHistory(self._matters, earlier.rules.widenings if earlier else {})
        self._scope = scope

    def add(self, event: Event) -> None:
        self.last_seq = event.seq
        match event:
            case DecisionEvent() | FlowSent():
                self.traffic.add(event)
            case RunStarted() | Narrowed() | Widened():
                policy = Policy.from_stored(event.policy)
                self.rules.change(event, policy)
                if isinstance(event, RunStarted):
                    self.traffic.began(event.ts)
                    self.open_to_it = self._is_open(policy)
            case TotalsEvent():
                self.traffic.add_totals(event)
                self.end = event if isinstance(event, RunEnded) else self.end
            case EventsLost():
                self.lost += event.count

    def _matters(self, policy: Policy, rule: Rule) -> bool:
        wanted = self._scope.wanted
        return not policy.denial(wanted.host) and (
            names_destination(wanted, rule) or bool(other_hosts(wanted, rule))
        )

    def _is_open(self, policy: Policy) -> bool:
        wanted = self._scope.wanted
        sources = (str(source) for inbound in policy.inbound for source in inbound.sources)
        answers = wanted.is_address and any(names.overlap(source, wanted.host) for source in sources)
        return (self.observe or answers) and not policy.denial(wanted.host)

    @property
    def is_in_period(self) -> bool:
        starts_in_time = not self.started or self.first.ts < self._scope.until
        return starts_in_time and (self.end is None or self.end.ts >= self._scope.since)


def reach(copies: Sequence[LogCopy], question: ReachQuestion) -> ReachAnswer:
    since, until = query.period(question.since, question.until)
    scope = _Scope(WantedDestination.parse(question.destination), since, until, timestamp(time.time()))
    # Of two copies of one log, the later one has more of each run.
    ordered = sorted(copies, key=lambda copy: copy.last.seq if copy.last else 0)
    reviewed = {
        (run.first.node, run.first.hash): (copy, run)
        for copy in ordered
        for run in _review(copy, scope, question)
    }
    answer = _ReachTable(scope, [run for _, run in reviewed.values()])
    for copy in copies:
        answer.add_log(copy, [run for its, run in reviewed.values() if its is copy])
    runs = [row for _, row in sorted(answer.runs, key=lambda pair: pair[0])]
    causes = answer.causes
    if len(causes) > MAX_CAUSES:
        causes = [*causes[:MAX_CAUSES], f"and {len(causes) - MAX_CAUSES} more"]
    return ReachAnswer(
        destination=question.destination,
        since=since or None,
        until=None if until == query.FOR_EVER else until,
        complete=not causes,
        causes=causes,
        notes=answer.notes(),
        bytes_out=sum(run["bytes_out"] for run in runs),
        runs=runs,
        logs=[copy.chain() for copy in copies],
    )


def _review(copy: LogCopy, scope: _Scope, question: ReachQuestion) -> Iterator[_ReviewedRun]:
    """Find the runs that may matter, and then read all their events in one pass."""

    def run_of(_: bytes, header: RecordHeader) -> str | None:
        return header.run_id if isinstance(header.run_id, str) else None

    pruned_at = copy.first.ts if copy.first and copy.first.seq > 1 else None
    found = set(copy.read({"agent": question.agent}, run_of, index.host_keys(scope.wanted.host, pruned_at)))
    runs: dict[str, _ReviewedRun] = {}
    for event in copy.events(index.run_keys(found), agent=question.agent) if found else ():
        if question.identity not in (None, event.identity):
            continue
        run = runs.get(event.run_id)
        if isinstance(event, RunStarted):
            if run and (run.started or run.end):  # An id can be used again once its run has been forgotten.
                yield run
            earlier = runs.get(event.parent or event.within or "")
            run = runs[event.run_id] = _ReviewedRun(scope, event, earlier)
        elif run is None and isinstance(event, DecisionEvent | FlowSent | TotalsEvent | Narrowed | Widened):
            run = runs[event.run_id] = _ReviewedRun(scope, event, None)
        if run:
            run.add(event)
    yield from runs.values()


class _ReachTable:
    def __init__(self, scope: _Scope, runs: Sequence[_ReviewedRun]) -> None:
        self.runs: list[tuple[str, RunReach]] = []
        self.causes: list[str] = []
        self._scope = scope
        self._addresses = set().union(*(run.traffic.addresses for run in runs))
        self._by_address_only = 0
        self._children: dict[tuple[str, str | None], list[_ReviewedRun]] = {}
        for run in runs:
            self._children.setdefault((run.first.node, run.within), []).append(run)

    def add_log(self, copy: LogCopy, runs: Sequence[_ReviewedRun]) -> None:
        scope = self._scope
        causes: list[str] = []
        listed = []
        for run in runs:
            if row := self._row(copy, run, causes):
                self.runs.append((run.first.ts, row))
                listed.append(run)
        losses = [*copy.events(event=EventsLost.name), *copy.events(event=DaemonRecovered.name)]
        for loss in losses:
            in_a_run = any(run.first.seq < loss.seq < run.last_seq for run in listed)
            if isinstance(loss, DaemonRecovered):
                if loss.rebooted and in_a_run:
                    causes.append(f"a reboot before record {loss.seq} lost the kernel's last totals")
            elif not loss.run_id and (in_a_run or scope.since <= loss.ts < scope.until):
                causes.append(gaps.wording(loss))
        if copy.first and copy.first.seq > 1 and scope.since < copy.first.ts:
            causes.insert(0, f"the log no longer has what came before {copy.first.ts}; see `retention`")
        if not (chain := copy.chain())["ok"]:
            causes.insert(0, chain["message"])
        self.causes += (f"{copy.node or copy.folder}: {cause}" for cause in causes)

    def notes(self) -> list[str]:
        if not self._by_address_only:
            return []
        return [
            f"{self._by_address_only} more runs had rules for addresses that the log does not show this host "
            "to have; to cover those, ask by address too"
        ]

    def _row(self, copy: LogCopy, run: _ReviewedRun, causes: list[str]) -> RunReach | None:
        scope, traffic, name = self._scope, run.traffic, f"run {run.first.run_id}"
        children = self._children.get((run.first.node, run.first.run_id), ())
        figures = traffic.figures(
            run.end, sum((child.traffic.last_totals() for child in children), Counter())
        )
        could: bool | None = run.open_to_it and run.is_in_period
        rules, unlisted = [], False
        for rule, row in run.rules.during(
            scope.since, scope.until, run.end.ts if run.end else None, scope.now
        ):
            others = other_hosts(scope.wanted, rule)
            if names_destination(scope.wanted, rule) or any(map(self._is_its_address, others)):
                could = True
                rules.append(row)
            elif scope.wanted.is_address or (not self._addresses and any("/" in host for host in others)):
                could = could or None  # A name may have had this address, or this name one in the range.
            else:
                unlisted = True
        if not run.started and run.is_in_period:
            could = could or None
            causes.append(f"the log no longer has the start of {name}, or its policy")
        unsure = False
        for (host, port), size in traffic.others.items() if run.is_in_period else ():
            if self._is_its_address(host):
                figures[host_port(None, host, port)] = SentFigure(size, False, False, 0)
            else:
                unsure |= could is None or scope.wanted.is_address
        did: bool | None = any(figure.certain for figure in figures.values())
        if did:
            could = True
        elif figures or (unsure and could is not False):
            did = None
            causes.append(f"the kernel's totals for {name} do not show when or where its bytes went")
        if could is False and not figures and not traffic.denied:
            self._by_address_only += unlisted
            return None
        settled = copy.last and scope.until <= timestamp(max(seconds(copy.last.ts) - _TOTALS_SECONDS, 0))
        if run.end is None and could is not False and not settled:
            did = did or None
            causes.append(f"{name} had not ended when the log was read, so it may have sent more")
        if run.lost:
            causes.append(f"{run.lost} decisions of {name} were counted but not logged")
        if unaccounted := sum(figure.unaccounted for figure in figures.values()):
            causes.append(f"{name} sent {unaccounted} bytes that no record accounts for; they are included")
        return RunReach(
            id=run.first.run_id,
            agent=run.first.agent,
            identity=run.first.identity or None,
            node=run.first.node,
            within=run.within,
            state=run.end.state if run.end else "active",
            observe=run.observe,
            could=could,
            did=did,
            bytes_out=sum(figure.bytes_out for figure in figures.values()),
            exact=all(figure.exact for figure in figures.values()),
            denied=traffic.denied,
            lookups=traffic.lookups,
            rules=rules,
            destinations={where: figure.bytes_out for where, figure in sorted(figures.items())},
        )

    def _is_its_address(self, host: str) -> bool:
        is_address = bool(host) and names.is_address(host)
        return is_address and any(names.covers(host, address) for address in self._addresses)
