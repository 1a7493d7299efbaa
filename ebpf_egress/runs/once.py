"""Keeps the rules of `approve --once`. They never enter a run's policy, so only one request can get each."""

from collections.abc import Iterator

from ebpf_egress.model.holds import Attempt
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Rule


class OnceRules:
    """They are kept in memory, so a restart of the daemon withdraws those that are unused."""

    def __init__(self) -> None:
        self._unused: dict[Attempt, Rule] = {}
        self._taken: list[Rule] = []

    @property
    def offered(self) -> bool:
        return bool(self._unused)

    def __iter__(self) -> Iterator[Rule]:
        return iter((*self._unused.values(), *self._taken))

    def offer(self, attempt: Attempt, rule: Rule) -> None:
        self._unused[attempt] = rule

    def take(self, attempt: Attempt, now: float) -> Rule | None:
        rule = self._unused.pop(attempt, None)
        if not rule or not rule.live(now):
            return None
        self._taken = [*(taken for taken in self._taken if taken.live(now)), rule]
        return rule

    def withdraw(self) -> None:
        self._unused, self._taken = {}, []

    def beside(self, policy: Policy) -> Policy:
        """Give the policy under which the daemon finds addresses for requests that the broker has allowed."""
        return policy.widened(self._taken) if self._taken else policy
