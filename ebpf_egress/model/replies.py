"""The daemon's answers to the control calls that give something other than a status."""

from typing import TypedDict


class TrustReply(TypedDict):
    """What makes a sandbox's clients trust the node's CA."""

    env: dict[str, str]  # in a value, {dir} stands for the folder in which the sandbox sees `files`
    files: dict[str, str]
    mounts: list[tuple[str, str]]


class LaunchReply(TrustReply):
    """All that `run` needs to start its command."""

    id: str
    cgroup: str
    hide: list[str]  # the paths that the command must not see
    seccomp: str  # the compiled filter, in hex


class UninstallReply(TypedDict):
    revoked: list[str]
    detached: list[str]
    pid: int
