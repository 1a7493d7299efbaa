"""The flags that choose a run's policy, as the command, the client and the annotations all state them."""

from collections.abc import Sequence
from os import PathLike
from typing import TypedDict

# A limit as it was typed, such as "10MiB" or "unlimited", or as a number.
StatedLimit = str | int | float | None
_File = str | PathLike[str]


class PolicyFlags(TypedDict, total=False):
    """A flag that is absent or None was not given."""

    contracts: Sequence[str] | None
    spec: str | None
    presets: Sequence[str] | None
    allow: Sequence[str] | None
    reach: Sequence[str] | None
    credentials: Sequence[str] | None
    identity: str | None
    max_destinations: StatedLimit
    max_bytes: StatedLimit
    max_names: StatedLimit
    window: StatedLimit
    id: str | None
    task: str | None
    within: str | None
    on_terminal: str | None
    observe: bool | None
    on_deny: str | None
    hold_for: str | None
    fail_on_deny: bool | None
    kill_after: str | None


class PolicyArguments(TypedDict, total=False):
    """These are the same flags as `ebpf_egress.client` takes them."""

    contracts: Sequence[_File] | _File
    spec: _File | None
    allow: Sequence[str]
    id: str | None
    identity: str | None
    task: str | None
    within: str | None
    reach: Sequence[str]
    credentials: Sequence[str] | None
    max_destinations: StatedLimit
    max_bytes: StatedLimit
    max_names: StatedLimit
    window: StatedLimit
    on_terminal: str | None
    observe: bool
    on_deny: str | None
    hold_for: StatedLimit
    fail_on_deny: bool
    kill_after: StatedLimit
