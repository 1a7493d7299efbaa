"""Runs an HTTP/2 connection and its streams, with flow control, for both downstream and upstream."""

from collections import deque

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Headers
from ebpf_egress.broker.transport.tcp import Transport

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# This is wide enough that paused streams never stall the others. Their own windows bound the memory.
CONNECTION_WINDOW = 3 * limits.STREAMS * limits.BUFFER_BYTES
DEFAULT_WINDOW = 65535
# Small frames are costly to parse, so few bytes are parsed at a time.
READ_QUANTUM = 32 * limits.KIB


class Http2Stream:
    """A subclass says what is done with the frames that arrive."""

    def __init__(self, session: "Http2Session", number: int) -> None:
        self.session = session
        self.number = number
        self.sent_end = self.got_end = False
        self._unsent: deque[memoryview] = deque()
        self._trailers: Headers | None = None
        self._paused = self._blocked = False
        self._unacknowledged = 0
        session.streams[number] = self

    def on_head(self, headers: Headers, ends: bool) -> None:
        raise NotImplementedError

    def on_data(self, data: bytes) -> None:
        raise NotImplementedError

    def on_end(self, trailers: Headers) -> None:
        raise NotImplementedError

    def on_reset(self, code: int) -> None:
        raise NotImplementedError

    def on_blocked(self, blocked: bool) -> None:
        raise NotImplementedError

    def on_sent(self) -> None:
        """Our side of the stream has ended."""

    @property
    def open(self) -> bool:
        return self.number in self.session.streams

    def send_head(self, headers: Headers, ends: bool) -> None:
        if self.open:
            try:
                self.session.h2.send_headers(self.number, headers, end_stream=ends)
            except H2Error:
                self.fail()
                return
            self.session.flush()
            if ends:
                self._sent()

    def send_body(self, piece: bytes) -> None:
        if self.open:
            self._unsent.append(memoryview(piece))
            self.send_pending()

    def send_end(self, trailers: Headers) -> None:
        if self.open and not self.sent_end:
            self._trailers = trailers
            self.send_pending()

    def set_paused(self, paused: bool) -> None:
        """While the stream is paused, no WINDOW_UPDATE is sent for it."""
        self._paused = paused
        self.acknowledge(0)

    def acknowledge(self, size: int) -> None:
        self._unacknowledged += size
        if self._unacknowledged and not (self._paused and self.open) and not self.session.closed:
            self.session.h2.acknowledge_received_data(self._unacknowledged, self.number)
            self._unacknowledged = 0
            self.session.flush()

    def reset(self, code: int) -> None:
        if self.open:
            self.session.reset_stream(self.number, code)
            self.forget()

    def fail(self) -> None:
        self.reset(ErrorCodes.INTERNAL_ERROR)
        self.on_reset(ErrorCodes.INTERNAL_ERROR)

    def forget(self) -> None:
        if self.session.streams.pop(self.number, None):
            self._unsent.clear()
            self.acknowledge(0)
            self.session.stream_closed()

    def send_pending(self) -> None:
        h2, unsent = self.session.h2, self._unsent
        try:
            while unsent and not self.session.transport.is_congested:
                room = min(h2.local_flow_control_window(self.number), h2.max_outbound_frame_size)
                if room <= 0:
                    break
                piece = unsent.popleft()
                if len(piece) > room:
                    unsent.appendleft(piece[room:])
                h2.send_data(self.number, bytes(piece[:room]))
            if not unsent and self._trailers is not None:
                trailers, self._trailers = self._trailers, None
                if trailers:
                    h2.send_headers(self.number, trailers, end_stream=True)
                else:
                    h2.end_stream(self.number)
                self._sent()
        except H2Error:
            self.fail()
        self.session.flush()
        if bool(unsent) != self._blocked:
            self._blocked = bool(unsent)
            self.on_blocked(self._blocked)

    def _sent(self) -> None:
        self.sent_end = True
        if self.got_end:
            self.forget()
        else:
            self.on_sent()


