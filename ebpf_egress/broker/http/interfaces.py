"""The parties to an exchange. The agent's side and the origin's each have one form for each protocol."""

from typing import Protocol

from ebpf_egress.broker.http.messages import Headers, Response


class AgentSide(Protocol):
    def send_response(self, response: Response) -> None:
        """An interim or the final head."""

    def send_body(self, piece: bytes) -> None: ...

    def send_end(self, trailers: Headers) -> None: ...

    def answer(self, response: Response, body: bytes) -> None:
        """A whole response of the broker's own. The rest of the request is not wanted."""

    def hold(self, held: bool) -> None:
        """Stop reading the request's body, or go on."""

    def cut(self, code: int | None = None) -> None:
        """Break off, so that the client cannot take the response for complete. `code` is HTTP/2's."""


class OriginSide(Protocol):
    def send_body(self, piece: bytes) -> None: ...

    def send_end(self, trailers: Headers) -> None: ...

    def hold(self, held: bool) -> None:
        """Stop reading the response's body, or go on."""

    def cancel(self) -> None: ...


class RequestListener(Protocol):
    """What the agent's side tells of one request, after its head."""

    def start(self) -> None: ...

    def request_body(self, piece: bytes) -> None: ...

    def request_end(self, trailers: Headers) -> None: ...

    def request_broken(self) -> None:
        """Its body is malformed."""

    def agent_congested(self, congested: bool) -> None: ...

    def agent_gone(self) -> None: ...


class ResponseListener(Protocol):
    """What the origin's side tells of one response."""

    def response_head(self, response: Response) -> None: ...

    def response_body(self, piece: bytes) -> None: ...

    def response_end(self, trailers: Headers) -> None: ...

    def origin_congested(self, congested: bool) -> None: ...

    def origin_gone(self, *, unheard: bool, code: int | None = None) -> None:
        """`unheard`: a kept connection ended with no word of an answer, so the request may have been lost."""
