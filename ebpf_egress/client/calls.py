"""Gives each call of the control protocol a typed function. `model/control.py` has the daemon's side.

`config` is the path of the node's settings file. Where a function takes `start`, that starts a daemon if none
is up; without it the call raises DaemonDown. `run` and `status` import this, so it stays light.
"""

from __future__ import annotations

from ebpf_egress.client.transport import call
from ebpf_egress.errors import DaemonDown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ebpf_egress.model.control import RemoteAuthorization
    from ebpf_egress.model.flags import PolicyFlags
    from ebpf_egress.model.reconciliation import Reconciliation
    from ebpf_egress.model.replies import LaunchReply, NetworkReply, TrustReply, UninstallReply
    from ebpf_egress.model.status import (
        Labels,
        NodeHealth,
        NodeStatus,
        PendingDenial,
        RunStatus,
        WidenedStatus,
    )
    from ebpf_egress.model.tasks import ClusterTask


def launch(flags: PolicyFlags) -> LaunchReply:
    """Start a run in a new cgroup, in which the caller then starts its command."""
    reply: LaunchReply = call("launch", start=True, flags=flags)
    return reply


def open_run(flags: PolicyFlags, *, config: str | None = None) -> RunStatus:
    """Start a run that has no sandbox."""
    status: RunStatus = call("open", start=True, config=config, flags=flags)
    return status


def attach(
    flags: PolicyFlags,
    *,
    cgroup: str | None = None,
    interface: str | None = None,
    pid: int | None = None,
    processes: str | None = None,
    sandbox: Labels | None = None,
    reauthorize_command: str | None = None,
    approve_command: str | None = None,
    authorization: RemoteAuthorization | None = None,
    hosts: str | None = None,
    cluster_task: ClusterTask | None = None,
    network_of: int | None = None,
    start: bool = False,
    config: str | None = None,
) -> RunStatus:
    """Start a run on a sandbox that exists. `AttachCall` describes the arguments."""
    status: RunStatus = call(
        "attach",
        start=start,
        config=config,
        flags=flags,
        cgroup=cgroup,
        interface=interface,
        pid=pid,
        processes=processes,
        sandbox=sandbox,
        reauthorize_command=reauthorize_command,
        authorization=authorization and _plain(authorization),
        **_given(
            approve_command=approve_command,
            hosts=hosts,
            cluster_task=cluster_task and _plain_task(cluster_task),
            network_of=network_of,
        ),
    )
    return status


def _given(**arguments: object) -> dict[str, Any]:
    """Leave out what is not used, since an older daemon refuses an argument that it does not know."""
    return {name: value for name, value in arguments.items() if value not in (None, False)}


def _plain(given: RemoteAuthorization) -> dict[str, object]:
    return {"by": given.by, "ticket": given.ticket, "parent": given.parent, "budget": given.budget}


def _plain_task(task: ClusterTask) -> dict[str, object]:
    return {"snapshot": task.snapshot, "continues": task.continues}


def network(pid: int) -> NetworkReply:
    """Describe the links that lead out of a process's network namespace."""
    reply: NetworkReply = call("network", pid=pid)
    return reply


def trust(*, within: str | None = None, config: str | None = None) -> TrustReply:
    """Give the files, variables and mounts that make a sandbox trust the node's CA."""
    reply: TrustReply = call("trust", config=config, **_given(within=within))
    return reply


def node_status(run: str | None = None, all: bool = False, *, config: str | None = None) -> NodeStatus:
    """Ask the daemon for the node's health and its runs."""
    status: NodeStatus = call("status", config=config, run=run, all=all)
    return status


def examine(*, config: str | None = None) -> NodeHealth:
    """Have the daemon probe its upstream DNS servers, and then report its health."""
    health: NodeHealth = call("examine", config=config)
    return health


def health() -> NodeHealth:
    """Ask the daemon for the node's health as it last found it."""
    found: NodeHealth = call("health")
    return found


