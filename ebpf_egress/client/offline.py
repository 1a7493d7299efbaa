"""Gives the status with no daemon up, from the run records and the pinned maps. Nothing is changed."""

import collections
import contextlib
import os

from ebpf_egress.config import paths, settings
from ebpf_egress.errors import UnknownRun
from ebpf_egress.kernel import mounts, programs
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.tables import MapContents, Tables
from ebpf_egress.model.status import NodeHealth, NodeStatus
from ebpf_egress.runs import status
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.loader import RunLoader
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.store import Store


def node_status(config: str | None, run_id: str | None, everything: bool) -> NodeStatus:
    node = settings.load(config)
    path = os.path.join(node.state_dir, paths.RUN_RECORDS)
    if not os.path.exists(path):
        return _status(node, [], run_id)
    with contextlib.closing(Store(path, read_only=True)) as store:
        ids = [run_id] if run_id is not None else store.latest_ids() if everything else []
        stored = [*filter(None, map(store.find, ids)), *(store.open_runs() if run_id is None else ())]
        unique = {found.number: found for found in stored}
        loader = RunLoader(store, node.audit_dir)
        return _status(node, [loader.load(unique[number]) for number in sorted(unique)], run_id)


def _status(node: settings.Settings, runs: list[Run], run_id: str | None) -> NodeStatus:
    if run_id is not None and not runs:
        raise UnknownRun.named(run_id)

    pins = f"{mounts.pin_root(node.state_dir, mount=False)}/{programs.FORMAT}"
    attached = [run for run in runs if run.life.has_sandbox]
    ledger = Ledger(pins) if attached and os.path.exists(f"{pins}/programs/control") else None
    if ledger and run_id and (point := runs[0].record.attach_point):
        tables = Tables(pins)
        runs[0].names = Grants(tables, point.number, tables.contents().get(point.number, MapContents()))
    described = [status.describe(run, ledger, detailed=run_id is not None) for run in runs]

    problems = [f"the stored {run.damage} of run {run.id} is damaged" for run in runs if run.damage]
    if attached:
        held = "the kernel still enforces" if ledger else "the maps are gone, so its runs were interrupted"
        problems.append(f"the daemon is down: {held}; lookups and inspected requests fail until it is back")
    health: NodeHealth = {
        "name": node.node_name,
        "daemon": "down",
        "pid": None,
        "version": None,
        "healthy": not problems,
        "problems": problems,
        "log": None,
        "outbox_pending": None,
        "events_lost": None,
        "runs": collections.Counter(run["state"] for run in described if run["attached"]),
        "broker_pids": [],
    }
    return {"node": health, "runs": described}
