"""Decides when a finding becomes an alert: once when it begins, and not again while it comes and goes."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from ebpf_egress.model.events import Alert
from ebpf_egress.node.health.findings import HealthFinding, summary
from ebpf_egress.runs.store import Store, StoreFailure

SETTLE_SECONDS = 1.0  # A finding must last this long, so that a file that is being replaced raises nothing.
CLEAR_SECONDS = 60.0  # It must be gone for this long before it can raise another alert.
SPACING_SECONDS = 60.0  # One check raises at most one alert of each level in this time.
CARRY_SECONDS = 3600.0  # For this long, a new daemon does not repeat an alert of the daemons before it.
_FACT = "health_alerts"


@dataclass
class _Episode:
    began: float
    last_seen: float
    alerted_at: float | None = None  # This is on the wall clock, since the next daemon reads it.


class HealthAlerts:
    def __init__(self, store: Store, now: float) -> None:
        self._store = store
        self._last_alert: dict[tuple[str, str], float] = {}  # by check and level
        self._saved: dict[str, float] = {}
        with contextlib.suppress(StoreFailure, msgspec.DecodeError):
            self._saved = msgspec.json.decode(str(store.fact(_FACT) or "{}"), type=dict[str, float])
        recent = {key: at for key, at in self._saved.items() if 0 <= time.time() - at < CARRY_SECONDS}
        self._episodes = {key: _Episode(now, now, at) for key, at in recent.items()}

    def due(self, findings: Mapping[str, Sequence[HealthFinding]], now: float) -> list[Alert]:
        """Take every check's present findings, by the check's name, and give the alerts to raise."""
        alerts = []
        for check, found in findings.items():
            for level in ("fail", "warn"):
                new = [each for each in found if each.level == level and self._is_news(check, each, now)]
                if new and now - self._last_alert.get((check, level), -math.inf) >= SPACING_SECONDS:
                    alerts.append(self._raise(check, new, now))
        self._episodes = {
            key: episode
            for key, episode in self._episodes.items()
            if episode.last_seen == now or (episode.alerted_at and now - episode.last_seen < CLEAR_SECONDS)
        }
        self._save()
        return alerts

    def _is_news(self, check: str, finding: HealthFinding, now: float) -> bool:
        episodes = [self._episodes.setdefault(key, _Episode(now, now)) for key in _keys(check, finding)]
        for episode in episodes:
            episode.last_seen = now
        return episodes[0].alerted_at is None and now - episodes[0].began >= SETTLE_SECONDS

    def _raise(self, check: str, findings: list[HealthFinding], now: float) -> Alert:
        level = findings[0].level
        self._last_alert[check, level] = now
        for finding in findings:
            for key in _keys(check, finding):
                self._episodes[key].alerted_at = time.time()
        found = summary(check, findings, "")
        return Alert(kind="health", message=f"{found['detail']}; {found['remedy']}", check=check, level=level)

    def _save(self) -> None:
        alerted = {key: episode.alerted_at for key, episode in self._episodes.items() if episode.alerted_at}
        if alerted != self._saved:
            self._saved = alerted
            with contextlib.suppress(StoreFailure):  # The next daemon then repeats an alert.
                self._store.set_fact(_FACT, msgspec.json.encode(alerted).decode())


def _keys(check: str, finding: HealthFinding) -> list[str]:
    """A failure stands for the warning on its subject too, so that easing to a warning raises no alert."""
    levels = ("fail", "warn") if finding.level == "fail" else ("warn",)
    return [f"{check} {level} {finding.subject}" for level in levels]
