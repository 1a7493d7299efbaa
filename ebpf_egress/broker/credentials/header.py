"""Presents a credential in a request header."""

import base64
from collections.abc import Sequence

from msgspec import Struct

from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.policy.credentials import Presented


class HeaderInjector(Struct, frozen=True, gc=False):
    """Sends the secret after a prefix, as in `Authorization: Bearer SECRET`."""

    header: bytes
    prefix: bytes

    def inject(self, request: RequestHead, secret: bytes) -> None:
        request.headers.append((self.header, self.prefix + secret))


class BasicInjector(Struct, frozen=True, gc=False):
    """Sends the secret as the password of HTTP Basic authentication."""

    header: bytes
    user: bytes

    def inject(self, request: RequestHead, secret: bytes) -> None:
        token = base64.b64encode(self.user + b":" + secret)
        request.headers.append((self.header, b"Basic " + token))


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
