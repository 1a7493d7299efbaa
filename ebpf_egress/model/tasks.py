"""What a task has used, in the form in which it outlasts its ledger: on disk, and between nodes."""

from msgspec import Struct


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
