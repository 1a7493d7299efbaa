"""These origin servers record what reaches them. Each runs on threads of the lab's own process."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any

from ebpf_egress.lab.host import wait_for

KEPT_BYTES = 1 << 20
CHUNK = 1 << 18
SO_RCVBUFFORCE = 33


@dataclass
class AcceptedConnection:
    """An origin keeps this record of each connection. Under TLS, `received` and `data` are the plain text."""

    peer: str
    received: int = 0
    data: bytearray = field(default_factory=bytearray)  # the first KEPT_BYTES
    server_name: str | None = None
    closed: bool = False
    error: OSError | None = None

    def note(self, chunk: bytes) -> None:
        self.data += chunk[: KEPT_BYTES - len(self.data)]
        self.received += len(chunk)


Handler = Callable[[socket.socket, AcceptedConnection], None]


def sink(sock: socket.socket, connection: AcceptedConnection) -> None:
    while chunk := sock.recv(CHUNK):
        connection.note(chunk)


def echo(sock: socket.socket, connection: AcceptedConnection) -> None:
    while chunk := sock.recv(CHUNK):
        connection.note(chunk)
        sock.sendall(chunk)


class TcpOrigin:
    """It hands each connection to `handler`, after a TLS handshake if there is a `context`."""

    def __init__(
        self, listener: socket.socket, handler: Handler = echo, context: ssl.SSLContext | None = None
    ) -> None:
        self.address, self.port = listener.getsockname()[:2]
        self.connections: list[AcceptedConnection] = []
        self._listener, self._handler, self._context = listener, handler, context
        self._open: dict[socket.socket, AcceptedConnection] = {}
        if context:
            context.sni_callback = self._note_server_name
        self._acceptor = _spawn(self._accept)

    @property
    def received(self) -> int:
        return sum(connection.received for connection in self.connections)

    def settle(self) -> None:
        """Wait until every connection has ended, so that `received` is final."""
        wait_for(lambda: all(c.closed for c in self.connections), f"connections to {self.address} to end")

    def close(self) -> None:
        _interrupt(self._listener)
        self._acceptor.join()
        self._listener.close()
        for sock in list(self._open):
            _interrupt(sock)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                sock, peer = self._listener.accept()
                self.connections.append(connection := AcceptedConnection(peer[0]))
                _spawn(self._serve, sock, connection)

    def _serve(self, sock: socket.socket, connection: AcceptedConnection) -> None:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._context:
                sock = self._context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            self._open[sock] = connection
            if isinstance(sock, ssl.SSLSocket):
                sock.do_handshake()
            self._handler(sock, connection)
        except OSError as error:
            connection.error = error
        finally:
            self._open.pop(sock, None)
            sock.close()
            connection.closed = True

    def _note_server_name(self, sock: Any, name: str | None, _context: object) -> None:
        self._open[sock].server_name = name


class UdpOrigin:
    """It records `datagrams`, and answers each with what `answer` makes of it, unless that is None."""

    def __init__(self, sock: socket.socket, answer: Callable[[bytes], bytes | None] = bytes) -> None:
        self.address, self.port = sock.getsockname()[:2]
        self.datagrams: list[bytes] = []
        self._sock, self._answer = sock, answer
        self._closing = False
        sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
        self._reader = _spawn(self._serve)

    @property
    def received(self) -> int:
        return sum(map(len, self.datagrams))

    def close(self) -> None:
        self._closing = True
        _interrupt(self._sock)
        self._reader.join()
        self._sock.close()

    def _serve(self) -> None:
        while True:
            datagram, peer = self._sock.recvfrom(65535)
            if self._closing:
                return
            self.datagrams.append(datagram)
            if (answer := self._answer(datagram)) is not None:
                with contextlib.suppress(OSError):
                    self._sock.sendto(answer, peer)


@dataclass
class Request:
    """`path` is as it was sent, query included. Header names ignore case."""

    method: str
    path: str
    headers: Message
    body: bytes = b""


@dataclass
class Reply:
    """A body that is not `bytes` is sent in chunks, each as soon as it is made."""

    body: bytes | Iterable[bytes] = b"ok\n"
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


App = Callable[[Request], Reply]


def default_app(request: Request) -> Reply:
    """`/download/N` gives N bytes, `/echo` the request's body, and any other path "ok"."""
    if request.path.startswith("/download/"):
        return Reply(_filler(int(request.path.removeprefix("/download/"))))
    return Reply(request.body) if request.path == "/echo" else Reply()


class HttpOrigin(TcpOrigin):
    """It serves HTTP/1.1. A request is in `requests` once its head arrives; `received` counts body bytes."""

    def __init__(
        self, listener: socket.socket, app: App = default_app, context: ssl.SSLContext | None = None
    ) -> None:
        self.requests: list[Request] = []
        self.app = app
        super().__init__(listener, self._serve_connection, context)

    def _serve_connection(self, sock: socket.socket, connection: AcceptedConnection) -> None:
        _OriginRequestHandler(sock, self, connection)


class _OriginRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, sock: socket.socket, origin: HttpOrigin, record: AcceptedConnection) -> None:
        self._origin, self._record = origin, record
        super().__init__(sock, (record.peer, 0), None)  # type: ignore[arg-type]

    def answer(self) -> None:
        request = Request(self.command, self.requestline.split()[1], self.headers)
        self._origin.requests.append(request)
        request.body = b"".join(self._body())
        reply = self._origin.app(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Type": "text/plain"} | reply.headers).items():
            self.send_header(name, value)
        if isinstance(reply.body, bytes):
            self.send_header("Content-Length", str(len(reply.body)))
        else:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(reply.body, bytes):
            self.wfile.write(reply.body)
            return
        for chunk in reply.body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = answer

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield from self._exactly(int(self.headers.get("Content-Length", 0)))
            return
        while size := self._chunk_size():
            yield from self._exactly(size)
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass

    def _chunk_size(self) -> int:
        if not (line := self.rfile.readline()):
            raise ConnectionError("the body was cut short")
        return int(line.split(b";")[0], 16)

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not (chunk := self.rfile.read1(min(size, CHUNK))):
                raise ConnectionError("the body was cut short")
            self._record.note(chunk)
            size -= len(chunk)
            yield chunk

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _filler(size: int) -> Iterator[bytes]:
    for start in range(0, size, CHUNK):
        yield bytes(min(CHUNK, size - start))


def _spawn(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _interrupt(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket, which closing it would not do."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
