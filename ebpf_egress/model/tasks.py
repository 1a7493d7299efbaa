"""What a task has used, in the form in which it outlasts its ledger: on disk, and between nodes."""

from msgspec import Struct

from ebpf_egress.model.status import State
from ebpf_egress.model.stored_policy import StoredBudget, StoredPolicy


class TaskContact(Struct, frozen=True, array_like=True):
    """A task has reached this destination, or with port 0 looked up this name. It does not count again."""

    host: str | None
    ip: str | None
    port: int
    class_: str | None = None  # With this, it counted for that class's share.


class ShareSpent(Struct, frozen=True, omit_defaults=True):
    bytes_out: int = 0
    destinations: int = 0
    requests: int = 0
    separate_bytes: int = 0


class TaskUse(Struct, frozen=True, omit_defaults=True):
    started_at: float | None = None  # Its window began at this Unix time.
    used: dict[str, int] = {}  # This has each dimension but the window, by name.
    contacts: tuple[TaskContact, ...] = ()
    classes: dict[str, ShareSpent] = {}
    rules: dict[str, ShareSpent] = {}


class TaskSnapshot(Struct, frozen=True):
    """This is a task's budget as a run on Kubernetes left it.

    The latest has the highest `turn`, and then `at`.
    """

    turn: int  # This counts the times that a node has taken the task over.
    at: float
    policy: StoredPolicy
    first_asked: StoredBudget | None
    use: TaskUse
    state: State
    reason: str | None
    drops: list[str]

    def is_held(self, now: float) -> bool:
        started, window = self.use.started_at, self.policy.budget.window
        return self.state != "active" or (
            started is not None and window is not None and now >= started + window
        )


class ClusterTask(Struct, frozen=True):
    """The cluster keeps this run's task, and says what it starts from."""

    snapshot: str | None = None  # This is a TaskSnapshot as JSON. The task's first run has none.
    continues: bool = (
        False  # The task has an unfinished run on this node, so the node's own count is the latest.
    )
