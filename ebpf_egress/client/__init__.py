"""The operations of the `ebpf-egress` command, for orchestrators.

Each needs root or the node's `control_group`, and takes `config`, the path of a node's settings file. A
*status* is the dictionary that `ebpf-egress status --json` prints for one run. Failures raise EgressError.
"""

from __future__ import annotations

import os

from ebpf_egress.client.transport import call as _call
from ebpf_egress.errors import CannotEnforce, DaemonDown, EgressError, InvalidInput, UnknownRun

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any

    _Json = dict[str, Any]
    _Path = str | os.PathLike[str]
    _Limit = str | int | float | None

__all__ = [
    "CannotEnforce",
    "DaemonDown",
    "EgressError",
    "InvalidInput",
    "UnknownRun",
    "attach",
    "detach",
    "events",
    "finish",
    "narrow",
    "reauthorize",
    "reconcile",
    "revoke",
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
    reach: Sequence[str] = (),
    credentials: Sequence[str] | None = None,
    max_destinations: _Limit = None,
    max_bytes: _Limit = None,
    window: _Limit = None,
    on_terminal: str | None = None,
    observe: bool = False,
    config: str | None = None,
) -> _Json:
    """Enforce on one cgroup, interface or container, and give the new run's status.

    `sandbox` labels the run's events. The other arguments are the command's flags.
    """
    if sum(place is not None for place in (cgroup, interface, container)) != 1:
        raise InvalidInput("name one sandbox: a cgroup, an interface or a container")
    place: _Json = {"cgroup": cgroup and os.path.abspath(cgroup), "interface": interface, "sandbox": sandbox}
    if container is not None:
        from ebpf_egress.client import containers

        found = containers.find(container)
        place = {"cgroup": found.cgroup, "pid": found.pid, "sandbox": {**found.sandbox, **(sandbox or {})}}
    flags = {
        "contracts": _paths(contracts),
        "spec": spec and os.fspath(spec),
        "allow": allow,
        "id": id,
        "identity": identity,
        "task": task,
        "reach": reach,
        "credentials": credentials,
        "max_destinations": max_destinations,
        "max_bytes": max_bytes,
        "window": window,
        "on_terminal": on_terminal,
        "observe": observe,
    }
    return _ask("attach", config, flags=flags, **place)


def wait(run: str, timeout: float | None = None, *, config: str | None = None) -> _Json:
    """The run's status once it has ended, or after `timeout` seconds, when its state is still `active`."""
    return _ask("wait", config, run=run, timeout=timeout)


def finish(run: str, *, config: str | None = None) -> _Json:
    """End a run as completed. Its sandbox stays closed until it is gone or detached."""
    return _ask("finish", config, run=run)


def revoke(run: str, *, config: str | None = None) -> _Json:
    """End a run as revoked."""
    return _ask("revoke", config, run=run)


def detach(run: str, *, config: str | None = None) -> _Json:
    """Stop enforcing on the sandbox of a run that has ended."""
    return _ask("detach", config, run=run)


def narrow(run: str, drop: Sequence[str], *, config: str | None = None) -> _Json:
    """Drop each CLASS_OR_RULE[:CAPABILITY], for good. Open flows have been cut when this returns."""
    return _ask("narrow", config, run=run, drop=[drop] if isinstance(drop, str) else drop)


def widen(
    run: str,
    *,
    by: str,
    ticket: str,
    allow: Sequence[str] = (),
    contracts: Sequence[_Path] | _Path = (),
    duration: _Limit = None,
    config: str | None = None,
) -> _Json:
    """Add reach, but no budget, for `duration` or else the rest of the run."""
    flags = {"allow": allow, "contracts": _paths(contracts)}
    lasts = None if duration is None else str(duration)
    return _ask("widen", config, run=run, flags=flags, by=by, ticket=ticket, duration=lasts)


def reauthorize(
    run: str,
    *,
    by: str,
    ticket: str,
    id: str | None = None,
    max_destinations: _Limit = None,
    max_bytes: _Limit = None,
    window: _Limit = None,
    config: str | None = None,
) -> _Json:
    """Open a new run, with a fresh budget, after one that has ended. Gives the new run's status."""
    flags = {"id": id, "max_destinations": max_destinations, "max_bytes": max_bytes, "window": window}
    return _ask("reauthorize", config, run=run, by=by, ticket=ticket, flags=flags)


def reconcile(run: str, *, config: str | None = None) -> _Json:
    """Compare what a run did with what it declared. `ok` is false if there are `findings`."""
    return _ask("reconcile", config, run=run)


def status(run: str | None = None, all: bool = False, *, config: str | None = None) -> _Json:
    """`{"node": ..., "runs": [...]}`: one run in detail, the open ones, or with `all` the ended ones too."""
    try:
        answer: _Json = _call("status", config=config, run=run, all=all)
    except DaemonDown:
        from ebpf_egress.client.offline import node_status

        return node_status(config, run, all)
    return answer


def events(
    *,
    run: str | None = None,
    agent: str | None = None,
    decision: str | None = None,
    event: str | None = None,
    since: str | float | None = None,
    after_seq: int | None = None,
    host: str | None = None,
    class_: str | None = None,
    rule: str | None = None,
    reason: str | None = None,
    follow: bool = False,
    config: str | None = None,
) -> Iterator[_Json]:
    """The audit events that match, in order. With `follow` it does not end."""
    from ebpf_egress.audit.log import query
    from ebpf_egress.config import settings

    return query.events(
        settings.load(config).audit_dir,
        run=run,
        agent=agent,
        decision=decision,
        event=event,
        since=since,
        after_seq=after_seq,
        host=host,
        class_=class_,
        rule=rule,
        reason=reason,
        follow=follow,
    )


def _paths(paths: Sequence[_Path] | _Path) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def _ask(op: str, config: str | None, **args: Any) -> _Json:
    answer: _Json = _call(op, start=True, config=config, **args)
    return answer
