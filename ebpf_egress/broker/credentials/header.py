"""Presents a credential in a request header."""

import base64

from msgspec import Struct

from ebpf_egress.broker.http.messages import RequestHead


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


def _replace_header(request: RequestHead, name: bytes, value: bytes) -> None:
    # CGI-style servers read X_Api_Key as X-Api-Key, so the agent's header is removed in either spelling.
    replaced = name.lower().replace(b"_", b"-")
    kept = [header for header in request.headers if header[0].lower().replace(b"_", b"-") != replaced]
    request.headers = [*kept, (name, value)]
