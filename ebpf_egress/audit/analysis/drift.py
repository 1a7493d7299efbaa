"""Alerts for an agent that starts to behave unlike its own past.

History is kept in *stretches*: a run, or each 1,000 decisions of a long one. A stretch is compared with the
worst of the agent's recent ones, not with their mean, since a steady agent's denials come in bursts.
"""

import contextlib
import os
import zlib
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import orjson

from ebpf_egress.audit.describe import place
from ebpf_egress.audit.log.records import Event, is_denial
from ebpf_egress.model.reasons import Reason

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
_VERSION = 1
_NOISE = Reason.SEARCH_DOMAIN_MISS.slug, Reason.RUN_ENDED.slug


class _Past(NamedTuple):
    decisions: int
    denials: int
    peak: int
    novel: int


@dataclass
class _History:
    stretches: list[_Past] = field(default_factory=list)
    known: list[int] = field(default_factory=list)  # Checksums of the destinations it has been denied.
    alerts_in_a_row: int = 0


@dataclass
class _Stretch:
    decisions: int = 0
    denials: int = 0
    recent: deque[int] = field(default_factory=deque)  # Which of the window's decisions were denials.
    peak: int = 0
    denied: set[int] = field(default_factory=set)
    novel: list[str] = field(default_factory=list)
    alerted: set[str] = field(default_factory=set)


class Drift:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "drift.json")
        self._agents = _load(self._path)
        self._runs: dict[str, _Stretch] = {}
        self._changed = False

    def observe(self, event: Event) -> list[Event]:
        """The `alert` events that this event calls for."""
        kind = event.get("event")
        if kind == "run_ended":
            self._close(event)
        if kind != "decision" or "run_id" not in event or event.get("reason") in _NOISE:
            return []
        stretch = self._runs.get(event["run_id"])
        if stretch is None:
            stretch = self._runs[event["run_id"]] = _Stretch()
            if len(self._runs) > _MAX_RUNS:
                del self._runs[next(iter(self._runs))]
        stretch.decisions += 1
        alerts = self._denied(event, stretch) if is_denial(event) else []
        if stretch.decisions == STRETCH_DECISIONS:
            self._close(event)
        return alerts

    def save(self) -> None:
        if self._changed:
            agents = {name: asdict(history) for name, history in self._agents.items()}
            with contextlib.suppress(OSError):  # History is an aid; the next call tries again.
                with open(self._path + ".new", "wb") as file:
                    file.write(orjson.dumps({"v": _VERSION, "agents": agents}, default=list))
                os.replace(self._path + ".new", self._path)
                self._changed = False

    def _denied(self, event: Event, stretch: _Stretch) -> list[Event]:
        history = self._agents.get(event["agent"]) or _History()
        stretch.denials += 1
        stretch.recent.append(stretch.decisions)
        while stretch.recent[0] <= stretch.decisions - WINDOW_DECISIONS:
            stretch.recent.popleft()
        stretch.peak = max(stretch.peak, len(stretch.recent))
        destination = place(event.get("destination"))
        checksum = zlib.crc32(destination.encode(errors="replace"))
        if checksum not in stretch.denied:
            stretch.denied.add(checksum)
            if checksum not in history.known:
                stretch.novel.append(destination)
        if len(history.stretches) < WARM_UP_STRETCHES:
            return []
        about: Event = {
            name: event[name] for name in ("run_id", "agent", "identity", "sandbox") if name in event
        }
        alerts = []
        for kind, check in (("denial-rate", _rate_rose), ("new-denied-destinations", _cluster_appeared)):
            if kind not in stretch.alerted and (details := check(stretch, history.stretches)):
                stretch.alerted.add(kind)
                alerts.append({"event": "alert", **about, "kind": kind, **details})
        return alerts

    def _close(self, event: Event) -> None:
        stretch = self._runs.pop(event["run_id"], None)
        if stretch is None:
            return
        history = self._agents[event["agent"]] = self._agents.pop(event["agent"], _History())
        if len(self._agents) > _MAX_AGENTS:
            del self._agents[next(iter(self._agents))]
        self._changed = True
        # One incident must not raise the bar for the next, but a lasting change must not alert for ever.
        history.alerts_in_a_row = history.alerts_in_a_row + 1 if stretch.alerted else 0
        if 0 < history.alerts_in_a_row < NEW_NORMAL_STRETCHES:
            return
        novel = len(stretch.novel) if history.stretches else 0  # At first, everything is new.
        history.stretches.append(_Past(stretch.decisions, stretch.denials, stretch.peak, novel))
        del history.stretches[:-HISTORY_STRETCHES]
        older = [checksum for checksum in history.known if checksum not in stretch.denied]
        history.known = [*older, *stretch.denied][-_MAX_KNOWN:]


def _rate_rose(stretch: _Stretch, past: list[_Past]) -> Event | None:
    denials, window = len(stretch.recent), min(stretch.decisions, WINDOW_DECISIONS)
    worst = max(p.peak for p in past)
    usual = sum(p.denials for p in past) / sum(p.decisions for p in past)
    # Both bars stay within reach of an agent that is often denied anyway.
    if denials < min(2 * worst, (worst + WINDOW_DECISIONS) / 2) + DENIALS_MARGIN:
        return None
    if denials / window < min(2 * usual, (usual + 1) / 2):
        return None
    return {
        "message": f"{denials} of the last {window} decisions were denials; {usual:.0%} is usual",
        "denials": denials,
        "decisions": window,
        "usual_rate": round(usual, 4),
    }


def _cluster_appeared(stretch: _Stretch, past: list[_Past]) -> Event | None:
    if len(stretch.novel) < 2 * max(p.novel for p in past) + DESTINATIONS_MARGIN:
        return None
    return {
        "message": f"denied {len(stretch.novel)} destinations that are new for this agent",
        "destinations": stretch.novel[:20],
    }


def _load(path: str) -> dict[str, _History]:
    """History that cannot be read is learnt again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, "rb") as file:
        saved = orjson.loads(file.read())
        if saved["v"] == _VERSION:
            return {
                name: _History([_Past(*p) for p in h["stretches"]], h["known"], h["alerts_in_a_row"])
                for name, h in saved["agents"].items()
            }
    return {}
