"""Presents a credential in a request header."""

import base64
from collections.abc import Sequence

from msgspec import Struct

from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.policy.credentials import Presented


class HeaderInjector(Struct, frozen=True, gc=False):
    """Sends the secret after a prefix, as in `Authorization: Bearer SECRET`."""

    header: str
    prefix: str

    def inject(self, request: RequestHead, secret: bytes) -> None:
        _replace_header(request, self.header.encode(), self.prefix.encode() + secret)


class BasicInjector(Struct, frozen=True, gc=False):
    """Sends the secret as the password of HTTP Basic authentication."""

    header: str
    user: str

    def inject(self, request: RequestHead, secret: bytes) -> None:
        token = base64.b64encode(self.user.encode() + b":" + secret)
        _replace_header(request, self.header.encode(), b"Basic " + token)


def without_placeholders(request: RequestHead, presented: Sequence[Presented]) -> RequestHead:
    """Return the request without the credential headers that hold our placeholder."""
    names = frozenset(each.header.replace("_", "-").encode() for each in presented if each.is_placeholder)
    if names:
        request = request.copy()
        remove_headers(request, names)
    return request


def remove_headers(request: RequestHead, names: frozenset[bytes]) -> None:
    """CGI-style servers read X_Api_Key as X-Api-Key, so `names` are in lower case and have no "_"."""
    request.headers = [each for each in request.headers if each[0].lower().replace(b"_", b"-") not in names]


def _replace_header(request: RequestHead, name: bytes, value: bytes) -> None:
    remove_headers(request, frozenset((name.lower().replace(b"_", b"-"),)))
    request.headers.append((name, value))
