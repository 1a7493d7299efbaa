"""Reads a new connection's first bytes, and hands it to an HTTP server, with or without TLS, or a tunnel."""

import asyncio
import re
import socket

from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.downstream.client_hello import HANDSHAKE, HelloState, read_hello
from ebpf_egress.broker.downstream.http1 import DownstreamHttp1
from ebpf_egress.broker.downstream.http2 import DownstreamHttp2
from ebpf_egress.broker.downstream.short_names import full_name
from ebpf_egress.broker.http.http2 import PREFACE
from ebpf_egress.broker.run import BrokerRun
from ebpf_egress.broker.transport.tcp import Transport, limit_receiving, set_tcp_options
from ebpf_egress.broker.tunnel import Tunnel
from ebpf_egress.ipc.sockets import reset
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import API_ADDRESS, OriginalDestination
from ebpf_egress.policy.decide.reach import is_denied, is_inspected
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.names import normal_host
from ebpf_egress.policy.request import RequestFacts

TLS_PORT = 443
WEB_PORTS = (80, TLS_PORT)
# On an unlisted port, these choose between a refusal in HTTP and a reset. They allow nothing.
_REQUEST_LINE = re.compile(rb"[A-Z]{3,16} (/|\*|http)")
_ALPN_FOR_HTTP = re.compile(rb"\x08http/1\.1|\x00\x03\x02h2")


class ProtocolSniffer:
    def __init__(self, run: BrokerRun, sock: socket.socket, destination: OriginalDestination) -> None:
        self._run = run
        self._sock = sock
        self._first = b""
        self._wanted = 1
        self._transport: Transport
        self._task: asyncio.Task[None] | None = None
        self._aborted = self._client_closed = False
        self._loop = asyncio.get_running_loop()
        self._watcher = run.context.watcher
        self._connection = DownstreamConnection(run, destination, self._abort)
        self._connection.set_timeout(limits.HEAD_SECONDS)
        sock.setblocking(False)
        set_tcp_options(sock)
        limit_receiving(sock)
        if destination.relayed_host:  # It may be any protocol, even one in which the server speaks first.
            Tunnel(self._connection, sock, destination.relayed_host)
        else:
            self._watcher.reading(sock.fileno(), self._readable)
            if destination.unlisted_host and destination.port not in WEB_PORTS:
                self._loop.call_later(limits.SILENT_CLIENT_SECONDS, self._silent, destination.unlisted_host)

    def _silent(self, host: str) -> None:
        """A client that says nothing may be waiting for its server to speak first."""
        if not self._first and not self._aborted:
            self._watcher.reading(self._sock.fileno(), None)
            Tunnel(self._connection, self._sock, host)

    def _readable(self) -> None:
        try:
            data = self._sock.recv(limits.HELLO_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._first += data
        if not data:
            self._abort()
        elif len(self._first) >= self._wanted:
            self._watcher.reading(self._sock.fileno(), None)
            self._run.scheduler.add(self._sniff)

    def _sniff(self) -> None:
        if self._aborted:
            return
        try:
            if self._first[0] == HANDSHAKE and self._connection.destination.address != API_ADDRESS:
                self._sniff_tls()
            else:
                self._sniff_plain()
        except Exception:
            self._deny(Reason.SERVICE_DOWN)
            raise

    def _sniff_plain(self) -> None:
        run, destination = self._run, self._connection.destination
        observed = run.view.observe and destination.port != TLS_PORT
        if destination.unlisted_host is not None and _REQUEST_LINE.match(self._first):
            self._serve(Transport(run.scheduler, self, self._first))
        elif destination.unlisted_host:
            Tunnel(self._connection, self._sock, destination.unlisted_host, self._first, tls=False)
        elif destination.address != API_ADDRESS and destination.port not in run.plain_ports and not observed:
            self._deny(Reason.NOT_TLS)
        elif len(self._first) < len(PREFACE) and PREFACE.startswith(self._first):
            self._read_until(len(self._first) + 1)
        else:
            self._serve(Transport(run.scheduler, self, self._first))

    def _sniff_tls(self) -> None:
        run, connection = self._run, self._connection
        hello = read_hello(self._first)
        if hello.state is HelloState.INCOMPLETE:
            self._read_until(hello.wanted)
            return
        if hello.state is HelloState.INVALID:
            self._deny(hello.reason)
            return
        host = connection.destination.unlisted_host or connection.destination.address
        if hello.name is not None:
            if not _is_normal(hello.name):
                self._deny(Reason.SERVER_NAME_MISMATCH)
                return
            host = connection.server_name = hello.name
        policy, full = run.policy, full_name(connection, host)
        inspects = not is_denied(policy, host) and is_inspected(
            policy, full, connection.destination.port, run.now()
        )
        if not inspects and not self._explains(host):
            is_tunnel = hello.name is not None or not connection.destination.unlisted_host
            # A tunnel's SNI cannot be completed, and only one that is a single label names no other site.
            Tunnel(connection, self._sock, host if "." in host else full, self._first, tls=is_tunnel)
            return
        connection.scheme, connection.server_name = "https", host
        transport = Transport(run.scheduler, self, self._first)
        transport.start_tls(run.context.tls.server_context(host), None)
        self._serve(transport)

    def _explains(self, host: str) -> bool:
        """Say whether this is HTTPS to an unlisted name or port, which is decrypted to be refused or held."""
        run, to = self._run, self._connection.destination
        if to.unlisted_host is None or not (to.port == TLS_PORT or _ALPN_FOR_HTTP.search(self._first)):
            return False
        return not decide(run.policy, RequestFacts("https", host, to.port), run.now()).allowed

    def _read_until(self, wanted: int) -> None:
        self._wanted = wanted
        self._watcher.reading(self._sock.fileno(), self._readable)

    def _serve(self, transport: Transport) -> None:
        self._transport = transport
        self._task = asyncio.create_task(self._attach(transport))

    async def _attach(self, transport: Transport) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: transport, self._sock)
        except OSError:
            self._sock.close()
            self._connection.closed()
            return
        self._connection.abort = transport.abort
        if self._aborted:
            transport.abort()

    def _deny(self, reason: Reason) -> None:
        self._connection.record_denial("tls", reason)
        self._abort()

    def _abort(self) -> None:
        if not self._aborted and not self._task:
            self._watcher.reading(self._sock.fileno(), None)
            reset(self._sock)
            self._connection.closed()
        self._aborted = True

    # The sniffer is the transport's handler until the version of HTTP is known.

    def received(self, data: bytes) -> None:
        transport = self._transport
        if transport.tls:
            self._run.handshakes.completed(self._connection.destination.process)
        is_http2 = (
            transport.tls.selected_alpn_protocol() == "h2" if transport.tls else data.startswith(PREFACE)
        )
        server = (DownstreamHttp2 if is_http2 else DownstreamHttp1)(self._connection, transport)
        if data:
            server.received(data)

    def ended(self) -> None:
        self._client_closed = True
        self._transport.abort()

    def lost(self) -> None:
        transport, process = self._transport, self._connection.destination.process
        if transport.error or (self._client_closed and transport.tls):
            error = transport.error.reason if transport.error else None
            if failure := self._run.handshakes.failure(process, error):
                reason, cause = failure
                self._connection.record_denial("tls", reason, error, cause)
        self._connection.closed()

    def congested(self, congested: bool) -> None:
        pass


def _is_normal(name: str) -> bool:
    """Say whether the SNI is in normal form. It must be, since a tunnel's origin reads it as it was sent."""
    try:
        return normal_host(name) == name
    except ValueError:
        return False
