"""Presents a credential in a request's query or path."""

import re
from collections.abc import Callable
from urllib.parse import quote_from_bytes, unquote_to_bytes

from msgspec import Struct

from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.policy.credentials import PathSlot

_PARAMETER = re.compile(rb"[&;]([^&;=]*)[^&;]*")  # Some servers split a query at ";" too.


class QueryInjector(Struct, frozen=True, gc=False):
    """Sends the secret as the last parameter, in place of any of that name that the agent sent."""

    name: bytes

    def inject(self, request: RequestHead, secret: bytes) -> None:
        path, _, query = request.target.partition(b"?")
        kept = without_parameters(query, self.name.lower().__eq__)
        ours = self.name + b"=" + quote_from_bytes(secret, "").encode()
        request.target = path + b"?" + (kept + b"&" + ours if kept else ours)


class PathInjector(Struct, frozen=True, gc=False):
    """Replaces one whole segment. The secret may have slashes, as a chat webhook's does."""

    slot: PathSlot

    def inject(self, request: RequestHead, secret: bytes) -> None:
        path, mark, query = request.target.partition(b"?")
        segments = path.split(b"/")
        position, before, after = self.slot
        segments[position + 1] = f"{before}{quote_from_bytes(secret, '/:@=')}{after}".encode()
        request.target = b"/".join(segments) + mark + query


def without_parameters(query: bytes, unwanted: Callable[[bytes], bool]) -> bytes:
    """Leave the other parameters byte for byte. `unwanted` is given each name, decoded and in lower case."""
    return _PARAMETER.sub(
        lambda match: b"" if unwanted(unquote_to_bytes(match[1]).strip().lower()) else match[0], b"&" + query
    )[1:]
