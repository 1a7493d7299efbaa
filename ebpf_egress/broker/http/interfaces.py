"""These protocols join an exchange to its two connections, whichever version of HTTP each one speaks.

Downstream is the connection from the agent. Upstream is the connection to the origin.
"""

from typing import Protocol

from ebpf_egress.broker.http.messages import Headers, Refused, ResponseHead


class DownstreamSide(Protocol):
    """An exchange sends its response to the agent through this."""

    def send_response(self, response: ResponseHead) -> None:
        """Send an interim head or the final one."""

    def send_body(self, piece: bytes) -> None: ...

    def send_end(self, trailers: Headers) -> None: ...

    def send_local_reply(self, response: ResponseHead, body: bytes) -> None:
        """Send a whole response that the broker made itself, and discard the rest of the request."""

    def set_paused(self, paused: bool) -> None:
        """Stop or resume reading the request's body."""

    def abort(self, code: int | None = None) -> None:
        """Break off, so that the client cannot take the response for complete. `code` is HTTP/2's."""


class UpstreamSide(Protocol):
    """An exchange sends the rest of its request to the origin through this."""

    def send_body(self, piece: bytes) -> None: ...

    def send_end(self, trailers: Headers) -> None: ...

    def set_paused(self, paused: bool) -> None:
        """Stop or resume reading the response's body."""

    def cancel(self) -> None: ...


class PoolClient(Protocol):
    """The pool of upstream connections knows this much of the downstream connection that uses one."""

    closing: bool


class RequestListener(Protocol):
    """The downstream connection reports the rest of one request to this, after its head."""

    def start(self) -> None: ...

    def request_body(self, piece: bytes) -> None: ...

    def request_end(self, trailers: Headers) -> None: ...

    def request_broken(self) -> None:
        """The request's body is malformed."""

    def downstream_congested(self, congested: bool) -> None: ...

    def downstream_closed(self) -> None: ...


class ResponseListener(Protocol):
    """The upstream connection reports one response to this."""

    def response_head(self, response: ResponseHead) -> None: ...

    def response_body(self, piece: bytes) -> None: ...

    def response_end(self, trailers: Headers) -> None: ...

    def upstream_congested(self, congested: bool) -> None: ...

    def upstream_closed(self, fault: Refused, *, unanswered: bool = False, code: int | None = None) -> None:
        """The connection or stream has ended, for the reason `fault`. `code` is that of an HTTP/2 reset.

        `unanswered` means that a reused connection ended before any response began, so the origin may never
        have seen the request.
        """
