"""Makes runs from what the store has, and from the audit log where that is damaged."""

import contextlib
import functools
import time
from collections.abc import Iterator

from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.errors import EgressError
from ebpf_egress.model import events
from ebpf_egress.model.status import Totals
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.lifecycle import RECORD_DAMAGED, End, Lifecycle, Phase
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.store import DamagedRecord, Store, StoredRun

PARSED_POLICIES = 8


class RunLoader:
    """A run's policy is read only when something asks for it, which a list of ended runs does not."""

    def __init__(self, store: Store, log_folder: str) -> None:
        self._store, self._log_folder = store, log_folder
        self._parse = functools.lru_cache(PARSED_POLICIES)(Policy.from_json)

    def load(self, stored: StoredRun) -> Run:
        if isinstance(stored, RunRecord):
            return Run(stored, self._policy)
        record = stored.spare or RunRecord(
            stored.id, stored.agent, "isolate", [], stored.number, task=stored.task
        )
        run = Run(record, self._policy, None if stored.spare else self._replay(record, stored))
        run.damage = "record"
        return run

    def _policy(self, run: Run) -> Policy:
        refusal = None
        if text := self._store.policy_text(run.number):
            try:
                return self._parse(text)
            except EgressError as error:
                if run.record.policy_hash:
                    raise  # Its digest has been checked, so it is intact, and from a later release.
                refusal = error
        logged = [
            event.policy
            for event in self._events(run=run.id)
            if isinstance(event, events.Authorization | events.RunStarted | events.Narrowed)
        ]
        policy = Policy.from_stored(logged[-1]) if logged else None
        if policy and run.record.policy_hash in (None, policy.hash):
            run.damage = run.damage or "policy"
        elif refusal:
            raise refusal
        else:
            policy, run.damage = Policy(run.record.agent), "record"
        run.policy_unsaved = True
        return policy

    def _replay(self, record: RunRecord, row: DamagedRecord) -> Lifecycle:
        """Fill in a record from the log. Where its sandbox was is lost, so that stays closed for good."""
        life = Lifecycle(Phase.PENDING)
        record.started_at = row.ended_at or time.time()
        for event in self._events(run=row.id):
            match event:
                case events.Reauthorized():
                    record.parent = event.parent
                case events.RunStarted():
                    record.started_at, record.observe, record.labels = (
                        seconds(event.ts),
                        event.observe,
                        event.sandbox,
                    )
                    life = Lifecycle(Phase.ACTIVE, start_logged=True)
                case events.RunEnded():
                    record.exit_status, record.credentials = event.exit_status, event.credentials
                    record.totals = Totals(
                        budget=event.budget,
                        shares=event.shares,
                        denials=event.denials,
                        destinations=event.destinations,
                        denied=event.denied,
                    )
                    end = End(event.state, event.reason, row.ended_at or seconds(event.ts))
                    life = life._replace(phase=Phase.CLOSED, end=end, end_logged=True)
        if row.ended_at and not life.end and not life.start_logged:  # The log no longer has it.
            end = End("budget_exhausted" if row.holds_task else "revoked", RECORD_DAMAGED, row.ended_at)
            life = Lifecycle(Phase.CLOSED, end=end, end_logged=True)
        reauthorized = self._events(agent=row.agent, event="reauthorized")
        successors = (
            e.run_id for e in reauthorized if isinstance(e, events.Reauthorized) and e.parent == row.id
        )
        return life._replace(successor=next((run for run in successors if self._store.find(run)), None))

    def _events(
        self, run: str | None = None, agent: str | None = None, event: str | None = None
    ) -> Iterator[events.AnyEvent]:
        """A log that is damaged too gives what it can."""
        with contextlib.suppress(EgressError):
            yield from query.events(self._log_folder, run=run, agent=agent, event=event)
