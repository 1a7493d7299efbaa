"""A run's end: acting on it, logging it once, and freeing its sandbox."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from ebpf_egress.audit.analysis.reconcile import reconcile as compare
from ebpf_egress.audit.log import query
from ebpf_egress.errors import EgressError
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.model.reasons import Reason
from ebpf_egress.runs import alerts, status
from ebpf_egress.runs.clock import wall_time
from ebpf_egress.runs.records import COMPLETED, SPENT, STATES, Json
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox

DRAIN_SECONDS = 2.0
EMPTYING_SECONDS = 5.0
RECONCILE_WAIT_SECONDS = 1.0
POLL_SECONDS = 0.005

_reconciler = ThreadPoolExecutor(1, "reconcile")


def end(registry: Registry, run: Run, state: RunState, reason: str | None = None) -> None:
    """End a run, unless the kernel has already: the first end stands. ACTIVE asks only which that is."""
    if not run.active:
        return
    record = run.record
    if state != RunState.ACTIVE or run.sandbox:
        registry.ledger.end(run.number, state)
    entry = registry.ledger.read(run.number)
    if entry:
        state, record.ended_at = RunState(entry.state), wall_time(entry.ended_at) if entry.state else None
        reason = SPENT.get(Reason(entry.reason), reason)
    if state == RunState.ACTIVE:
        return
    record.state, record.reason, record.ended_at = STATES[state], reason, record.ended_at or time.time()
    registry.hold(run)
    conclude(registry, run)


def expire_on_time(registry: Registry, run: Run) -> None:
    """The watch would find it within a tick. This is for a window that ends sooner than that matters."""
    window = run.policy.budget.window
    if window is not None and window < 3600:
        number = run.number  # the timer must not keep the run itself in memory

        def check() -> None:
            if live := registry.runs.get(number):
                end(registry, live, RunState.ACTIVE)

        asyncio.get_running_loop().call_later(window + POLL_SECONDS, check)


def conclude(registry: Registry, run: Run, logged: Json | None = None) -> None:
    """Act on the end of a run. `logged` is its `run_ended`, if an earlier daemon got that far."""
    if run.sandbox:
        apply_action(registry, run.sandbox)
    registry.spawn(_conclude(registry, run, logged))


def apply_action(registry: Registry, sandbox: Sandbox) -> None:
    run, record = sandbox.run, sandbox.run.record
    try:
        if sandbox.processes and record.on_terminal == "kill":
            sandbox.processes.kill()
        elif sandbox.processes and record.on_terminal == "freeze" and record.state != COMPLETED:
            sandbox.processes.freeze()
    except OSError as error:
        if "on-terminal" not in record.alerted:
            record.alerted.append("on-terminal")
            message = (
                f"cannot {record.on_terminal} the sandbox ({error.strerror}); it is isolated all the same"
            )
            registry.journal.emit(run.event("alert", kind="on-terminal", message=message))


async def _conclude(registry: Registry, run: Run, logged: Json | None) -> None:
    record = run.record

    def reported() -> None:
        record.reported = True
        registry.save(run)

    try:
        registry.save(run)
        await registry.services.end(run)
        registry.drain_events()
        record.totals = status.totals(run, registry.ledger)
        if logged:
            registry.journal.tell(logged, reauthorize_command(run))
            reported()
        else:
            alerts.check(registry, run)
            event = run.event("run_ended", state=record.state, reason=record.reason, **record.totals)
            event |= {"exit_status": record.exit_status, **(run.ended_by or {})}
            registry.journal.emit_end(event, reauthorize_command(run), reported)
        if run.sandbox and record.totals["destinations"]:
            run.sandbox.reset_flows()
            await registry.hooks.cut(run.sandbox.site)
        if record.announced and record.reported:
            # Most runs are reconciled by the time their `run` returns; a long log is not waited for.
            await asyncio.wait(
                [registry.spawn(_reconcile_quietly(registry, run))], timeout=RECONCILE_WAIT_SECONDS
            )
    finally:
        run.concluded.set()


def reauthorize_command(run: Run) -> str | None:
    template = run.record.reauthorize_command
    return template and template.replace("{run}", run.id)


async def reconcile(registry: Registry, run: Run) -> Json:
    """Compare what the run did with what it declared, log the result, and raise an alert on a finding."""
    journal = registry.journal
    result = await asyncio.get_running_loop().run_in_executor(
        _reconciler, lambda: compare(query.events(journal.folder, run=run.id))
    )
    journal.emit(run.event("reconciled", **result))
    if not result["ok"]:
        message = f"run {run.id} does not reconcile with its contract and log: ebpf-egress reconcile {run.id}"
        journal.emit(run.event("alert", kind="reconcile", message=message, findings=result["findings"]))
    return result


async def _reconcile_quietly(registry: Registry, run: Run) -> None:
    try:
        await reconcile(registry, run)
    except EgressError as error:
        registry.journal.emit(run.event("alert", kind="reconcile", message=f"cannot reconcile: {error}"))


async def finish(registry: Registry, run: Run) -> None:
    """Complete a run whose work is done, once what it has already written has left."""
    deadline = time.monotonic() + DRAIN_SECONDS
    while run.active and run.sandbox and time.monotonic() < deadline:
        entry = registry.ledger.read(run.number)
        if not (
            registry.services.busy(run) or (entry and entry.destinations_used and run.sandbox.is_sending())
        ):
            break
        await asyncio.sleep(POLL_SECONDS)
    end(registry, run, RunState.COMPLETED)
    await run.concluded.wait()


async def release(registry: Registry, sandbox: Sandbox) -> None:
    """Free all that a sandbox holds, completing its run if that is still active."""
    if sandbox.leaving:
        return
    sandbox.leaving = True
    run = sandbox.run
    end(registry, run, RunState.COMPLETED)
    await run.concluded.wait()
    await dismantle(registry, sandbox)
    retire(registry, run)


def retire(registry: Registry, run: Run) -> None:
    """Take an ended run out of the kernel, keeping its last figures."""
    registry.drain_events()
    alerts.count_losses(registry, run)
    record, before = run.record, run.record.totals or {}
    record.totals = status.totals(run, registry.ledger)
    if record.totals["denials"] != before.get("denials"):  # it kept trying after its end
        registry.journal.emit(run.event("summary", state=record.state, reason=record.reason, **record.totals))
    run.sandbox, record.attached = None, False
    registry.save(run)
    registry.ledger.remove(run.number, run.rules_entered)


async def dismantle(registry: Registry, sandbox: Sandbox) -> None:
    if sandbox.cgroup and sandbox.site.hook == "run":
        # Its hooks are never taken off: they go with the cgroup, after its last socket.
        deadline = time.monotonic() + EMPTYING_SECONDS
        while not sandbox.cgroup.remove() and time.monotonic() < deadline:
            sandbox.cgroup.kill()
            await asyncio.sleep(POLL_SECONDS)
    else:
        await registry.hooks.detach(sandbox.site)
        if sandbox.processes and sandbox.run.record.on_terminal == "freeze":
            with contextlib.suppress(OSError):
                sandbox.processes.freeze(False)
    registry.services.close(sandbox)
    sandbox.clear()
