"""Adds up what one run sent to some destinations in a period. No figure is ever below the truth.

A request has a record with its time and path. Any other connection has only the kernel's totals, which are
logged about once a minute, so its figure for a period runs from the totals before it to the totals after it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_egress.audit.describe.status import host_port, place
from ebpf_egress.audit.in_flight import OUTCOME_UNKNOWN
from ebpf_egress.audit.log.hosts import WantedDestination
from ebpf_egress.model.events import DecisionEvent, FlowSent, RunEnded, TotalsEvent


@dataclass
class _Total:
    """These are readings of one of the kernel's counters, around and in the period."""

    before: int = 0
    inside: int = 0
    after: int | None = None
    last: int = 0
    grew: bool = False  # It rose between two readings that are both in the period.

    @property
    def at_most(self) -> int:
        return (self.last if self.after is None else self.after) - self.before


@dataclass
class _Sent:
    first_contact: str | None = None
    opaque: bool = False
    named: bool = False  # The kernel's total is for all of the name's addresses.
    contacted: bool = False  # A record shows that it was, in the period.
    recorded: int = 0
    in_period: int = 0
    straddles: bool = False


class SentFigure(NamedTuple):
    bytes_out: int
    certain: bool  # Something surely left in the period.
    exact: bool
    unaccounted: int


class RunTraffic:
    def __init__(self, wanted: WantedDestination, since: str, until: str) -> None:
        self.addresses: set[str] = set()
        """The wanted hosts had these addresses."""
        self.others: Counter[tuple[str, int]] = Counter()
        """The run sent these bytes to bare addresses if a name is wanted, or to names if an address is."""
        self.lookups = 0
        self._wanted, self._since, self._until = wanted, since, until
        self._sent: defaultdict[str, _Sent] = defaultdict(_Sent)
        self._totals: defaultdict[str, _Total] = defaultdict(_Total)
        self._denied, self._repeats = 0, _Total()
        self._began: str | None = None
        self._closed = False  # Totals from after the period have been seen.

    @property
    def denied(self) -> int:
        return max(self._denied, self._repeats.at_most)

    def last_totals(self) -> Counter[str]:
        return Counter({where: total.last for where, total in self._totals.items()})

    def began(self, at: str) -> None:
        self._began = at

    def add(self, event: DecisionEvent | FlowSent) -> None:
        to = event.destination
        if not self._wanted.matches(to.host, to.ip, to.port):
            return
        started = event.started_at if isinstance(event, FlowSent) else event.ts
        counts = started < self._until and event.ts >= self._since and self._wanted.matches_path(event.path)
        allowed = isinstance(event, FlowSent) or event.decision == "allow"
        if isinstance(event, DecisionEvent) and not allowed and counts:
            self._denied += event.count or 1
        if not to.port:
            self.lookups += allowed and counts
        if not to.port or not (allowed or event.debit.bytes_out):
            return
        if to.ip:
            self.addresses.add(to.ip)
        sent = self._sent[host_port(to.host, to.ip, to.port)]
        sent.first_contact = min(sent.first_contact or started, started)
        sent.opaque |= isinstance(event, DecisionEvent) and event.layer != "http"
        sent.named = bool(to.host)
        sent.recorded += event.debit.bytes_out
        if counts:
            sent.in_period += event.debit.bytes_out
            sent.contacted |= bool(event.debit.bytes_out) or not event.error
            is_whole = started >= self._since and event.ts < self._until
            sent.straddles |= not is_whole or event.error == OUTCOME_UNKNOWN

    def add_totals(self, event: TotalsEvent) -> None:
        wanted = self._wanted
        self.others.clear()
        for row in event.destinations:
            if row["port"] and (
                wanted.matches(row["host"], row["ip"], row["port"]) or place(row) in self._sent
            ):
                self._read(self._totals[place(row)], row["bytes_out"], event)
            elif (
                row["port"] and wanted.port in (None, row["port"]) and wanted.is_address == bool(row["host"])
            ):
                self.others[row["host"] or row["ip"] or "", row["port"]] += row["bytes_out"]
        if wanted.path is None:
            denials = (row for row in event.denied if wanted.matches(row["host"], row["ip"], row["port"]))
            self._read(self._repeats, sum(row["count"] for row in denials), event)
        self._closed |= event.ts >= self._until

    def _read(self, total: _Total, value: int, event: TotalsEvent) -> None:
        total.last = value
        if event.ts < self._since:
            total.before = value
        elif event.ts < self._until:
            total.grew |= 0 < total.inside < value
            total.inside = value
        elif total.after is None:
            total.after = 0 if self._closed else value

    def figures(self, end: RunEnded | None, by_children: Counter[str]) -> dict[str, SentFigure]:
        """The kernel's totals include `by_children`, which runs within this one sent."""
        starts_inside = self._began is not None and self._began >= self._since
        is_inside = starts_inside and end is not None and end.ts < self._until
        found = {}
        for where in self._sent.keys() | self._totals.keys():
            sent, total = self._sent.get(where, _Sent()), self._totals.get(where, _Total())
            own = max(total.last - by_children[where], 0)
            remainder = max(own - sent.recorded, 0)
            if sent.first_contact and not sent.opaque:
                size = sent.in_period + min(remainder, total.at_most)
                exact = not sent.straddles and (not remainder or (is_inside and not self._wanted.path))
                figure = SentFigure(
                    size, sent.contacted or (exact and size > 0), exact, remainder if end else 0
                )
            elif sent.first_contact and sent.first_contact >= self._until:
                continue
            else:
                size = max(min(total.at_most, own), sent.in_period)
                certain = sent.contacted or (starts_inside and own > 0 and total.inside > by_children[where])
                exact = is_inside and not self._wanted.path and not (self._wanted.is_address and sent.named)
                figure = SentFigure(
                    size,
                    certain or (total.grew and not by_children[where]),
                    exact,
                    0 if sent.opaque or not end else own,
                )
            if figure.bytes_out or figure.certain:
                found[where] = figure
        return found
