"""Taking over from an earlier daemon, wherever it stopped."""

import contextlib
import os

from ebpf_egress.audit.log import query
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.kernel.tables import Stored
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs import changes, ending, starting
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.records import Json, Site
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.store import StoreFailure


async def adopt(registry: Registry) -> None:
    store, rebooted = registry.store, registry.clock.rebooted
    runs = [Run(record, store.policy(record)) for record in store.open_runs()]
    sites = [run.record.site for run in runs if run.record.site and run.record.attached]
    for old in sites if rebooted else ():
        old.cgroup, old.processes, old.links = None, None, []  # whatever has their names now is not theirs
    try:
        displaced = await registry.hooks.upgrade([] if rebooted else sites)
    except OSError as error:
        raise CannotEnforce(f"cannot switch to the new programs: {error}; the old ones are on") from error
    if store.fact("daemon") and runs:
        registry.journal.emit({"event": "daemon_recovered", "runs": len(runs), "rebooted": rebooted})

    stored, entered = registry.tables.stored(), registry.ledger.rules_by_run()
    ends = {run: _catch_up(registry, run) for run in runs}
    for run in runs:
        registry.hold(run)
        run.rules_entered = entered.get(run.number, set())
        if (site := run.record.site) and run.record.attached:
            sandbox = registry.house(run, site, _namespace_of(site), stored.pop(site.number, Stored()))
            if not rebooted:
                registry.services.open(sandbox)
    _sweep(registry, stored)

    for run in runs:
        record = run.record
        if run.active and not record.announced and (rebooted or not record.aliases):
            claimed = any(query.events(registry.journal.folder, run=run.id, event="reauthorized"))
            await starting.abandon(registry, run, claimed)
        else:
            _resume(registry, run, ends[run], displaced)
    registry.drain_events()
    with contextlib.suppress(StoreFailure):
        registry.clock.settle()
        store.set_fact("signature", registry.hooks.signature)
        store.set_fact("daemon", os.getpid())


def _catch_up(registry: Registry, run: Run) -> Json | None:
    """The log is written before the record, so it may know more. Gives the run's `run_ended`, if it has."""
    record, end = run.record, None
    for event in query.events(registry.journal.folder, run=run.id, after_seq=record.log_seq):
        if event["event"] == "run_started":
            record.announced = True
        elif event["event"] in ("narrowed", "widened"):
            record.narrowings += event["event"] == "narrowed"
            run.adopt_policy(Policy.from_json(event["policy"]))
            with contextlib.suppress(StoreFailure):
                registry.store.save(record, run.policy)
        elif event["event"] == "run_ended":
            record.state, record.reason, end = event["state"], event["reason"], event
    return end


def _resume(registry: Registry, run: Run, end: Json | None, displaced: set[int]) -> None:
    record, sandbox, rebooted = run.record, run.sandbox, registry.clock.rebooted
    if sandbox and not record.announced and not rebooted:
        changes.carry_on(registry, None, run, sandbox)
    elif sandbox and run.active and sandbox.entry.narrowings > record.narrowings:
        ending.end(registry, run, RunState.REVOKED, "interrupted")  # we know only a wider policy than it has
        return
    elif sandbox and not rebooted:
        sandbox.sync()

    if record.reported:
        run.concluded.set()
    elif not run.active:
        ending.conclude(registry, run, end)
    elif rebooted or registry.ledger.read(run.number) is None:
        ending.end(registry, run, RunState.REVOKED, "interrupted")
    elif sandbox and sandbox.number in displaced:
        changes.displaced(registry, sandbox)
    else:
        ending.end(registry, run, RunState.ACTIVE)

    if sandbox and rebooted:
        registry.spawn(ending.release(registry, sandbox))
    elif sandbox and run.active and sandbox.processes and record.aliases and record.on_terminal == "freeze":
        sandbox.processes.freeze(False)  # in case the last daemon died in the middle of `reauthorize`


def _namespace_of(site: Site) -> int | None:
    for pid in Cgroup(*site.cgroup).pids() if site.cgroup and site.namespace else ():
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"/proc/{pid}/ns/net").st_ino == site.namespace:
                return namespaces.open_of(pid)
    return None


def _sweep(registry: Registry, strays: dict[int, Stored]) -> None:
    """Remove from the maps what belongs to no run."""
    for number, stored in strays.items():
        registry.tables.remove_sandbox(number)
        Grants(registry.tables, number, stored).clear()
        for key in stored.networks:
            registry.tables.remove_network(key)
    registry.ledger.sweep({number for number, run in registry.runs.items() if run.sandbox})
