"""Answers `status`: the node's health, and its runs."""

import asyncio
import itertools

from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.control import StatusCall
from ebpf_egress.model.status import NodeStatus, RunStatus, WidenedStatus
from ebpf_egress.node.health.monitor import HealthMonitor
from ebpf_egress.runs import suggestions
from ebpf_egress.runs.families import Families
from ebpf_egress.runs.holds import Holds
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.status import describe
from ebpf_egress.runs.table import RunTable


class StatusCalls:
    def __init__(
        self, runs: RunTable, ledger: Ledger, health: HealthMonitor, holds: Holds, families: Families
    ) -> None:
        self._holds, self._families = holds, families
        self._runs, self._ledger, self._health = runs, ledger, health

    def of(self, run: Run) -> RunStatus:
        return describe(run, self._ledger, detailed=True) | {"task_budget": self._families.task_status(run)}

    def widened(self, run: Run, added: list[str], warnings: list[str], brief: bool = False) -> WidenedStatus:
        """A `brief` status lists no destinations or denials, since a held request waits while it is made."""
        grants, denied = suggestions.grants(run, added), suggestions.still_denied(run, added)
        return {
            **(describe(run, self._ledger) if brief else self.of(run)),
            "added": added,
            "warnings": warnings,
            "grants": grants,
            "still_denied": denied,
        }

    async def status(self, call: StatusCall) -> NodeStatus:
        node = await self._health.report()
        if call.run is not None:
            status = self.of(named := self._runs.find(call.run))
            for below in self._families.latest_descendants(named):
                status.setdefault("descendants", []).append(describe(below, self._ledger))
                await asyncio.sleep(0)
            return NodeStatus(node=node, runs=[status], pending=self._holds.pending(call.run))
        shown: dict[int, RunStatus] = {}
        ended = map(self._runs.get, self._runs.latest_ids() if call.all else ())
        for run in itertools.chain(list(self._runs.open.values()), ended):
            if run and run.number not in shown:
                shown[run.number] = describe(run, self._ledger)
                await asyncio.sleep(0)  # Lookups must not wait for a long list.
        return NodeStatus(
            node=node, runs=[shown[number] for number in sorted(shown)], pending=self._holds.pending()
        )
