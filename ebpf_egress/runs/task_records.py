"""What is stored of a task that has a budget."""

from typing import NamedTuple

from msgspec import Struct

from ebpf_egress.model.stored_policy import StoredBudget, StoredPolicy
from ebpf_egress.model.tasks import TaskUse
from ebpf_egress.runs.lifecycle import End


class TaskKey(NamedTuple):
    """A budget belongs to these three together. No identity is the empty text."""

    agent: str
    identity: str
    task: str


class TaskRecord(Struct):
    """Each reauthorization of a task makes a new record, with a new number."""

    key: TaskKey
    policy: StoredPolicy | None  # It has only limits and shares, and is None if the record was damaged.
    first_asked: StoredBudget | None  # what the task's very first run asked for
    number: int = 0  # that of its ledger
    in_kernel: bool = False  # Its ledger may have counted more than `use`.
    use: TaskUse = TaskUse()
    end: End | None = None
    # how often a node has taken it over, if a cluster keeps it
    turn: int = 0
    # These runs have no sandbox, and ended with it.
    cut_short: list[str] = []
