"""Raises alerts for an agent that starts to behave unlike its own past.

History is kept in *stretches*: a run, or each 1,000 decisions of a long one. A stretch is compared with the
worst of the agent's recent ones, not with their mean, since a steady agent's denials come in bursts.
"""

import contextlib
import os
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import msgspec

from ebpf_egress.audit.analysis.clusters import NOISE, ClassDenials
from ebpf_egress.audit.describe import events as describe
from ebpf_egress.audit.log.records import NOT_JSON
from ebpf_egress.model.events import Alert, DecisionEvent, Event, RunEnded, TotalsEvent

STRETCH_DECISIONS = 1000
WINDOW_DECISIONS = 100
WARM_UP_STRETCHES = 3
HISTORY_STRETCHES = 20
NEW_NORMAL_STRETCHES = 3
DENIALS_MARGIN = 10
DESTINATIONS_MARGIN = 5
_MAX_AGENTS = 256
_MAX_KNOWN = 512
_MAX_RUNS = 8192
HISTORY_RUNS = 20
_MAX_CLASSES = 32
_Kept = TypeVar("_Kept")


class _PastStretch(NamedTuple):
    decisions: int
    denials: int
    peak: int
    novel: int


class _AgentHistory(msgspec.Struct):
    stretches: list[_PastStretch] = msgspec.field(default_factory=list)
    # These are checksums of the destinations that the agent has been denied.
    known: list[int] = msgspec.field(default_factory=list)
    alerts_in_a_row: int = 0


class _DriftFile(msgspec.Struct, omit_defaults=True):
    v: Literal[1]
    agents: dict[str, _AgentHistory]
    # For each agent, these are its latest runs' denials by class. A run with few is an empty entry.
    classes: dict[str, list[dict[str, int]]] = {}


@dataclass
class _Stretch:
    decisions: int = 0
    denials: int = 0
    recent: deque[int] = field(default_factory=deque)  # It numbers the denials that are in the window.
    peak: int = 0
    denied: set[int] = field(default_factory=set)
    novel: list[str] = field(default_factory=list)
    alerted: set[str] = field(default_factory=set)