def report_kubernetes(problems: list[str]) -> None:
    """Tell the daemon what keeps the Kubernetes agent from starting pods' runs, if anything does."""
    call("kubernetes_report", problems=problems)


def run_status(run: str) -> RunStatus:
    """Ask the daemon for one run in detail."""
    return node_status(run)["runs"][0]


def wait(
    run: str, *, timeout: float | None = None, follow: bool = False, config: str | None = None
) -> RunStatus:
    """Wait for a run's end. With `follow`, a run that was reauthorized stands for its last successor."""
    status: RunStatus = call("wait", start=True, config=config, run=run, timeout=timeout, follow=follow)
    return status


def finish(
    run: str,
    *,
    exit_status: int | None = None,
    follow: bool = False,
    start: bool = False,
    config: str | None = None,
) -> RunStatus:
    """End a run as completed. With `follow`, a run that was reauthorized stands for its last successor."""
    status: RunStatus = call(
        "finish", start=start, config=config, run=run, exit_status=exit_status, follow=follow
    )
    return status


def hurry(run: str) -> None:
    """Cut short the draining of a run that is being finished."""
    call("finish", run=run, follow=True, hurry=True)


def revoke(
    run: str, *, by: str | None = None, ticket: str | None = None, config: str | None = None
) -> RunStatus:
    status: RunStatus = call("revoke", start=True, config=config, run=run, **_given(by=by, ticket=ticket))
    return status


def detach(run: str, *, config: str | None = None) -> RunStatus:
    status: RunStatus = call("detach", start=True, config=config, run=run)
    return status


def narrow(run: str, drop: Sequence[str], *, config: str | None = None) -> RunStatus:
    status: RunStatus = call("narrow", start=True, config=config, run=run, drop=drop)
    return status


def widen(
    run: str, flags: PolicyFlags, *, by: str, ticket: str, duration: str | None, config: str | None = None
) -> WidenedStatus:
    status: WidenedStatus = call(
        "widen", start=True, config=config, run=run, flags=flags, by=by, ticket=ticket, duration=duration
    )
    return status


def reauthorize(
    run: str,
    flags: PolicyFlags,
    *,
    by: str,
    ticket: str,
    now: bool = False,
    discard: bool = False,
    start: bool = False,
    config: str | None = None,
) -> RunStatus:
    status: RunStatus = call(
        "reauthorize",
        start=start,
        config=config,
        run=run,
        by=by,
        ticket=ticket,
        flags=flags,
        **_given(now=now, discard=discard),
    )
    return status


def pending(run: str | None = None, *, config: str | None = None) -> list[PendingDenial]:
    held: list[PendingDenial] = call("pending", config=config, run=run)
    return held


def approve(
    id: str, *, by: str, ticket: str, once: bool, duration: str | None, config: str | None = None
) -> WidenedStatus:
    status: WidenedStatus = call(
        "approve", start=True, config=config, id=id, by=by, ticket=ticket, once=once, duration=duration
    )
    return status


def reject(id: str, *, by: str, ticket: str | None, config: str | None = None) -> RunStatus:
    status: RunStatus = call("reject", start=True, config=config, id=id, by=by, ticket=ticket)
    return status


def reconcile(run: str, *, start: bool = False, config: str | None = None) -> Reconciliation:
    result: Reconciliation = call("reconcile", start=start, config=config, run=run)
    return result


def alert(kind: str, message: str) -> None:
    """Have the daemon log an alert, and send it to the node's notification targets."""
    call("alert", kind=kind, message=message)


def request_handover(config: str | None) -> None:
    """Ask an autostarted daemon to exit, if one is up. One that was started by hand raises CannotEnforce."""
    try:
        call("give_way", config=config)
    except DaemonDown:
        return


def uninstall(force: bool, *, config: str | None = None) -> UninstallReply:
    """Have the daemon detach from every sandbox and exit. Only with `force` does it revoke active runs."""
    reply: UninstallReply = call("uninstall", start=True, config=config, force=force)
    return reply
