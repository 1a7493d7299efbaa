"""Keeps a denied request or connection waiting while a person decides on it."""

import asyncio

from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.inspect.judge import Judge
from ebpf_egress.model.holds import Attempt, HoldOutcome
from ebpf_egress.model.worker import WORKER_REPLY_SECONDS
from ebpf_egress.policy import approvals
from ebpf_egress.policy.decide.verdict import Decision
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.stored import decode_rule

# The agent is told this much of a hold that ended in a refusal.
EXPLANATIONS: dict[str | None, str] = {
    "rejected": "a person rejected it",
    "expired": "nobody approved it in time",
    "over-limit": "the run has asked for too many approvals",
}


class FlowHold:
    """A flow is held at most once."""

    outcome: HoldOutcome | None = None
    _once: Judge | None = None
    _narrowings = 0

    def __init__(self, connection: DownstreamConnection, attempt: Attempt) -> None:
        self._connection, self._run, self._attempt = connection, connection.run, attempt

    @classmethod
    def of(
        cls, connection: DownstreamConnection, denial: Decision, facts: RequestFacts, logged_path: str | None
    ) -> "FlowHold | None":
        """Give a hold for a denial that the daemon should be asked about.

        A request that its approval would not let through, as for its payload or credential, is not one.
        """
        run = connection.run
        if not run.view.asks or denial.reason not in approvals.APPROVED_REASONS or facts.path != logged_path:
            return None
        lacking = denial.capability if denial.reason not in approvals.HELD_REASONS else None
        attempt = approvals.attempt_at(
            facts.scheme, facts.host, facts.port, facts.method, facts.path, lacking
        )
        found = approvals.remedy(run.policy, attempt, run.now())
        if not found or not approvals.permits(run.policy, found.rule, facts, run.now()):
            return None
        return cls(connection, attempt)

    @property
    def judge(self) -> Judge | None:
        """After `approve --once`, this judges the flow, until the run is narrowed."""
        return self._once if self._narrowings == self._run.view.narrowings else None

    async def wait(self) -> bool:
        """Say whether the flow was approved. Without a daemon to end the hold, it ends here."""
        run, self.outcome = self._run, "abandoned"
        try:
            async with asyncio.timeout(run.view.hold_for + WORKER_REPLY_SECONDS):
                answer = await run.context.questions.hold(
                    run.view.number, self._attempt, self._connection.destination.process
                )
        except TimeoutError:
            self.outcome = "expired"
            return False
        self.outcome = answer.outcome
        if answer.once:
            self._once = Judge(run.policy.widened([decode_rule(answer.once)]), run.view.observe)
            self._narrowings = answer.narrowings
        return answer.outcome == "approved"