class DriftDetector:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "drift.json")
        stored = _load(self._path)
        self._agents, self._past_classes = stored.agents, stored.classes
        self._classes: dict[str, ClassDenials] = {}
        self._runs: dict[str, _Stretch] = {}
        self._changed = False

    def observe(self, event: Event) -> list[Alert]:
        """Learn from an event, and give the alerts that it calls for."""
        if isinstance(event, DecisionEvent):
            if not event.run_id or event.reason in NOISE:
                return []
            if not event.is_denial:
                self._count_allowed(event)
                return []
            alerts = self._denials_of(event).add(event)
            alerts += self._count_denied(event, describe.destination(event), event.count or 1)
        elif isinstance(event, TotalsEvent):
            alerts = self._count_repeats(event) if event.denied else []
            if isinstance(event, RunEnded):
                self._close(event)
                self._learn_classes(event)
        else:
            return []
        for alert in alerts:
            alert.run_id, alert.agent = event.run_id, event.agent
            alert.identity, alert.sandbox = event.identity, event.sandbox
        return alerts

    def save(self) -> None:
        if self._changed:
            with contextlib.suppress(OSError):  # History is an aid; the next call tries again.
                with open(self._path + ".new", "wb") as file:
                    file.write(msgspec.json.encode(_DriftFile(1, self._agents, self._past_classes)))
                os.replace(self._path + ".new", self._path)
                self._changed = False

    def _stretch_of(self, event: Event) -> _Stretch:
        stretch = self._runs.get(event.run_id)
        if stretch is None:
            stretch = self._runs[event.run_id] = _Stretch()
            _forget_oldest(self._runs, _MAX_RUNS)
        return stretch

    def _denials_of(self, event: Event) -> ClassDenials:
        if event.run_id not in self._classes:
            self._classes[event.run_id] = ClassDenials(self._past_classes.get(event.agent, []))
            _forget_oldest(self._classes, _MAX_RUNS)
        return self._classes[event.run_id]

    def _count_allowed(self, event: Event) -> None:
        stretch = self._stretch_of(event)
        stretch.decisions += 1
        if stretch.decisions == STRETCH_DECISIONS:
            self._close(event)

    def _count_denied(self, event: Event, destination: str, times: int) -> list[Alert]:
        """More repeats than fill the window would change no threshold, and would push history out."""
        alerts = []
        for _ in range(min(times, WINDOW_DECISIONS)):
            stretch = self._stretch_of(event)
            stretch.decisions += 1
            alerts += self._denied(event, destination, stretch)
            if stretch.decisions == STRETCH_DECISIONS:
                self._close(event)
        return alerts

    def _count_repeats(self, event: TotalsEvent) -> list[Alert]:
        """The kernel and the resolver log a denial once, and count its repeats in the run's totals."""
        repeats, alerts = self._denials_of(event).catch_up(event)
        room = WINDOW_DECISIONS
        for destination, times in repeats.items():
            alerts += self._count_denied(event, destination, min(times, room))
            room -= min(times, room)
        return alerts

    def _learn_classes(self, event: RunEnded) -> None:
        denials = self._classes.pop(event.run_id, None)
        counts = denials.notable(_MAX_CLASSES) if denials else {}
        past = [*self._past_classes.pop(event.agent, []), counts][-HISTORY_RUNS:]
        if any(past):
            self._past_classes[event.agent] = past
            _forget_oldest(self._past_classes, _MAX_AGENTS)
            self._changed = True

    def _denied(self, event: Event, destination: str, stretch: _Stretch) -> list[Alert]:
        history = self._agents.get(event.agent) or _AgentHistory()
        stretch.denials += 1
        stretch.recent.append(stretch.decisions)
        while stretch.recent[0] <= stretch.decisions - WINDOW_DECISIONS:
            stretch.recent.popleft()
        stretch.peak = max(stretch.peak, len(stretch.recent))
        checksum = zlib.crc32(destination.encode(errors="replace"))
        if checksum not in stretch.denied:
            stretch.denied.add(checksum)
            if checksum not in history.known:
                stretch.novel.append(destination)
        if len(history.stretches) < WARM_UP_STRETCHES:
            return []
        alerts = []
        for kind, check in _CHECKS.items():
            if kind not in stretch.alerted and (alert := check(kind, stretch, history.stretches)):
                stretch.alerted.add(kind)
                alerts.append(alert)
        return alerts

    def _close(self, event: Event) -> None:
        stretch = self._runs.pop(event.run_id, None)
        if stretch is None:
            return
        history = self._agents[event.agent] = self._agents.pop(event.agent, _AgentHistory())
        _forget_oldest(self._agents, _MAX_AGENTS)
        self._changed = True
        # One incident must not hide the next, but a lasting change must not alert for ever.
        history.alerts_in_a_row = history.alerts_in_a_row + 1 if stretch.alerted else 0
        if 0 < history.alerts_in_a_row < NEW_NORMAL_STRETCHES:
            return
        novel = len(stretch.novel) if history.stretches else 0  # At first, everything is new.
        history.stretches.append(_PastStretch(stretch.decisions, stretch.denials, stretch.peak, novel))
        del history.stretches[:-HISTORY_STRETCHES]
        older = [checksum for checksum in history.known if checksum not in stretch.denied]
        history.known = [*older, *stretch.denied][-_MAX_KNOWN:]


def _forget_oldest(table: dict[str, _Kept], most: int) -> None:
    if len(table) > most:
        del table[next(iter(table))]


def _rate_rose(kind: str, stretch: _Stretch, past: list[_PastStretch]) -> Alert | None:
    denials, window = len(stretch.recent), min(stretch.decisions, WINDOW_DECISIONS)
    worst = max(p.peak for p in past)
    usual = sum(p.denials for p in past) / sum(p.decisions for p in past)
    # Both thresholds stay within reach of an agent that is often denied anyway.
    if denials < min(2 * worst, (worst + WINDOW_DECISIONS) / 2) + DENIALS_MARGIN:
        return None
    if denials / window < min(2 * usual, (usual + 1) / 2):
        return None
    message = f"{denials} of the last {window} decisions were denials; {usual:.0%} is usual"
    return Alert(kind=kind, message=message, denials=denials, decisions=window, usual_rate=round(usual, 4))


def _cluster_appeared(kind: str, stretch: _Stretch, past: list[_PastStretch]) -> Alert | None:
    if len(stretch.novel) < 2 * max(p.novel for p in past) + DESTINATIONS_MARGIN:
        return None
    message = f"denied {len(stretch.novel)} destinations that are new for this agent"
    return Alert(kind=kind, message=message, destinations=stretch.novel[:20])


_CHECKS = {"denial-rate": _rate_rose, "new-denied-destinations": _cluster_appeared}


def _load(path: str) -> _DriftFile:
    """History that cannot be read is learnt again."""
    with contextlib.suppress(OSError, *NOT_JSON), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=_DriftFile)
    return _DriftFile(1, {})
