"""The facts about one request that a verdict rests on."""

from collections.abc import Sequence
from typing import NamedTuple

from ebpf_egress.policy.credentials import Presented


class Request(NamedTuple):
    scheme: str  # https, http, tcp or udp
    host: str  # from names.normal_host
    port: int
    method: str | None = None  # None for opaque traffic
    path: str | None = None  # as sent, without the query
    query: str = ""
    capabilities: frozenset[str] = frozenset()  # if empty, those that the other facts imply
    body_size: int | None = 0  # None for a body whose length is not yet known
    content_type: str | None = None
    headers: Sequence[tuple[str, str]] = ()  # lower-case names
    credentials: Sequence[Presented] = ()

    @property
    def has_body(self) -> bool:
        return self.body_size != 0
