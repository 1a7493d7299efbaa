"""Noticing what happens to runs: from the kernel's events at once, and from its maps should one be lost."""

import asyncio

from ebpf_egress.kernel import structs
from ebpf_egress.kernel.events import EventRing
from ebpf_egress.kernel.ledger import boot_ns
from ebpf_egress.kernel.structs import EventKind, RunState
from ebpf_egress.runs import alerts, changes, decisions, denials, ending, processes
from ebpf_egress.runs.registry import Registry, logger
from ebpf_egress.runs.run import Run

RUNS_AT_A_TIME = 50


class Watch:
    def __init__(self, registry: Registry, pins: str) -> None:
        self._registry = registry
        self._ring = EventRing(pins, self._on_event)
        registry.drain_events = lambda: self._ring.drain(self._ring.capacity)

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._ring.fd, self._ring.drain)

    def stop(self) -> None:
        asyncio.get_running_loop().remove_reader(self._ring.fd)
        self._registry.drain_events()

    async def tick(self) -> None:
        for index, run in enumerate(list(self._registry.runs.values())):
            try:
                self._look_at(run)
            except Exception:
                logger.exception("cannot watch run %s", run.id)  # and that is no reason to miss the others
            if not (index + 1) % RUNS_AT_A_TIME:
                await asyncio.sleep(0)
        settled = [s for s in self._registry.sandboxes if s.run.record.announced and not s.leaving]
        for sandbox in await self._registry.hooks.displaced(settled):
            changes.displaced(self._registry, sandbox)

    def _on_event(self, event: structs.Event) -> None:
        try:
            self._handle(event)
        except Exception:  # it leaves the ring whether or not it was handled
            logger.exception("cannot handle a kernel event")
            if event.kind in (EventKind.CONTACT, EventKind.DENIAL):
                self._registry.journal.emit({"event": "events_lost", "count": 1, "cause": "daemon-error"})

    def _handle(self, event: structs.Event) -> None:
        registry = self._registry
        run = registry.runs.get(event.flow.run)
        if run is None:
            return
        if event.kind == EventKind.ENDED:
            ending.end(registry, run, RunState.ACTIVE)
        elif event.kind == EventKind.RESET:
            ending.end(registry, run, RunState.ACTIVE)  # if it is to be frozen, that must come first
            if run.sandbox:
                run.sandbox.reset_flow(event.socket)
        else:
            described = decisions.from_kernel(run, event, registry.ledger.limits(run.number))
            if event.kind == EventKind.DENIAL:
                run.denials.kernel_rows[decisions.tally_key_of(event)] = denials.row_of(described)
            registry.journal.emit_decisions([described])

    def _look_at(self, run: Run) -> None:
        registry, sandbox = self._registry, run.sandbox
        if run.unsaved:
            registry.save(run)
        if sandbox is None or sandbox.leaving or not run.record.announced:
            return
        if entry := registry.ledger.read(run.number):
            self._look_at_ledger(run, entry)
        if run.active and run.next_expiry is not None and run.now() >= run.next_expiry:
            registry.spawn(changes.put_in_force(registry, run))
        if not run.active and run.record.on_terminal == "kill":
            ending.apply_action(registry, sandbox)  # for whatever has been started in it since

        owner = sandbox.site.owner
        if registry.hooks.is_gone(sandbox.site) or (owner and not processes.is_alive(owner)):
            registry.spawn(ending.release(registry, sandbox))
        elif registry.hooks.has_new_devices(sandbox):
            registry.spawn(changes.cover_new_links(registry, sandbox))

    def _look_at_ledger(self, run: Run, entry: structs.Ledger) -> None:
        registry = self._registry
        if entry.state != RunState.ACTIVE or boot_ns() >= entry.deadline:
            ending.end(registry, run, RunState.ACTIVE)
        if run.active:
            alerts.check(registry, run, entry)
        elif run.concluded.is_set():
            alerts.count_losses(registry, run, entry)
        alerts.summarise(registry, run, entry)
