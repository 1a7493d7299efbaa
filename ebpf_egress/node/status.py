"""Answers `status`: the node's health, and its runs."""

import asyncio
import collections
import itertools
import os
from importlib.metadata import version

from ebpf_egress.audit.journal import Journal
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.control import StatusCall
from ebpf_egress.model.status import LogHealth, NodeHealth, NodeStatus, RunStatus
from ebpf_egress.node.workers import BrokerPool
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.status import describe
from ebpf_egress.runs.table import RunTable


class StatusCalls:
    def __init__(
        self,
        node_name: str,
        runs: RunTable,
        ledger: Ledger,
        journal: Journal,
        clock: Clock,
        broker: BrokerPool,
    ) -> None:
        self._name, self._version = node_name, version("ebpf-egress")
        self._runs, self._ledger, self._journal, self._clock, self._broker = (
            runs,
            ledger,
            journal,
            clock,
            broker,
        )

    def of(self, run: Run) -> RunStatus:
        return describe(run, self._ledger, detailed=True)

    async def status(self, call: StatusCall) -> NodeStatus:
        if call.run is not None:
            return NodeStatus(node=self.health(), runs=[self.of(self._runs.find(call.run))])
        shown: dict[int, RunStatus] = {}
        ended = map(self._runs.get, self._runs.latest_ids() if call.all else ())
        for run in itertools.chain(list(self._runs.open.values()), ended):
            if run and run.number not in shown:
                shown[run.number] = describe(run, self._ledger)
                await asyncio.sleep(0)  # Lookups must not wait for a long list.
        return NodeStatus(node=self.health(), runs=[shown[number] for number in sorted(shown)])

    def health(self) -> NodeHealth:
        journal = self._journal
        failures = [problem for problem in (journal.log.problem, self._runs.problem) if problem]
        return NodeHealth(
            name=self._name,
            daemon="up",
            pid=os.getpid(),
            version=self._version,
            healthy=not failures,
            problems=[*failures, *journal.outbox.problems, *filter(None, [self._clock.problem])],
            log=LogHealth(seq=journal.log.head.seq, hash=journal.log.head.hash, writable=journal.writable),
            outbox_pending=journal.outbox.pending,
            events_lost=journal.events_lost,
            runs=collections.Counter(run.life.state for run in self._runs.open.values()),
            broker_pids=self._broker.pids,
        )
