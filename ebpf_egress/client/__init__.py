"""Offers the operations of the `ebpf-egress` command to orchestrators.

Each needs root or the node's `control_group`, and takes `config`, the path of a node's settings file. A
*status* is the dictionary that `ebpf-egress status --json` prints for one run. Failures raise EgressError.
"""

from __future__ import annotations

import os

from ebpf_egress.client import calls as _calls
from ebpf_egress.client import inside as _inside
from ebpf_egress.errors import CannotEnforce, DaemonDown, EgressError, InvalidInput, UnknownRun

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Unpack

    from ebpf_egress.client.command import Stream
    from ebpf_egress.model.audit_record import AuditRecord
    from ebpf_egress.model.flags import PolicyArguments, PolicyFlags
    from ebpf_egress.model.reconciliation import Reconciliation
    from ebpf_egress.model.status import (
        CommandResult,
        Labels,
        NodeStatus,
        PendingDenial,
        RunStatus,
        WidenedStatus,
    )

    _Path = str | os.PathLike[str]
    _Limit = str | int | float | None

__all__ = [
    "CannotEnforce",
    "DaemonDown",
    "EgressError",
    "InvalidInput",
    "UnknownRun",
    "approve",
    "attach",
    "detach",
    "events",
    "finish",
    "narrow",
    "open",
    "pending",
    "reauthorize",
    "reconcile",
    "reject",
    "revoke",
    "run",
    "status",
    "wait",
    "widen",
]


def attach(
    *,
    cgroup: _Path | None = None,
    interface: str | None = None,
    container: str | None = None,
    sandbox: Mapping[str, str] | None = None,
    contracts: Sequence[_Path] | _Path = (),
    spec: _Path | None = None,
    allow: Sequence[str] = (),
    id: str | None = None,
    identity: str | None = None,
    task: str | None = None,
    within: str | None = None,
    reach: Sequence[str] = (),
    credentials: Sequence[str] | None = None,
    max_destinations: _Limit = None,
    max_bytes: _Limit = None,
    max_names: _Limit = None,
    window: _Limit = None,
    on_terminal: str | None = None,
    observe: bool = False,
    on_deny: str | None = None,
    hold_for: _Limit = None,
    fail_on_deny: bool = False,
    kill_after: _Limit = None,
    presets: Sequence[str] = (),
    config: str | None = None,
) -> RunStatus:
    """Enforce on one cgroup, interface or container, and give the new run's status.

    `sandbox` labels the run's events. The other arguments are the command's flags.
    """
    if sum(place is not None for place in (cgroup, interface, container)) != 1:
        raise InvalidInput("name one sandbox: a cgroup, an interface or a container")
    folder = None if cgroup is None else os.path.abspath(cgroup) if cgroup else ""
    pid = None
    labels: Labels | None = None if sandbox is None else {**sandbox}
    if container is not None:
        from ebpf_egress.client import containers

        _inside.refuse_inside_sandbox(config)
        found = containers.find(container)
        folder, pid, labels = found.cgroup, found.pid, {**found.sandbox, **(sandbox or {})}
    flags: PolicyFlags = {
        "contracts": _paths(contracts),
        "spec": os.fspath(spec) if spec else None,
        "allow": allow,
        "id": id,
        "identity": identity,
        "task": task,
        "within": within,
        "reach": reach,
        "credentials": credentials,
        "max_destinations": max_destinations,
        "max_bytes": max_bytes,
        "max_names": max_names,
        "window": window,
        "on_terminal": on_terminal,
        "observe": observe,
        "on_deny": on_deny,
        "hold_for": None if hold_for is None else str(hold_for),
        "fail_on_deny": fail_on_deny,
        "kill_after": None if kill_after is None else str(kill_after),
        "presets": presets,
    }
    return _calls.attach(
        flags, cgroup=folder, interface=interface, pid=pid, sandbox=labels, start=True, config=config
    )


def open(*, config: str | None = None, **policy: Unpack[PolicyArguments]) -> RunStatus:
    """Start a run with no command, for others to run `within`, and give its status. `finish` ends it.

    It takes the policy arguments of `attach`.
    """
    return _calls.open_run(_flags(policy), config=config)


def run(
    command: Sequence[_Path],
    *,
    user: str | None = None,
    cwd: _Path | None = None,
    env: Mapping[str, str] | None = None,
    input: bytes | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    capture_output: bool = False,
    config: str | None = None,
    **policy: Unpack[PolicyArguments],
) -> CommandResult:
    """Run a command as `ebpf-egress run` does, and give the run's last status once the command has ended.

    It needs root, and takes the policy arguments of `attach`. The others are as for `subprocess.run`, and the
    result also has its `returncode`, `stdout` and `stderr`. A command that is refused raises EgressError.
    """
    from subprocess import PIPE

    from ebpf_egress.client.command import run_command

    if isinstance(command, str) or not command:
        raise InvalidInput('give the command as a list of words, such as ["make", "test"]')
    _inside.refuse_inside_sandbox(config)
    variables = dict(os.environ if env is None else env)
    if settings := config or os.environ.get("EBPF_EGRESS_CONFIG"):
        variables["EBPF_EGRESS_CONFIG"] = os.path.abspath(settings)
    streams = (stdin, PIPE, PIPE) if capture_output else (stdin, stdout, stderr)
    folder = None if cwd is None else os.fspath(cwd)
    return run_command(_paths(command), _flags(policy), user, folder, variables, input, streams)


