"""Runs an HTTP/2 connection and its streams, with flow control, for both downstream and upstream."""

from time import monotonic

from h2 import events
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.frames import JoiningFrameBuffer
from ebpf_egress.broker.http.h2_connection import GracefulH2Connection
from ebpf_egress.broker.http.messages import Headers
from ebpf_egress.broker.http.windows import ReceiveWindow, WindowBudget
from ebpf_egress.broker.transport.tcp import Transport

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The streams' windows bound the memory, so this one is renewed as bytes arrive, and stalls no stream.
CONNECTION_WINDOW = 2 * (limits.STREAMS * limits.BUFFER_BYTES + limits.WINDOW_BYTES)
DEFAULT_WINDOW = 65535


class Http2Stream:
    """A subclass says what is done with the frames that arrive."""

    def __init__(self, session: "Http2Session", number: int) -> None:
        self.session = session
        self.number = number
        self.sent_end = self.got_end = False
        self._unsent = bytearray()
        self._trailers: Headers | None = None
        self._paused = self._blocked = False
        self._window = ReceiveWindow(session.budget)
        self._left_over = 0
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
            self._unsent += piece
            self.send_pending()

    def send_end(self, trailers: Headers) -> None:
        if self.open and not self.sent_end:
            self._trailers = trailers
            # The stream that these bytes came by is about to give up its window, so now this one pays.
            self._leave_over(len(self._unsent))
            self.send_pending()

    def set_paused(self, paused: bool) -> None:
        """While the stream is paused, no WINDOW_UPDATE is sent for it."""
        self._paused = paused
        self._open_window()

    def acknowledge(self, size: int) -> None:
        self._window.received(size)
        if self.open and not self.session.h2.config.client_side:
            self._window.grow_if_fast(size, monotonic())
        elif self.session.rtt and self.open and not self._paused:
            self._window.grow(size, monotonic(), self.session.rtt)
        self._open_window()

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
            self._leave_over(0)
            self._window.close()
            self.session.stream_closed()

    def send_pending(self) -> None:
        h2, unsent = self.session.h2, self._unsent
        try:
            while unsent and self.session.transport.takes_more():
                window = h2.local_flow_control_window(self.number)
                room = min(window, h2.max_outbound_frame_size, limits.BUFFER_BYTES)
                if room <= 0:
                    break
                h2.send_data(self.number, bytes(unsent[:room]))
                del unsent[:room]
                self.session.flush()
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

    def _open_window(self) -> None:
        session = self.session
        if self._paused or session.closed or not (increment := self._window.take_increment()):
            return
        known = session.h2.streams.get(self.number)  # h2 may have read further than we have acted.
        if known and known.open:
            session.h2.increment_flow_control_window(increment, self.number)
            session.flush()

    def _leave_over(self, size: int) -> None:
        self.session.budget.left += self._left_over - size
        self._left_over = size

    def _sent(self) -> None:
        self._leave_over(0)
        self.sent_end = True
        if self.got_end:
            self.forget()
        else:
            self.on_sent()


class Http2Session:
    """Handles the frames of one HTTP/2 connection, and passes each to its stream."""

    def __init__(self, transport: Transport, budget: WindowBudget, *, client_side: bool) -> None:
        self.transport = transport
        self.budget = budget
        self.rtt = 0.0
        """An origin took this long to acknowledge our settings. The agent is near, so its is left at 0."""
        self._began = monotonic()
        self._unacknowledged = 0
        self.streams: dict[int, Http2Stream] = {}
        self.closed = False
        self.going_away = False
        self.protocol_error = False
        # We check headers ourselves. h2 would end the whole connection over a bad one that arrives, and
        # finds a bad one that leaves only after its compression table has fallen out of step.
        config = H2Configuration(client_side, validate_inbound_headers=False, validate_outbound_headers=False)
        self.h2 = GracefulH2Connection(config)
        self.h2.incoming_buffer = self._frames = JoiningFrameBuffer(server=not client_side)
        settings: dict[SettingCodes, int] = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEAD_BYTES,
            # Debian 12's git can hang if the window closes just before the end of its push. A round window
            # would close there whenever the file that it pushes has a round size.
            SettingCodes.INITIAL_WINDOW_SIZE: limits.BUFFER_BYTES - limits.KIB,
        }
        self.h2.local_settings = Settings(client=client_side, initial_values=settings)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(CONNECTION_WINDOW - DEFAULT_WINDOW)
        transport.handler = self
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
        self.transport.unread(self._frames.end_turn())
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
            self._unacknowledged += event.flow_controlled_length
            if self._unacknowledged > CONNECTION_WINDOW // 4 and not self.closed:
                self.h2.increment_flow_control_window(self._unacknowledged)
                self._unacknowledged = 0
        elif isinstance(event, events.SettingsAcknowledged):
            if self.h2.config.client_side and not self.rtt:
                self.rtt = monotonic() - self._began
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
        """Give the streams their turns. The one that fills the transport goes last the next time."""
        for stream in list(self.streams.values()):
            if stream.open:
                stream.send_pending()
            if not self.transport.takes_more():
                if stream.open:
                    self.streams[stream.number] = self.streams.pop(stream.number)
                return

    def _drop_streams(self, above: int, code: int) -> None:
        for number, stream in list(self.streams.items()):
            if number > above and stream.open:
                stream.forget()
                stream.on_reset(code)
