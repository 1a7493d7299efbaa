"""Decides whether a run may start, and whether it is a new one or claims a pending reauthorization."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.model.holds import RecoveryOptions
from ebpf_egress.model.status import Labels, OnTerminal
from ebpf_egress.model.tasks import ClusterTask
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Budget
from ebpf_egress.runs import descriptors
from ebpf_egress.runs.attach_points import AttachPoint, overlap, same_place
from ebpf_egress.runs.lifecycle import Lifecycle, Phase
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.runs.table import RunTable

MOST_RUNS = 4096
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}")


class Within(NamedTuple):
    """This says how a request's policy was derived from its parent's."""

    parent: str
    origins: dict[str, str]
    own_limits: list[str]


class RunRequest(NamedTuple):
    """This is what a caller asked for. With no policy, `id` must name a pending reauthorization."""

    policy: Policy | None
    id: str | None = None
    task: str | None = None
    on_terminal: OnTerminal | None = None
    observe: bool = False
    call_id: str | None = None
    labels: Labels | None = None
    digest: str | None = None  # the same for an `attach` that is repeated
    reauthorize_command: str | None = None
    approve_command: str | None = None
    recovery: RecoveryOptions = RecoveryOptions()
    parent: str | None = None  # the run on another node that it follows
    within: Within | None = None
    cluster_task: ClusterTask | None = None
    unauthorized_budget: Budget | None = None  # what it had before a reauthorization that was made elsewhere


def new_id(stated: str | None, call_id: str | None) -> str:
    """Each attempt of one call gives its run the same id."""
    if stated is None:
        return f"r-{hashlib.sha256(call_id.encode()).hexdigest()[:12] if call_id else secrets.token_hex(6)}"
    if not _ID.fullmatch(stated):
        raise InvalidInput(f'"{stated}" cannot be a run id: use up to 128 letters, digits and . _ : @ -')
    return stated


def admit(runs: RunTable, request: RunRequest, default_action: OnTerminal) -> Run:
    """Give the run that a request stands for. The caller must start it before it awaits anything."""
    if len(runs.open) >= MOST_RUNS:
        raise CannotEnforce(f"this node has {MOST_RUNS} runs, which is the limit; finish or detach some")
    if runs.problem:  # Until every record is saved, the store may lack a task's hold or a sandbox's release.
        raise CannotEnforce(f"{runs.problem}; no run starts until they can be written")
    descriptors.require_room(len(runs.open) + 1)
    if request.recovery.kill_after and (request.on_terminal or default_action) == "kill":
        raise InvalidInput(
            "--kill-after needs --on-terminal isolate or freeze; this run is killed at its end"
        )
    run = _pending_reauthorization(runs, request)
    if run is None:
        if request.policy is None:
            raise InvalidInput("there is no policy: give -c FILE, --spec FILE or --allow DESTINATION")
        record = RunRecord(new_id(request.id, request.call_id), request.policy.agent, default_action, [])
        record.task, record.observe, record.parent = request.task, request.observe, request.parent
        run = Run(record, request.policy, Lifecycle())
        if within := request.within:
            record.within, record.origins, record.own_limits = within
            record.inherited_rules = len(record.rule_ids)
    record = run.record
    record.on_terminal = request.on_terminal or default_action
    record.labels, record.request_digest = request.labels, request.digest
    record.reauthorize_command, record.approve_command = request.reauthorize_command, request.approve_command
    record.recovery = request.recovery
    run.remember_call(request.call_id, [])
    return run


def repeated_attach(sandboxes: Iterable[Sandbox], point: AttachPoint, request: RunRequest) -> Run | None:
    """Find the run that this very `attach` has made already. Any other on the same sandbox is a refusal."""
    for sandbox in sandboxes:
        run = sandbox.run
        if not overlap(point, sandbox.point):
            continue
        same_request = run.record.request_digest == request.digest
        if (
            same_place(point, sandbox.point)
            and same_request
            and request.id in (None, run.id, *run.record.aliases)
        ):
            return run
        remedy = "`finish` and `detach` it" if run.active else "`reauthorize` or `detach` it"
        raise EgressError(
            f"this sandbox, or part of it, belongs to run {run.id} ({run.life.state}); {remedy}"
        )
    return None


def _pending_reauthorization(runs: RunTable, request: RunRequest) -> Run | None:
    policy = request.policy
    holding = (
        runs.holding_task(policy.agent, request.task)
        if policy and request.task and not request.cluster_task
        else []
    )
    # A budget per task belongs to one identity.
    holding = [r for r in holding if not r.record.task_ledger or (policy and policy.identity == r.identity)]
    named = [runs.get(request.id)] if request.id else holding
    run = next((run for run in named if run and run.life.phase is Phase.PENDING), None)
    if run is None:
        if holding:
            raise EgressError(_task_refusal(holding[0]))
        return None
    if policy and policy.agent != run.record.agent:
        raise InvalidInput(f'run "{run.id}" was reauthorized for {run.record.agent}, not {policy.agent}')
    if request.within and not run.record.within:
        raise InvalidInput(f'run "{run.id}" was not reauthorized as a child; leave out --within')
    if request.observe and not run.record.observe:
        raise InvalidInput(f'run "{run.id}" was not reauthorized to --observe')
    if policy and policy.identity not in (None, run.policy.identity):  # The identity selects credentials.
        raise InvalidInput(f'run "{run.id}" was not reauthorized for the identity {policy.identity}')
    return run


def _task_refusal(run: Run) -> str:
    task = f'task "{run.record.task}"'
    if run.life.phase is Phase.PENDING:
        return f"{task} was reauthorized as {run.id}: use --id {run.id}, or no --id"
    if run.life.state == "budget_exhausted":
        cause = f"{task} exhausted its budget in run {run.id}"
    else:
        cause = f"{task} exhausted its budget, its reauthorization {run.id} was {run.life.state}"
    remedy = f"ebpf-egress reauthorize {run.id} --by WHO --ticket TICKET"
    return f"{cause}, and only a person can give it another: {remedy}"