class _GracefulH2Connection(H2Connection):
    MAX_CLOSED_STREAMS = 10 * limits.STREAMS

    def _receive_goaway_frame(self, frame):  # type: ignore[no-untyped-def]
        """h2 takes GOAWAY for the end of every stream, but those under way may finish (RFC 9113, 6.8)."""
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Http2Session:
    """Handles the frames of one HTTP/2 connection, and passes each to its stream."""

    def __init__(self, transport: Transport, *, client_side: bool) -> None:
        self.transport = transport
        self.streams: dict[int, Http2Stream] = {}
        self.closed = False
        self.going_away = False
        self.protocol_error = False
        # We check headers ourselves. h2 would end the whole connection over a bad one that arrives, and
        # finds a bad one that leaves only after its compression table has fallen out of step.
        config = H2Configuration(client_side, validate_inbound_headers=False, validate_outbound_headers=False)
        self.h2 = _GracefulH2Connection(config)
        settings: dict[SettingCodes, int] = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEAD_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: limits.BUFFER_BYTES,
        }
        self.h2.local_settings = Settings(client=client_side, initial_values=settings)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(CONNECTION_WINDOW - DEFAULT_WINDOW)
        transport.handler = self
        transport.read_quantum = READ_QUANTUM
        self.flush()

    def on_request(self, number: int, headers: Headers, ends: bool) -> None:
        self.reset_stream(number, ErrorCodes.REFUSED_STREAM)

    def on_protocol_error(self) -> None:
        """The other side broke the protocol."""

    def stream_closed(self) -> None:
        if self.going_away and not self.streams:
            self.close()

    def flush(self) -> None:
        if data := self.h2.data_to_send():
            self.transport.write(data)

    def reset_stream(self, number: int, code: int) -> None:
        try:
            self.h2.reset_stream(number, code)
        except H2Error:
            return
        self.flush()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.h2.close_connection()
            self.flush()
            self.transport.close()

    def received(self, data: bytes) -> None:
        try:
            happened = self.h2.receive_data(data)
        except H2Error:
            self.on_protocol_error()
            self.closed = self.protocol_error = True
            self.flush()
            self.transport.close()
            self._drop_streams(0, ErrorCodes.INTERNAL_ERROR)
            return
        for event in happened:
            self._handle(event)
        self.flush()
        # Pings and refusals are answered outside flow control, so a side that never reads is not read.
        if self.transport.backlog > 4 * limits.BUFFER_BYTES:
            self.transport.set_paused(True)

    def ended(self) -> None:
        self.close()
        self._drop_streams(0, ErrorCodes.INTERNAL_ERROR)

    def lost(self) -> None:
        self.closed = True
        self._drop_streams(0, ErrorCodes.INTERNAL_ERROR)

    def congested(self, congested: bool) -> None:
        if not congested:
            self.transport.set_paused(False)
            self._send_all_pending()

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived):
            self.on_request(event.stream_id, list(event.headers), event.stream_ended is not None)
        elif isinstance(event, events.DataReceived):
            if stream:
                if event.data:
                    stream.on_data(event.data)
                stream.acknowledge(event.flow_controlled_length)
            elif not self.closed:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._send_all_pending()
        elif isinstance(event, events.ConnectionTerminated):
            self.going_away = True
            if self.h2.config.client_side:
                self._drop_streams(event.last_stream_id or 0, ErrorCodes.REFUSED_STREAM)
            self.stream_closed()
        elif stream is None:
            return
        elif isinstance(event, events.ResponseReceived):
            stream.on_head(list(event.headers), event.stream_ended is not None)
        elif isinstance(event, events.InformationalResponseReceived):
            stream.on_head(list(event.headers), False)
        elif isinstance(event, events.TrailersReceived | events.StreamEnded) and not stream.got_end:
            stream.got_end = True
            stream.on_end(list(event.headers) if isinstance(event, events.TrailersReceived) else [])
            if stream.sent_end:
                stream.forget()
        elif isinstance(event, events.StreamReset):
            stream.forget()
            stream.on_reset(event.error_code)

    def _send_all_pending(self) -> None:
        for stream in list(self.streams.values()):
            if stream.open:
                stream.send_pending()

    def _drop_streams(self, above: int, code: int) -> None:
        for number, stream in list(self.streams.items()):
            if number > above and stream.open:
                stream.forget()
                stream.on_reset(code)
