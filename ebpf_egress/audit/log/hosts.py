"""Says which destinations a question is about, and under which keys the index files a host."""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from ebpf_egress.errors import InvalidInput
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.destinations import DEFAULT_PORTS, SCHEMES, parse_port

# A record is filed under this if it may be about any host, or names more hosts than this.
ANYWHERE = "to:"
_MOST_KEYS = 256
_HOST_PORT = re.compile(r"(?P<host>\[[^\]]*\](?:/[0-9]+)?|[^:]*):(?P<port>[^:]*)")


class WantedDestination(NamedTuple):
    """The host is a name, a wildcard, an address or a CIDR. A part that is None matches anything."""

    host: str
    port: int | None = None
    scheme: str | None = None
    path: paths.Segments | None = None

    @classmethod
    def parse(cls, text: str) -> "WantedDestination":
        try:
            return cls._parse(text.strip())
        except ValueError as error:
            raise InvalidInput(f'"{text}": {error}; give a host, a wildcard, host:port or a URL') from None

    @classmethod
    def _parse(cls, text: str) -> "WantedDestination":
        with contextlib.suppress(ValueError):
            return cls(names.normal_pattern(text))
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.scheme and parts.scheme not in SCHEMES:
            raise ValueError(f"the scheme is one of {', '.join(SCHEMES)}")
        host, port = parts.netloc.rpartition("@")[2], DEFAULT_PORTS.get(parts.scheme)
        if match := _HOST_PORT.fullmatch(host):
            host, port = match["host"], parse_port(match["port"])
        path = paths.resolve(paths.split(parts.path)) or None
        return cls(names.normal_pattern(host), port, parts.scheme or None, path)

    @property
    def is_address(self) -> bool:
        return names.is_address(self.host)

    def matches(self, host: str | None, ip: str | None, port: int | None) -> bool:
        """A lookup has no port, and is about every port of its name."""
        if port and self.port and port != self.port:
            return False
        if host == self.host:
            return True
        if not self.is_address:
            return self.host == names.ANY_HOST or bool(
                host and not names.is_address(host) and names.covers(self.host, host)
            )
        with contextlib.suppress(ValueError):  # A name that was denied may only look like an address.
            return any(found and names.covers(self.host, found) for found in (ip, host))
        return False

    def matches_path(self, path: str | None) -> bool:
        """Origins differ in how they read a path, so one that may be meant is a match."""
        if self.path is None or path is None:
            return True
        sent = paths.split(path.lower())
        wanted = tuple(segment.lower() for segment in self.path)
        plain = paths.resolve(sent)
        starts = len(plain) >= len(wanted) and all(a in ("*", b) for a, b in zip(wanted, plain, strict=False))
        return starts or not paths.stays_within(sent, plain[:1])


def host_of(destination: str) -> str:
    """Give the host pattern of a stored rule's destination. That takes far less time than parsing it."""
    host = destination.partition("://")[2]
    return "::" if host.startswith("[") else host.partition("/")[0].partition(":")[0]


def keys_of(patterns: Iterable[str]) -> set[str]:
    """Give the keys for a record that names these hosts or patterns."""
    keys = set(map(_key, patterns))
    return keys if len(keys) <= _MOST_KEYS else {ANYWHERE}


def keys_for(pattern: str) -> tuple[list[str], str | None]:
    """Give the keys, and any start of further keys, under which all that may match a pattern is filed."""
    key = _key(pattern)
    parents = [key[: cut.end()] for cut in re.finditer(r"\.", key)]
    return [ANYWHERE, *parents], key if "*" in pattern or names.is_address(pattern) else None


def _key(pattern: str) -> str:
    """Give the labels after the last wildcard, reversed. Any name could have any address."""
    if names.is_address(pattern):
        return ANYWHERE
    labels = pattern.rpartition("*")[2].split(".")["*" in pattern :]
    return ANYWHERE + "".join(f"{label}." for label in reversed(labels))
