"""Checks what a run did against what it declared, and against the kernel's totals.

The verdicts in the log are not taken on trust: each one that let something through is checked against the
policy that the log says was in force.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ebpf_egress.audit.decisions import FREE
from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.describe.status import host_port, place
from ebpf_egress.audit.in_flight import OUTCOME_UNKNOWN
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS
from ebpf_egress.model.events import (
    DecisionEvent,
    Event,
    EventDestination,
    EventsLost,
    FlowSent,
    Narrowed,
    RunEnded,
    RunStarted,
    TotalsEvent,
    Widened,
)
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.reconciliation import (
    DeniedAttempt,
    LedgerAndLog,
    ReachedDestination,
    ReconcileFinding,
    Reconciliation,
    RuleUse,
)
from ebpf_egress.model.status import DenialTotal, DestinationTotal
from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.stored import decode_rule

MAX_ROWS = 500  # Each list in the result is cut to this length, since the result is itself logged.
_MAX_ATTEMPTS = 10_000
# A decision taken just before `narrowed` may be logged just after it.
_LATE_SECONDS = 10
_Row = TypeVar("_Row")


@dataclass
class _Contacted:
    destination: EventDestination
    class_: str | None = None
    rules: set[str] = field(default_factory=set)
    capabilities: set[str] = field(default_factory=set)
    decisions: int = 0
    logged_bytes: int = 0
    unconfirmed_bytes: int = 0  # A worker recorded these, and may have died before it debited them.
    opaque: bool = False  # No request is seen on such a connection, so the kernel's total is the record.
    bytes_out: int | None = None
    declared: bool = True


GapFinder = Callable[[int, int], Iterable[str]]


def reconcile(events: Iterable[Event], gaps: GapFinder = lambda first, last: ()) -> Reconciliation:
    """`ok` is false if there are `findings`. Denied attempts and unused rules are not findings.

    `gaps` says in words how the node lost records between two values of `seq`, if it did.
    """
    reconciler = _Reconciler(gaps)
    for event in events:
        reconciler.add(event)
    return reconciler.result()


def capabilities_of(decision: DecisionEvent) -> set[str]:
    return {name for name in (decision.capability, decision.response_capability) if name}


def _made_contact(decision: DecisionEvent) -> bool:
    """A brokered request may be denied part-way, after its first bytes have left."""
    return bool(decision.destination.port) and (decision.decision == "allow" or decision.debit != FREE)


def _rules_for(policy: Policy, destination: EventDestination) -> list[Rule]:
    """Give the rules that name this host or address, and its port if it has one."""
    hosts = [host for host in (destination.host, destination.ip) if host]
    if any(map(policy.denial, hosts)):
        return []
    port = destination.port
    entries = (entry for host in hosts for entry in policy.index.for_host(host))
    return [entry.rule for entry in entries if not port or port in entry.destination.ports]


def _permits(policy: Policy, decision: DecisionEvent) -> bool:
    needed, method = capabilities_of(decision), decision.method
    return any(
        needed <= rule.capabilities and (not method or rule.methods is None or method in rule.methods)
        for rule in _rules_for(policy, decision.destination)
    )


class _Reconciler:
    def __init__(self, gaps: GapFinder) -> None:
        self._gaps = gaps
        self._causes: dict[str, None] = {}
        self._unaccounted: dict[str, int] = {}
        self._first: Event | None = None
        self._started = False
        self._totals: TotalsEvent | None = None
        self._policies: list[tuple[float, Policy]] = []
        self._reached: dict[str, _Contacted] = {}
        self._mentioned: set[str] = set()
        self._used: dict[str, set[str]] = {}
        self._attempts: Counter[tuple[str, str]] = Counter()
        self._findings: dict[tuple[str, str | None], ReconcileFinding] = {}
        self._denied: list[DenialTotal] = []
        self._events_lost = 0
        self._once: dict[str, Rule] = {}
        self._checked: set[tuple[object, ...]] = set()

    def add(self, event: Event) -> None:
        self._first = self._first or event
        match event:
            case DecisionEvent():
                self._decision(event)
            case FlowSent(destination=to):
                self._count_bytes(self._contacted(host_port(to.host, to.ip, to.port), to), event)
            case RunStarted() | Narrowed() | Widened():
                self._policies.append((seconds(event.ts), Policy.from_stored(event.policy)))
                self._checked.clear()
                if isinstance(event, Widened) and event.once:
                    self._once.update((rule.id, decode_rule(rule)) for rule in event.rules)
                self._started |= isinstance(event, RunStarted)
            case TotalsEvent():
                self._denied = event.denied  # A sandbox is still denied after its run's end.
                if not isinstance(self._totals, RunEnded):
                    self._totals = event
            case EventsLost():
                self._events_lost += event.count
                self._causes["some of the run's decisions were counted but not logged"] = None

    def _contacted(self, where: str, to: EventDestination) -> _Contacted:
        return self._reached.get(where) or self._reached.setdefault(where, _Contacted(to))

    def _count_bytes(self, reached: _Contacted, event: DecisionEvent | FlowSent) -> None:
        if event.error == OUTCOME_UNKNOWN:
            reached.unconfirmed_bytes += event.debit.bytes_out
        else:
            reached.logged_bytes += event.debit.bytes_out

    def _decision(self, event: DecisionEvent) -> None:
        where = describe.destination(event)
        if event.is_denial and event.reason != Reason.SEARCH_DOMAIN_MISS.slug:
            key = where, event.reason
            full = len(self._attempts) >= _MAX_ATTEMPTS and key not in self._attempts
            self._attempts[("(others)", event.reason) if full else key] += event.count or 1
        if event.inbound:
            if event.would_deny:
                self._find("undeclared", where, "an inbound connection, let through by --observe")
            return
        if not _made_contact(event):
            if len(self._mentioned) < _MAX_ATTEMPTS or event.decision == "allow":
                self._mentioned.add(where)
            return
        reached = self._contacted(where, event.destination)
        reached.decisions += 1
        # A daemon that is killed as it logs the kernel's first contact leaves the next one to log it again.
        if not (reached.opaque and event.debit.destinations and not event.flow):
            self._count_bytes(reached, event)
        if event.layer != "http":
            reached.opaque = True
        elif event.debit.bytes_out and not event.flow:
            self._causes["the first release logged only the start of a stream, and only after sending"] = None
        reached.class_ = reached.class_ or event.class_ or None
        if event.decision != "allow":
            return
        reached.capabilities |= capabilities_of(event)
        if not event.would_deny and event.rule:
            reached.rules.add(event.rule)
            self._used.setdefault(event.rule, set()).update(capabilities_of(event))
        if event.would_deny:
            self._undeclared(reached, f"let through by --observe, else denied as {event.reason}")
        elif not self._was_permitted(event, where):
            what = " ".join(filter(None, (event.method, *sorted(capabilities_of(event)))))
            self._undeclared(reached, f"record {event.seq} allowed {what or 'it'}, which no rule declared")

    def _was_permitted(self, event: DecisionEvent, where: str) -> bool:
        key = where, event.method, event.capability, event.response_capability
        if key in self._checked or not self._started:
            return True
        if _permits(self._policies[-1][1], event):
            self._checked.add(key)
            return True
        once = self._once.get(event.rule or "")
        if once and _permits(self._policies[-1][1].widened([once]), event):
            return True
        horizon = seconds(event.ts) - _LATE_SECONDS
        superseded = zip(self._policies, self._policies[1:], strict=False)
        return any(until >= horizon and _permits(policy, event) for (_, policy), (until, _) in superseded)

    def _undeclared(self, reached: _Contacted, why: str) -> None:
        reached.declared = False
        to = reached.destination
        self._find("undeclared", host_port(to.host, to.ip, to.port), why)

    def _find(self, kind: str, where: str | None, why: str) -> None:
        message = f"{where}: {why}" if where else why
        self._findings.setdefault((kind, where), {"kind": kind, "destination": where, "message": message})

    def result(self) -> Reconciliation:
        if self._first is None:
            raise InvalidInput("the audit log has no event of this run")
        self._count_repeats()
        if not self._started:
            self._find("incomplete", None, "the log no longer holds this run's start, or its policy")
        totals = self._check_totals(self._totals) if self._totals else None
        left_out: dict[str, int] = {}
        ended = isinstance(self._totals, RunEnded)

        def cut(name: str, rows: list[_Row]) -> list[_Row]:
            if len(rows) > MAX_ROWS:
                left_out[name] = len(rows) - MAX_ROWS
            return rows[:MAX_ROWS]

        reached = sorted(self._reached.items(), key=lambda item: -(item[1].bytes_out or 0))
        attempts = [
            DeniedAttempt(destination=where, reason=reason, count=count)
            for (where, reason), count in self._attempts.most_common()
        ]
        rules = list(self._rules())
        return Reconciliation(
            run_id=self._first.run_id,
            agent=self._first.agent,
            state=self._totals.state if isinstance(self._totals, RunEnded) else "active",
            ok=not self._findings,
            totals=totals,
            events_lost=self._events_lost,
            unaccounted_bytes=sum(self._unaccounted.values()) if ended else None,
            findings=cut("findings", list(self._findings.values())),
            destinations=cut("destinations", [_destination_row(where, entry) for where, entry in reached]),
            attempts=cut("attempts", attempts),
            rules=cut("rules", [self._rule_row(rule) for rule in rules if rule.id in self._used]),
            unused_rules=cut("unused_rules", [rule.id for rule in rules if rule.id not in self._used]),
            left_out=left_out,
        )

    def _count_repeats(self) -> None:
        """The kernel and the resolver log each distinct denial once, so the totals have the true counts."""
        counted: Counter[tuple[str, str]] = Counter()
        for row in self._denied:
            if row["reason"] != Reason.SEARCH_DOMAIN_MISS.slug:
                counted[place(row), row["reason"]] += row["count"]
        self._attempts |= counted

    def _rules(self) -> Iterator[Rule]:
        """Give each rule that the run ever had, as it was first given."""
        seen = set()
        for _, policy in self._policies:
            for rule in policy.rules:
                if rule.id not in seen:
                    seen.add(rule.id)
                    yield rule

    def _rule_row(self, rule: Rule) -> RuleUse:
        declared = CAPABILITIES[-1:] if rule.opaque else _ordered(rule.capabilities)
        return {"id": rule.id, "declared": list(declared), "observed": _ordered(self._used[rule.id])}

    def _check_totals(self, totals: TotalsEvent) -> dict[str, LedgerAndLog]:
        rows, final = totals.destinations, isinstance(totals, RunEnded)
        for row in rows:
            self._check_row(row, final)
        separate = sum(int(share["bytes_out"]["used"]) for share in totals.shares if share["separate"])
        sums = {
            BYTES_OUT.name: sum(row["bytes_out"] for row in rows) - separate,
            DESTINATIONS.name: sum(row["counted"] for row in rows),
        }
        for name, logged in sums.items():
            used, limit = totals.budget[name]["used"], totals.budget[name]["limit"]
            # While the run is live, its totals and its budget are read an instant apart.
            if final and logged != used:
                self._find("totals", name, f"the ledger has {used}, but the destinations add up to {logged}")
            if limit is not None and used > limit:
                self._find("over-budget", name, f"{used} used of {limit}")
        for where, reached in self._reached.items() if final else ():
            if reached.logged_bytes > (reached.bytes_out or 0):
                why = f"decisions debit {reached.logged_bytes} bytes, the kernel {reached.bytes_out or 0}"
                self._find("totals", where, why)
            recorded = reached.logged_bytes + reached.unconfirmed_bytes
            if not reached.opaque and (reached.bytes_out or 0) > recorded:
                self._unaccounted[where] = (reached.bytes_out or 0) - recorded
        if final and (rest := int(totals.budget[BYTES_OUT.name]["used"]) - sums[BYTES_OUT.name]) > 0:
            self._unaccounted[BYTES_OUT.name] = rest
        self._state_gaps(totals)
        return {name: {"ledger": totals.budget[name]["used"], "log": n} for name, n in sums.items()}

    def _state_gaps(self, totals: TotalsEvent) -> None:
        """Give each remainder a finding with its size, and with its cause if the log shows one."""
        if not self._unaccounted or self._first is None:
            return
        cause = "; ".join(self._causes | dict.fromkeys(self._gaps(self._first.seq, totals.seq)))
        for where, size in self._unaccounted.items():
            kind = "totals" if where == BYTES_OUT.name else "unaccounted"
            self._find(kind, where, f"the kernel counted {size} bytes that no record accounts for")
            finding = self._findings[kind, where]
            finding["bytes_out"] = size
            if cause:
                finding["cause"] = cause
                finding["message"] += f" ({cause})"

    def _check_row(self, row: DestinationTotal, final: bool) -> None:
        where = place(row)
        if row.get("inbound") or not (row["bytes_out"] or row["counted"]):
            return
        reached = self._reached.get(where)
        # Lookups, and the start of a ClientHello that was then refused, cost bytes but are no contact.
        if reached is None and (row["counted"] or where not in self._mentioned) and final:
            self._unaccounted[where] = row["bytes_out"]
            self._find(
                "unaccounted", where, f"the kernel counted {row['bytes_out']} bytes; no decision is logged"
            )
        if reached is None and row["counted"]:
            reached = self._reached[where] = _Contacted(EventDestination(row["host"], row["ip"], row["port"]))
        if reached is not None:
            reached.bytes_out = (reached.bytes_out or 0) + row["bytes_out"]
            is_named = reached.rules & self._once.keys() or any(
                _rules_for(p, reached.destination) for _, p in self._policies
            )
            if self._started and not is_named:
                self._undeclared(reached, "reached, though no rule names it")


def _ordered(capabilities: Iterable[str]) -> list[str]:
    return [capability for capability in CAPABILITIES if capability in capabilities]


def _destination_row(where: str, reached: _Contacted) -> ReachedDestination:
    return {
        "destination": where,
        "class": reached.class_ or "unknown",
        "declared": reached.declared,
        "rules": sorted(reached.rules),
        "capabilities": _ordered(reached.capabilities),
        "decisions": reached.decisions,
        "bytes_out": reached.bytes_out,
    }