def wait(run: str, timeout: float | None = None, *, config: str | None = None) -> RunStatus:
    """Give the run's status once it has ended, or after `timeout` seconds with its state still `active`."""
    return _calls.wait(run, timeout=timeout, config=config)


def finish(run: str, *, config: str | None = None) -> RunStatus:
    """End a run as completed. Its sandbox stays closed until it is gone or detached."""
    return _calls.finish(run, start=True, config=config)


def revoke(
    run: str, *, by: str | None = None, ticket: str | None = None, config: str | None = None
) -> RunStatus:
    """End a run as revoked. `by` and `ticket` go on record."""
    return _calls.revoke(run, by=by, ticket=ticket, config=config)


def detach(run: str, *, config: str | None = None) -> RunStatus:
    """Stop enforcing on the sandbox of a run that has ended."""
    return _calls.detach(run, config=config)


def narrow(run: str, drop: Sequence[str], *, config: str | None = None) -> RunStatus:
    """Drop each CLASS_OR_RULE[:CAPABILITY], for good. Open flows have been cut when this returns."""
    return _calls.narrow(run, [drop] if isinstance(drop, str) else drop, config=config)


def widen(
    run: str,
    *,
    by: str,
    ticket: str,
    allow: Sequence[str] = (),
    contracts: Sequence[_Path] | _Path = (),
    duration: _Limit = None,
    config: str | None = None,
) -> WidenedStatus:
    """Add reach, but no budget, for `duration` or else the rest of the run."""
    flags: PolicyFlags = {"allow": allow, "contracts": _paths(contracts)}
    lasts = None if duration is None else str(duration)
    return _calls.widen(run, flags, by=by, ticket=ticket, duration=lasts, config=config)


def reauthorize(
    run: str,
    *,
    by: str,
    ticket: str,
    id: str | None = None,
    max_destinations: _Limit = None,
    max_bytes: _Limit = None,
    max_names: _Limit = None,
    window: _Limit = None,
    now: bool = False,
    discard: bool = False,
    config: str | None = None,
) -> RunStatus:
    """Open a new run, with a fresh budget, after one that has ended, and give the new run's status.

    With `now`, an active run is superseded. With `discard`, the send that met the limit is reset.
    """
    flags: PolicyFlags = {
        "id": id,
        "max_destinations": max_destinations,
        "max_bytes": max_bytes,
        "max_names": max_names,
        "window": window,
    }
    return _calls.reauthorize(
        run, flags, by=by, ticket=ticket, now=now, discard=discard, start=True, config=config
    )


def pending(run: str | None = None, *, config: str | None = None) -> list[PendingDenial]:
    """List the denials that are held, of one run or of all. With no daemon, none is."""
    try:
        return _calls.pending(run, config=config)
    except DaemonDown:
        return []


def approve(
    id: str, *, by: str, ticket: str, once: bool = False, duration: _Limit = None, config: str | None = None
) -> WidenedStatus:
    """Widen a run by the narrowest rule for one of its denials: once, for `duration`, or until its end."""
    lasts = None if duration is None else str(duration)
    return _calls.approve(id, by=by, ticket=ticket, once=once, duration=lasts, config=config)


def reject(id: str, *, by: str, ticket: str | None = None, config: str | None = None) -> RunStatus:
    """Refuse a held denial now."""
    return _calls.reject(id, by=by, ticket=ticket, config=config)


def reconcile(run: str, *, config: str | None = None) -> Reconciliation:
    """Compare what a run did with what it declared. `ok` is false if there are `findings`."""
    return _calls.reconcile(run, start=True, config=config)


def status(run: str | None = None, all: bool = False, *, config: str | None = None) -> NodeStatus:
    """Give the node's health and its runs: one in detail, the open ones, or with `all` the ended too."""
    try:
        return _calls.node_status(run, all, config=config)
    except DaemonDown:
        from ebpf_egress.client.offline import node_status

        return node_status(config, run, all)


def events(
    *,
    run: str | None = None,
    agent: str | None = None,
    decision: str | None = None,
    event: str | None = None,
    since: str | float | None = None,
    until: str | float | None = None,
    after_seq: int | None = None,
    host: str | None = None,
    class_: str | None = None,
    rule: str | None = None,
    reason: str | None = None,
    follow: bool = False,
    config: str | None = None,
) -> Iterator[AuditRecord]:
    """Yield the audit events that match, in order and as they are stored. With `follow` it does not end."""
    from ebpf_egress.audit.log import query
    from ebpf_egress.config import settings

    _inside.refuse_inside_sandbox(config)
    return query.records(
        settings.load(config).audit_dir,
        run=run,
        agent=agent,
        decision=decision,
        event=event,
        since=since,
        until=until,
        after_seq=after_seq,
        host=host,
        class_=class_,
        rule=rule,
        reason=reason,
        follow=follow,
    )


def _paths(paths: Sequence[_Path] | _Path) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def _flags(policy: PolicyArguments) -> PolicyFlags:
    from ebpf_egress.model.flags import PolicyArguments

    if unknown := policy.keys() - PolicyArguments.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    flags: dict[str, object] = {**policy, "contracts": _paths(policy.get("contracts", ()))}
    for key in ("spec", "hold_for", "kill_after"):
        flags[key] = None if flags.get(key) is None else str(flags[key])
    return flags  # type: ignore[return-value]
