"""Defines the calls of the control protocol, as the daemon reads them.

On the socket, a call is one line: `{"v": 1, "op": TAG, "args": {FIELDS}, "files": {...}, "call_id": ...}`.
Commands write it without these types, since importing msgspec would take a third of `run -- true`.
"""

from msgspec import Struct

from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.status import Labels
from ebpf_egress.model.tasks import ClusterTask


class Call(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="op"):
    """Each call is a subclass of this, tagged with the name of its operation."""


class LaunchCall(Call, frozen=True, tag="launch"):
    flags: PolicyFlags


class OpenCall(Call, frozen=True, tag="open"):
    """This starts a run that has no sandbox, for others to run within."""

    flags: PolicyFlags


class RemoteAuthorization(Struct, frozen=True):
    """A person has reauthorized a run elsewhere, such as on a Kubernetes object."""

    by: str | None = None
    ticket: str | None = None
    parent: str | None = None
    budget: PolicyFlags | None = None


class AttachCall(Call, frozen=True, tag="attach"):
    """The sandbox is named by its cgroup, its interface or one of its processes, and `sandbox` labels it.

    `reauthorize_command` is what a notification tells a person to type, with {run} for the run's id.
    """

    flags: PolicyFlags
    cgroup: str | None = None
    interface: str | None = None
    pid: int | None = None
    processes: str | None = None  # Beside an interface, this names a cgroup to kill or freeze.
    sandbox: Labels | None = None
    reauthorize_command: str | None = None
    authorization: RemoteAuthorization | None = None
    cluster_task: ClusterTask | None = None
    approve_command: str | None = None  # It is as `reauthorize_command`, with {id} for the denial's.
    hosts: str = ""  # These lines are in the sandbox's own hosts file, which we may have no way to read.
    network_of: int | None = None  # The sandbox is the links out of this process's network namespace.


class NetworkCall(Call, frozen=True, tag="network"):
    """This asks what an `attach` with `network_of` would find."""

    pid: int


class TrustCall(Call, frozen=True, tag="trust"):
    within: str | None = None  # The sandbox will be a child of this run, so it needs that one's placeholders.


class StatusCall(Call, frozen=True, tag="status"):
    run: str | None = None
    all: bool = False


class ExamineCall(Call, frozen=True, tag="examine"):
    """`doctor` asks for the node's health, with the upstream DNS servers probed first."""


class HealthCall(Call, frozen=True, tag="health"):
    """This asks for the node's health, and for none of its runs."""


class KubernetesReportCall(Call, frozen=True, tag="kubernetes_report"):
    """The Kubernetes agent says what keeps it from starting pods' runs, if anything does."""

    problems: list[str]


class WaitCall(Call, frozen=True, tag="wait"):
    run: str
    follow: bool = False
    timeout: float | None = None


class FinishCall(Call, frozen=True, tag="finish"):
    run: str
    exit_status: int | None = None
    follow: bool = False
    hurry: bool = False  # The caller was told to stop, so a slow link is not waited for.


class RevokeCall(Call, frozen=True, tag="revoke"):
    run: str
    by: str | None = None
    ticket: str | None = None


class DetachCall(Call, frozen=True, tag="detach"):
    run: str


class NarrowCall(Call, frozen=True, tag="narrow"):
    run: str
    drop: list[str]


class WidenCall(Call, frozen=True, tag="widen"):
    run: str
    flags: PolicyFlags
    by: str
    ticket: str
    duration: str | None = None


class ReauthorizeCall(Call, frozen=True, tag="reauthorize"):
    run: str
    by: str
    ticket: str
    flags: PolicyFlags
    now: bool = False
    discard: bool = False


class PendingCall(Call, frozen=True, tag="pending"):
    run: str | None = None


class ApproveCall(Call, frozen=True, tag="approve"):
    id: str
    by: str
    ticket: str
    once: bool = False
    duration: str | None = None


class RejectCall(Call, frozen=True, tag="reject"):
    id: str
    by: str
    ticket: str | None = None


class ReconcileCall(Call, frozen=True, tag="reconcile"):
    run: str


class AlertCall(Call, frozen=True, tag="alert"):
    kind: str
    message: str


class HandoverCall(Call, frozen=True, tag="give_way"):
    """A daemon that was started by hand asks an autostarted one to exit."""


class UninstallCall(Call, frozen=True, tag="uninstall"):
    force: bool = False


AnyCall = (
    LaunchCall
    | OpenCall
    | AttachCall
    | NetworkCall
    | TrustCall
    | StatusCall
    | ExamineCall
    | HealthCall
    | KubernetesReportCall
    | WaitCall
    | FinishCall
    | RevokeCall
    | DetachCall
    | NarrowCall
    | WidenCall
    | ReauthorizeCall
    | PendingCall
    | ApproveCall
    | RejectCall
    | ReconcileCall
    | AlertCall
    | HandoverCall
    | UninstallCall
)
