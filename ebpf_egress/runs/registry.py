"""The node's runs, and what every operation on one works with."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from ebpf_egress.audit.journal import Journal
from ebpf_egress.errors import UnknownRun
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.tables import Stored, Tables
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.reach import Reach
from ebpf_egress.runs.records import Site
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.runs.store import Store, StoreFailure

logger = logging.getLogger("ebpf_egress")


class Services(Protocol):
    """The resolver and the broker, as a run's lifecycle needs them."""

    def open(self, sandbox: Sandbox) -> None:
        """Listen for it, and put the ports in its entry."""

    def close(self, sandbox: Sandbox) -> None: ...

    def update(self, run: Run) -> Awaitable[None]:
        """Done when its new policy is in force."""

    def end(self, run: Run) -> Awaitable[None]:
        """Done when its last event has been logged."""

    def busy(self, run: Run) -> bool: ...


@dataclass
class Registry:
    store: Store
    clock: Clock
    ledger: Ledger
    tables: Tables
    hooks: Hooks
    journal: Journal
    own_addresses: Collection[str]
    splice_tunnels: bool
    grant_quota: int
    services: Services = field(init=False)
    drain_events: Callable[[], None] = field(init=False)
    runs: dict[int, Run] = field(default_factory=dict)  # those that are open, by number
    store_problem: str | None = None
    _by_id: dict[str, Run] = field(default_factory=dict)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def sandboxes(self) -> list[Sandbox]:
        return [run.sandbox for run in self.runs.values() if run.sandbox]

    @property
    def idle(self) -> bool:
        return not self.runs and not self._tasks

    def hold(self, run: Run) -> None:
        self.runs[run.number] = self._by_id[run.id] = run

    def let_go(self, run: Run) -> None:
        self.runs.pop(run.number, None)
        self._by_id.pop(run.id, None)

    def find(self, run_id: str) -> Run:
        if run := self._by_id.get(run_id):
            return run
        record = self.store.find(run_id)
        if record is None:
            raise UnknownRun.named(run_id)
        run = Run(record, self.store.policy(record))
        if not run.active:
            run.concluded.set()
        return run

    def follow(self, run_id: str) -> Run:
        """The run that is, or was last, in the same sandbox."""
        run = self.find(run_id)
        while run.record.successor and run_id in (after := self.find(run.record.successor)).record.aliases:
            run = after
        return run

    def save(self, run: Run, policy: bool = False) -> None:
        """What has happened stands even if the disk is full: the record is kept, and saved again later."""
        run.record.log_seq = self.journal.log.head.seq
        try:
            self.store.save(run.record, run.policy if policy or self.store_problem else None)
        except StoreFailure as failure:
            run.unsaved, self.store_problem = True, str(failure)
            self.hold(run)
            return
        run.unsaved = False
        if self.store_problem and not any(other.unsaved for other in self.runs.values()):
            self.store_problem = None
        if not run.record.open and not run.record.unclaimed:
            self.let_go(run)

    def house(self, run: Run, site: Site, namespace: int | None, stored: Stored) -> Sandbox:
        reach = Reach(
            self.tables,
            self.ledger,
            site.number,
            stored,
            own=self.own_addresses,
            quota=self.grant_quota,
        )
        run.sandbox = Sandbox(site, run, reach, self.tables, namespace, self.splice_tunnels)
        run.names = reach.grants
        return run.sandbox

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def settle(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._tasks:
                    await asyncio.wait(self._tasks)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("a task failed", exc_info=task.exception())
