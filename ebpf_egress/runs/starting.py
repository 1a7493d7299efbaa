"""Starting a run. It is enforced and in the log before anyone is told, or nothing of it is left."""

import os
import re
import secrets
import socket
import time
from typing import NamedTuple

from ebpf_egress.audit.log.writer import LogUnwritable
from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.kernel.ledger import Limits, boot_ns
from ebpf_egress.kernel.tables import Stored
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs import ending
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.records import Json, Record, Site
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run

MOST_RUNS = 4096
ACTIONS = ("kill", "freeze", "isolate")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}")


class RunRequest(NamedTuple):
    """What was asked for. With no policy, `id` must name a reauthorized run."""

    policy: Policy | None
    id: str | None = None
    task: str | None = None
    on_terminal: str | None = None
    observe: bool = False
    label: Json | None = None
    request: str | None = None
    reauthorize_command: str | None = None
    authorization: Json | None = None  # the `reauthorized` event's fields, if a person allowed this elsewhere


def checked_id(run_id: str | None) -> str:
    if run_id is None:
        return f"r-{secrets.token_hex(6)}"
    if not _ID.fullmatch(run_id):
        raise InvalidInput(f'"{run_id}" cannot be a run id: use up to 128 letters, digits and . _ : @ -')
    return run_id


def prepare(registry: Registry, order: RunRequest, default_action: str) -> Run:
    """The run that an order stands for: a grant that was waiting for it, or else a new one."""
    if order.on_terminal not in (None, *ACTIONS):
        raise InvalidInput(f'on-terminal is "{order.on_terminal}"; use kill, freeze or isolate')
    if not registry.journal.writable:
        raise LogUnwritable(f"{registry.journal.log.problem}; no run starts until it can be written")
    if len(registry.runs) >= MOST_RUNS:
        raise CannotEnforce(f"this node has {MOST_RUNS} runs, which is the limit; finish or detach some")

    run = _waiting_grant(registry, order)
    if run is None:
        if order.policy is None:
            raise InvalidInput("there is no policy: give -c FILE, --spec FILE or --allow DESTINATION")
        record = Record(checked_id(order.id), order.policy.agent, default_action, [], task=order.task)
        record.observe = order.observe
        record.parent = order.authorization["parent"] if order.authorization else None
        run = Run(record, order.policy)
    run.record.on_terminal = order.on_terminal or default_action
    run.record.label, run.record.request = order.label, order.request
    run.record.reauthorize_command = order.reauthorize_command
    return run


def _waiting_grant(registry: Registry, order: RunRequest) -> Run | None:
    found = registry.store.find(order.id) if order.id else None
    held = registry.store.holding_task(order.policy.agent, order.task) if order.policy and order.task else []
    if found is None and not order.id:
        found = next((record for record in held if record.unclaimed), None)
    if found is None or not found.unclaimed:
        if held:
            raise EgressError(_task_refusal(held[0]))
        return None
    if order.policy and order.policy.agent != found.agent:
        raise InvalidInput(f'run "{found.id}" was reauthorized for {found.agent}, not {order.policy.agent}')
    if order.observe and not found.observe:
        raise InvalidInput(f'run "{found.id}" was not reauthorized to --observe')
    run = registry.find(found.id)
    if not run.record.unclaimed:
        raise InvalidInput(f'the run id "{run.id}" has been used; each is used once')
    if order.policy and order.policy.identity not in (None, run.policy.identity):  # it selects credentials
        raise InvalidInput(f'run "{run.id}" was not reauthorized for the identity {order.policy.identity}')
    return run


def _task_refusal(record: Record) -> str:
    if record.unclaimed:
        return f'task "{record.task}" was reauthorized as {record.id}: use --id {record.id}, or no --id'
    return (
        f'task "{record.task}" exhausted its budget in run {record.id}, and only a person can give it '
        f"another: ebpf-egress reauthorize {record.id} --by WHO --ticket TICKET"
    )


def open_ledger(registry: Registry, run: Run) -> None:
    record, budget = run.record, run.policy.budget
    deadline = None if budget.window is None else record.started_boot + int(budget.window * 1e9)
    registry.ledger.create(run.number, Limits(budget.bytes_out, budget.destinations, budget.names, deadline))


def start_clock(registry: Registry, record: Record) -> None:
    record.started_at, record.started_boot = time.time(), boot_ns()
    record.clock_offset, record.log_seq = registry.clock.offset(), registry.journal.log.head.seq


def started_event(run: Run) -> Json:
    record = run.record
    return run.event(
        "run_started",
        **run.policy_fields(),
        on_terminal=record.on_terminal,
        observe=record.observe,
        task=record.task,
        parent=record.parent,
        hook=record.site and record.site.hook,
    )


async def start(
    registry: Registry, run: Run, site: Site, namespace: int | None, authorization: Json | None = None
) -> None:
    """Takes over `namespace`. The record comes first, so a daemon that dies here leaves nothing unknown."""
    record, claimed = run.record, bool(run.number)
    try:
        if run.record.on_terminal != "isolate" and not (site.cgroup or site.processes):
            raise InvalidInput(
                f"an interface has no processes to {record.on_terminal}: use --on-terminal isolate"
            )
        start_clock(registry, record)
        record.site, record.attached, site.number = site, True, record.number
        if claimed:
            registry.store.save(record)
        else:
            registry.store.add(record, run.policy)
    except BaseException:
        record.site, record.attached = None, False
        if namespace is not None:
            os.close(namespace)
        raise
    registry.hold(run)
    sandbox = registry.house(run, site, namespace, Stored())
    try:
        open_ledger(registry, run)
        await registry.hooks.prepare(site)
        registry.services.open(sandbox)
        sandbox.sync()
        await registry.hooks.attach(site)
        if site.hook != "run":
            sandbox.reset_flows((socket.IPPROTO_TCP, socket.IPPROTO_UDP))
        if authorization:
            registry.journal.require(run.event("reauthorized", **authorization, **run.policy_fields()))
        registry.journal.require(started_event(run))
    except BaseException as error:
        await abandon(registry, run, claimed)
        if isinstance(error, QuotaFull):
            raise CannotEnforce("the contract names more address ranges than a run may have") from None
        if isinstance(error, OSError):
            raise CannotEnforce(f"cannot enforce: {error}; see `ebpf-egress doctor`") from error
        raise
    record.announced = True
    registry.save(run)
    ending.expire_on_time(registry, run)


async def abandon(registry: Registry, run: Run, claimed: bool) -> None:
    """Undo a start. A grant that it had claimed can be claimed again."""
    if run.sandbox:
        await ending.dismantle(registry, run.sandbox)
    registry.ledger.remove(run.number, run.rules_entered)
    registry.let_go(run)
    run.rules_entered.clear()
    run.sandbox, run.record.site, run.record.attached = None, None, False
    if claimed:
        registry.store.save(run.record)
    else:
        registry.store.remove(run.record)
