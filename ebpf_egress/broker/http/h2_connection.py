"""Adapts the h2 library, where it would end a whole connection and RFC 9113 ends one stream or none."""

from h2 import events
from h2.connection import H2Connection
from h2.stream import H2Stream, StreamState

from ebpf_egress.broker import limits

# This stands in for a header block that h2 would not let through. No check of ours accepts it either.
_MALFORMED = [(b"", b"")]
_RECEIVING = (StreamState.OPEN, StreamState.HALF_CLOSED_LOCAL)


class GracefulH2Connection(H2Connection):
    MAX_CLOSED_STREAMS = 10 * limits.STREAMS

    def _receive_goaway_frame(self, frame):  # type: ignore[no-untyped-def]
        """h2 takes GOAWAY for the end of every stream, but those under way may finish (RFC 9113, 6.8)."""
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]

    def _begin_new_stream(self, stream_id, allowed_ids):  # type: ignore[no-untyped-def]
        stream = super()._begin_new_stream(stream_id, allowed_ids)
        if not self.config.client_side:
            stream.__class__ = _RequestStream
        return stream


class _RequestStream(H2Stream):
    """This passes a malformed request on to us, so that it can get a stream error (RFC 9113, 8.1.1)."""

    def receive_headers(self, headers, end_stream, header_encoding):  # type: ignore[no-untyped-def]
        if self.state_machine.state in _RECEIVING and not end_stream:
            return [], [events.TrailersReceived(stream_id=self.stream_id, headers=_MALFORMED)]
        if not _has_request_pseudo_headers_first(headers):
            headers = _MALFORMED
        return super().receive_headers(headers, end_stream, header_encoding)

    def _initialize_content_length(self, headers):  # type: ignore[no-untyped-def]
        """We compare the body with its Content-Length ourselves."""


def _has_request_pseudo_headers_first(headers: list[tuple[bytes, bytes]]) -> bool:
    """h2 would take `:status` for an interim response, and hides the order by moving cookies to the end."""
    after_pseudo = False
    for name, _ in headers:
        if name[:1] != b":":
            after_pseudo = True
        elif after_pseudo or name == b":status":
            return False
    return True
