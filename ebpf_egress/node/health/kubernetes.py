"""Keeps what the Kubernetes agent last reported. The check fails unless that was recent, and was good."""

import os
import time

from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.findings import MOST_FINDINGS, HealthFinding

STALE_SECONDS = 30
MOST_CHARACTERS = 1000
_WAITING = "until that is mended, pods with a contract cannot start here"


class KubernetesCheck:
    def __init__(self) -> None:
        # It raises no alert, since it fails for a moment whenever the pod starts.
        self.check = NamedCheck("kubernetes", "pods' runs can start", self._findings, alerts=False)
        self._agent, self._heard_at = 0, 0.0
        self._problems: list[str] = []

    def note(self, agent: int, problems: list[str]) -> None:
        self._agent, self._heard_at = agent, time.monotonic()
        self._problems = [problem[:MOST_CHARACTERS] for problem in problems[:MOST_FINDINGS]]

    def _findings(self) -> list[HealthFinding]:
        alive = self._agent and os.path.exists(f"/proc/{self._agent}")
        if not alive or time.monotonic() - self._heard_at > STALE_SECONDS:
            return [
                HealthFinding("fail", "the Kubernetes agent is down or stalled", "see its container's log")
            ]
        return [
            HealthFinding("fail", problem, _WAITING, problem.partition(":")[0]) for problem in self._problems
        ]
