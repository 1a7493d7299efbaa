"""The matcher for a rule's `git`: smart HTTP and LFS, for one repository."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from ebpf_egress.policy.capabilities import DOWNLOAD, READ, READING, UPLOAD, WRITE, WRITING
from ebpf_egress.policy.matchers import messages
from ebpf_egress.policy.matchers.git_push import PROBE, PushReader
from ebpf_egress.policy.matchers.messages import UnreadableMessage
from ebpf_egress.policy.request import RequestFacts

_FETCHES = ("fetch", "lfs download", "lfs locks")
_PUSHES = (PROBE, "lfs upload", "lfs verify")
_LFS = "application/vnd.git-lfs+json"
_OBJECT = r"(?:info/lfs|gitlab-lfs)/objects/[0-9a-f]{64}"
# Each row has a request line below the repository, the type of its body, and its operation.
# An operation of None is in the body. The type "" is no body, and None is any.
_ENDPOINTS = [
    (re.compile(f"{method} (/.*?)/(?:{tail})"), kind, operation)
    for method, tail, kind, operation in (
        ("GET", r"info/refs\?service=git-upload-pack", "", "fetch"),
        ("GET", r"info/refs\?service=git-receive-pack", "", PROBE),
        ("POST", "git-upload-pack", "application/x-git-upload-pack-request", "fetch"),
        ("POST", "git-receive-pack", "application/x-git-receive-pack-request", None),
        ("POST", "info/lfs/objects/batch", _LFS, None),
        ("GET", _OBJECT + r"(?:/[\w-]{1,512})?", "", "lfs download"),
        ("PUT", _OBJECT + "(?:/[0-9]{1,18})?", None, "lfs upload"),
        ("POST", "info/lfs/(?:objects/|locks/)?verify", _LFS, "lfs verify"),
        (
            "GET",
            r"info/lfs/locks(?:\?(?:(?:path|id|cursor|limit|refspec)=[\w%.+~-]*(?:&|$))+)?",
            "",
            "lfs locks",
        ),
    )
]


@dataclass(frozen=True)
class GitAccess:
    """Permits fetching, and pushing to the refs that match `push` with the options that match `options`."""

    push: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    key: ClassVar[str] = "git"

    def __str__(self) -> str:
        options = f" with options {', '.join(self.options)}" if self.options else ""
        return f"git push to {', '.join(self.push)}{options}" if self.push else "git fetch"

    @property
    def methods(self) -> frozenset[str]:
        return frozenset({"GET", "POST", "PUT"} if self.push else {"GET", "POST"})

    @property
    def capabilities(self) -> frozenset[str]:
        return READING | {UPLOAD} if self.push else READING

    @property
    def http_capabilities(self) -> frozenset[str]:
        return READING | WRITING if self.push else frozenset({READ, WRITE, DOWNLOAD})

    def tail_length(self, request: RequestFacts) -> int | None:
        found = _endpoint(request)
        return None if found is None else (request.path or "").count("/") - found[0].count("/")

    def in_head(self, request: RequestFacts) -> tuple[str, ...] | None:
        found = _endpoint(request)
        return (found[1],) if found and found[1] else None

    def read(self, request: RequestFacts, body: bytes) -> tuple[str, ...]:
        if is_push(request):
            if operations := PushReader().feed(body):
                return operations
            raise UnreadableMessage("the push ends among its commands")
        operation = messages.members(messages.parse_utf8_json(body), ("operation",)).get("operation")
        if operation not in ("download", "upload"):
            raise UnreadableMessage("an LFS batch is a download or an upload")
        return (f"lfs {operation}",)

    def need(self, operation: str) -> str | None:
        if operation in _FETCHES:
            return READ
        verb, _, name = operation.partition(" ")
        patterns = {"push": self.push, "push-option": self.options}.get(verb, ())
        is_allowed = self.push if operation in _PUSHES else messages.matches(patterns, name)
        return UPLOAD if is_allowed else None

    def covers(self, other: object) -> bool:
        return (
            isinstance(other, GitAccess)
            and messages.all_match(self.push, other.push)
            and messages.all_match(self.options, other.options)
        )

    def fitted_to(self, operations: Collection[str]) -> "GitAccess | None":
        """Keep a pattern that was used, rather than its refs, since each task has a branch of its own."""
        if not any(name in _FETCHES + _PUSHES or name.startswith("push ") for name in operations):
            return None
        refs, options = (messages.arguments(operations, verb) for verb in ("push", "push-option"))
        push = {next((own for own in self.push if messages.matches([own], ref)), ref) for ref in refs}
        return GitAccess(tuple(sorted(push)), options if push else ())


def is_push(request: RequestFacts) -> bool:
    return request.method == "POST" and (request.path or "").endswith("/git-receive-pack")


def repository_of(path: str) -> str | None:
    """Return the repository's part of a path that git or git-lfs would ask for."""
    found = re.match(r"(/.*?)/(info/refs$|git-(upload|receive)-pack$|info/lfs/|gitlab-lfs/objects/)", path)
    return found[1] if found else None


def _endpoint(request: RequestFacts) -> tuple[str, str | None] | None:
    """Return the repository's path and the operation, if this is a request of git's or git-lfs's."""
    line = f"{request.method} {request.path}" + (f"?{request.query}" if request.query else "")
    for pattern, kind, operation in _ENDPOINTS if len(line) <= messages.MAX_NAME else ():
        if (found := pattern.fullmatch(line)) and "?" not in found[1]:
            fits = kind is None or (messages.has_type(request, [kind]) if kind else not request.has_body)
            return (found[1], operation) if fits else None
    return None
