"""Reads a new connection's first bytes, and gives it to what will serve it: HTTP, TLS or a tunnel."""

import asyncio
import socket

from ebpf_egress.broker import limits
from ebpf_egress.broker.downstream.client_hello import HANDSHAKE, State, read_hello
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.downstream.http1 import AgentHttp1
from ebpf_egress.broker.downstream.http2 import AgentHttp2
from ebpf_egress.broker.http.http2 import PREFACE
from ebpf_egress.broker.run import Run
from ebpf_egress.broker.transport.tcp import Transport
from ebpf_egress.broker.tunnel import Tunnel
from ebpf_egress.broker.upstream.dial import keep_alive
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.workers import API_ADDRESS, Flow, reset
from ebpf_egress.policy.decide.reach import is_denied, is_inspected
from ebpf_egress.policy.names import normal_host

TLS_PORT = 443


class ProtocolSniffer:
    def __init__(self, run: Run, sock: socket.socket, flow: Flow) -> None:
        self._run = run
        self._sock = sock
        self._first = b""
        self._wanted = 1
        self._wire: Transport
        self._task: asyncio.Task[None] | None = None
        self._aborted = False
        self._loop = asyncio.get_running_loop()
        self._watch = run.node.watch
        self._caller = Caller(run, flow, self._abort)
        self._caller.allow(limits.HEAD_SECONDS)
        sock.setblocking(False)
        keep_alive(sock)
        self._watch.reading(sock.fileno(), self._readable)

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
            self._watch.reading(self._sock.fileno(), None)
            self._run.turns.add(self._sort)

    def _sort(self) -> None:
        if self._aborted:
            return
        try:
            if self._first[0] == HANDSHAKE and self._caller.flow.address != API_ADDRESS:
                self._sort_tls()
            else:
                self._sort_plain()
        except Exception:
            self._deny(Reason.SERVICE_DOWN)
            raise

    def _sort_plain(self) -> None:
        run, flow = self._run, self._caller.flow
        observed = run.view.observe and flow.port != TLS_PORT
        if flow.address != API_ADDRESS and flow.port not in run.plain_ports and not observed:
            self._deny(Reason.NOT_TLS)
        elif len(self._first) < len(PREFACE) and PREFACE.startswith(self._first):
            self._read_on(len(self._first) + 1)
        else:
            self._serve(Transport(run.turns, self, self._first))

    def _sort_tls(self) -> None:
        run, caller = self._run, self._caller
        hello = read_hello(self._first)
        if hello.state is State.INCOMPLETE:
            self._read_on(hello.wanted)
            return
        if hello.state is State.INVALID:
            self._deny(hello.reason)
            return
        host = caller.flow.address
        if hello.name is not None:
            if not _is_normal(hello.name):
                self._deny(Reason.SERVER_NAME_MISMATCH)
                return
            host = caller.server_name = hello.name
        policy = run.view.policy
        if is_denied(policy, host) or not is_inspected(policy, host, caller.flow.port, run.now()):
            Tunnel(caller, self._sock, host, self._first)
            return
        caller.scheme, caller.server_name = "https", host
        wire = Transport(run.turns, self, self._first)
        wire.secure(run.node.contexts.standing_in_for(host), None)
        self._serve(wire)

    def _read_on(self, wanted: int) -> None:
        self._wanted = wanted
        self._watch.reading(self._sock.fileno(), self._readable)

    def _serve(self, wire: Transport) -> None:
        self._wire = wire
        self._task = asyncio.create_task(self._attach(wire))

    async def _attach(self, wire: Transport) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: wire, self._sock)
        except OSError:
            self._sock.close()
            self._caller.closed()
            return
        self._caller.abort = wire.abort
        if self._aborted:
            wire.abort()

    def _deny(self, reason: Reason) -> None:
        self._caller.record_denial("tls", reason)
        self._abort()

    def _abort(self) -> None:
        if not self._aborted and not self._task:
            self._watch.reading(self._sock.fileno(), None)
            reset(self._sock)
            self._caller.closed()
        self._aborted = True

    # It is the wire's peer until the protocol is known.

    def received(self, data: bytes) -> None:
        wire = self._wire
        is_http2 = wire.tls.selected_alpn_protocol() == "h2" if wire.tls else data.startswith(PREFACE)
        peer = (AgentHttp2 if is_http2 else AgentHttp1)(self._caller, wire)
        if data:
            peer.received(data)

    def ended(self) -> None:
        self._wire.abort()

    def lost(self) -> None:
        if self._wire.error:
            # Most often the client does not trust the node's CA, which its operator will want to know.
            self._caller.record_denial("tls", Reason.MALFORMED_REQUEST, {"error": self._wire.error.reason})
        self._caller.closed()

    def congested(self, congested: bool) -> None:
        pass


def _is_normal(name: str) -> bool:
    """A tunnel's origin reads the name as it was sent, so it must need no respelling."""
    try:
        return normal_host(name) == name
    except ValueError:
        return False
