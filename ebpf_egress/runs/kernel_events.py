"""Acts on the events that the hooks send: logs their decisions, resets flows and notices ends."""

import logging
from collections.abc import Callable

from ebpf_egress.audit.journal import Journal
from ebpf_egress.kernel.events import KernelDecision, KernelEvent, LedgerClosed, ResetWanted, UnreadableEvent
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.events import EventsLost
from ebpf_egress.runs import decisions, open_flows
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.failures import count_failure
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.table import RunTable

logger = logging.getLogger(__name__)


class KernelEventHandler:
    def __init__(
        self,
        runs: RunTable,
        enforcer: Enforcer,
        ledger: Ledger,
        journal: Journal,
        check: Callable[[Run], None],
    ) -> None:
        """`check` acts on a run's end, if the kernel has ended it."""
        self._runs, self._enforcer, self._ledger = runs, enforcer, ledger
        self._journal, self._check = journal, check

    def __call__(self, event: KernelEvent) -> None:
        try:
            if run := self._runs.open.get(event.run):
                self._handle(run, event)
        except Exception:  # It leaves the ring whether or not it was handled.
            logger.exception("cannot handle a kernel event")
            if isinstance(event, KernelDecision):
                self._count_as_lost()

    def _handle(self, run: Run, event: KernelEvent) -> None:
        match event:
            case KernelDecision():
                described = decisions.from_kernel(run, event, self._ledger.remaining_at(event))
                if event.denied:
                    run.denials.note_kernel(event.denial_key, described)
                    count_failure(run, described)
                else:
                    open_flows.note_contact(run, described)
                self._journal.emit_decisions([described])
            case LedgerClosed():
                self._check(run)
            case ResetWanted():
                self._check(run)  # If the sandbox is to be frozen, that must come first.
                if sandbox := self._enforcer.sandbox_of(run):
                    sandbox.reset_flow(event.socket)
            case UnreadableEvent():
                self._count_as_lost()

    def _count_as_lost(self) -> None:
        self._journal.emit(EventsLost(count=1, cause="daemon-error"))
