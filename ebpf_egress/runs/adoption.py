"""Taking over from an earlier daemon, wherever it stopped."""

import contextlib
import os

from ebpf_egress.audit import query
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.kernel.tables import Stored
from ebpf_egress.runs import changes, ending, starting
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.records import Json, Site
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run


async def adopt(registry: Registry, maps_are_new: bool) -> None:
    runs = [Run(record, registry.store.policy(record)) for record in registry.store.open_runs()]
    interrupted = maps_are_new or registry.clock.rebooted
    sites = [run.record.site for run in runs if run.record.site and run.record.attached]
    try:
        displaced = await registry.hooks.upgrade([] if interrupted else sites)
    except OSError as error:
        raise CannotEnforce(
            f"cannot switch to the new programs: {error}; the old ones are still on"
        ) from error

    stored = registry.tables.stored()
    entered = registry.ledger.rules_by_run()
    unfinished = []
    for run in runs:
        registry.hold(run)
        record, site = run.record, run.record.site
        run.rules_entered = entered.get(run.number, set())
        if site and record.attached:
            namespace = None if interrupted else _namespace_of(site)
            sandbox = registry.house(run, site, namespace, stored.pop(site.number, Stored()))
            if not interrupted:
                registry.services.open(sandbox)
        record.announced = record.announced or _logged(registry, run, "run_started") is not None
        if run.active and not record.announced and (interrupted or not record.aliases):
            unfinished.append(run)
    _sweep(registry, stored)
    for run in unfinished:
        await starting.abandon(registry, run, claimed=_logged(registry, run, "reauthorized") is not None)

    for run in runs:
        if run not in unfinished:
            _resume(registry, run, interrupted, displaced)
    registry.drain_events()
    registry.clock.settle()


def _resume(registry: Registry, run: Run, interrupted: bool, displaced: set[int]) -> None:
    record, sandbox = run.record, run.sandbox
    if sandbox and not interrupted:
        if record.announced:
            sandbox.sync()
            if run.active and sandbox.processes and record.aliases and record.on_terminal == "freeze":
                sandbox.processes.freeze(False)
        else:
            changes.carry_on(registry, None, run, sandbox)

    if record.reported:
        run.concluded.set()
    elif logged := _logged(registry, run, "run_ended"):
        record.state, record.reason = logged["state"], logged["reason"]
        ending.conclude(registry, run, logged)
    elif not run.active:
        ending.conclude(registry, run)
    elif interrupted:
        ending.end(registry, run, RunState.REVOKED, "interrupted")
    elif sandbox and sandbox.number in displaced:
        changes.displaced(registry, sandbox)
    else:
        ending.end(registry, run, RunState.ACTIVE)

    if sandbox and interrupted:
        registry.spawn(ending.release(registry, sandbox))


def _logged(registry: Registry, run: Run, kind: str) -> Json | None:
    """The record may lag the log by one event, so the log is asked before anything is said twice."""
    return next(iter(query.events(registry.journal.folder, run=run.id, event=kind)), None)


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
