"""Takes over from an earlier daemon, wherever it stopped. The lifecycle decides each run's fate."""

import contextlib
import os
import time

from ebpf_egress.audit.log import query
from ebpf_egress.audit.log.records import seconds
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.tables import MapContents, Tables
from ebpf_egress.model import events
from ebpf_egress.model.status import Totals
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.attach_points import (
    AttachedCgroup,
    AttachedContainer,
    AttachPoint,
    forget_after_reboot,
    hooked_cgroup,
)
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.families import Families
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.lifecycle import End, Phase, Recovered
from ebpf_egress.runs.reserve import ReservedEnd
from ebpf_egress.runs.run import Run


async def switch_programs(runs: list[Run], hooks: Hooks, rebooted: bool) -> set[int]:
    """Put this daemon's programs on every sandbox. Give the numbers of those that had lost a hook."""
    points = [point for run in runs if run.life.has_sandbox and (point := run.record.attach_point)]
    for point in points if rebooted else ():
        forget_after_reboot(point)
    try:
        return await hooks.upgrade([] if rebooted else points)
    except OSError as error:
        raise CannotEnforce(f"cannot switch to the new programs: {error}; the old ones are on") from error


def rebuild_sandboxes(
    runs: list[Run], enforcer: Enforcer, tables: Tables, ledger: Ledger, families: Families, serve: bool
) -> None:
    """Read each sandbox back from the maps, and remove from them what belongs to no run."""
    ledger.connect()
    held, entered = tables.contents(), ledger.rules_by_run()
    families.tasks.recover(held, entered)
    families.recover(runs)
    for run in runs:
        run.rules_entered = entered.get(run.number, set())
        if run.life.has_sandbox and (point := run.record.attach_point):
            sandbox = enforcer.add_sandbox(
                run, point, _namespace_of(point), held.pop(point.number, MapContents())
            )
            if serve:
                enforcer.serve(sandbox)
    for run in runs:
        if run.names and run.above:
            run.names.source = run.above.names
    tasks = (task.number for task in families.tasks.in_kernel.values())
    enforcer.sweep(held, (*tasks, *(run.number for run in runs)))


def catch_up(run: Run, log_folder: str, reserved: ReservedEnd | None) -> Recovered:
    """Apply the changes of policy that the log has and the record lacks, and say what else the log knows."""
    record = run.record
    found = Recovered(time.time(), inherited=bool(record.aliases))
    if reserved:
        found, record.exit_status = found._replace(reserved_end=reserved.end), reserved.exit_status
        if reserved.budget:  # These figures stand only if the ledger has gone.
            record.totals = Totals(
                budget=reserved.budget, denials=reserved.denials, destinations=[], denied=[]
            )
    for event in query.events(log_folder, run=run.id, after_seq=record.log_seq):
        match event:
            case events.DecisionEvent():
                run.credential_use.count(event)
            case events.RunStarted():
                found = found._replace(start_logged=True)
            case events.Narrowed():
                record.narrowings += 1
                run.set_policy(Policy.from_stored(event.policy))
            case events.Widened():
                run.remember_call(event.call_id, [rule.id for rule in event.rules])
                run.set_policy(Policy.from_stored(event.policy))
            case events.RunEnded():
                at = run.life.end.at if run.life.end else seconds(event.ts)
                found = found._replace(logged_end=End(event.state, event.reason, at))
    if run.life.phase is Phase.STARTING:
        authorized = any(query.events(log_folder, run=run.id, event="reauthorized"))
        found = found._replace(authorization_logged=authorized)
    return found


def _namespace_of(point: AttachPoint) -> int | None:
    cgroup = hooked_cgroup(point)
    if not (cgroup and isinstance(point, AttachedCgroup | AttachedContainer) and point.namespace):
        return None
    for pid in cgroup.pids():
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"/proc/{pid}/ns/net").st_ino == point.namespace:
                return namespaces.open_of(pid)
    return None
