"""Defines the daemon's answers to the control calls that give something other than a status."""

from typing import NotRequired, TypedDict


class TrustReply(TypedDict):
    """These variables, files and mounts make a sandbox's clients trust the node's CA."""

    env: dict[str, str]  # In a value, {dir} stands for the folder in which the sandbox sees `files`.
    files: dict[str, str]
    mounts: list[tuple[str, str]]


class LaunchReply(TrustReply):
    """This is all that `run` needs to start its command."""

    id: str
    cgroup: str
    hide: list[str]  # The command must not see these paths.
    seccomp: str  # This is the compiled filter, in hex.
    # A daemon of the first release leaves these out.
    behind_proxy: NotRequired[bool]
    warnings: NotRequired[list[str]]


class NetworkReply(TypedDict):
    """This describes the links that lead out of a process's network namespace."""

    links: list[str]
    run: str | None  # This run is in force on them all.
    switch: str | None  # They are ports of this bridge or switch, for which the node does not route.
    tcx: bool  # Otherwise our programs are clsact filters.


class UninstallReply(TypedDict):
    revoked: list[str]
    detached: list[str]
    pid: int
