"""Puts a plain socket in front of a TLS connection to an https:// proxy.

Tunnels are spliced and origins get TLS of their own, and both need a real socket. It is a loopback TCP
connection and not a Unix one, so that a reset and TCP's options mean what they do on any other.
"""

import asyncio
import contextlib
import socket
import ssl
import struct

PIECE_BYTES = 64 * 1024
BUFFER_BYTES = 128 * 1024
_RESET, _FINISH = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


class TlsRelay:
    def __init__(self, sock: socket.socket, context: ssl.SSLContext, host: str) -> None:
        """`sock` is connected to the proxy, and does not block."""
        self._outer = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._loop = asyncio.get_running_loop()

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
            else:
                await self._flush()
                return

    def start(self) -> tuple[socket.socket, asyncio.Task[None]]:
        """Give the plain socket, and the task that relays it. The task closes the proxy's socket."""
        near, far = _loopback_pair()
        return near, asyncio.create_task(self._relay(far))

    async def _relay(self, plain: socket.socket) -> None:
        """An orderly end of one direction is passed on as such, and anything else as a reset."""
        with plain, self._outer, contextlib.suppress(ExceptionGroup):
            for sock in (plain, self._outer):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            async with asyncio.TaskGroup() as both:
                both.create_task(self._encrypt(plain))
                both.create_task(self._decrypt(plain))
            for sock in (plain, self._outer):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FINISH)

    async def _encrypt(self, plain: socket.socket) -> None:
        while piece := await self._loop.sock_recv(plain, PIECE_BYTES):
            self._tls.write(piece)
            await self._flush()
            await asyncio.sleep(0)
        # `unwrap` would fail on records that have arrived and not been read, so it must not see them.
        unread = self._incoming.read()
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        if unread:
            self._incoming.write(unread)
        await self._flush()
        with contextlib.suppress(OSError):
            self._outer.shutdown(socket.SHUT_WR)

    async def _decrypt(self, plain: socket.socket) -> None:
        while True:
            try:
                piece = self._tls.read(PIECE_BYTES)
            except ssl.SSLWantReadError:
                await self._fill()
                continue
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):  # Many proxies send no close_notify.
                piece = b""
            if not piece:
                plain.shutdown(socket.SHUT_WR)
                return
            await self._loop.sock_sendall(plain, piece)

    async def _flush(self) -> None:
        if records := self._outgoing.read():
            await self._loop.sock_sendall(self._outer, records)

    async def _fill(self) -> None:
        await asyncio.sleep(0)
        if records := await self._loop.sock_recv(self._outer, PIECE_BYTES):
            self._incoming.write(records)
        else:
            self._incoming.write_eof()


def _loopback_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as on_failure:
        listener.settimeout(1)
        near = on_failure.enter_context(socket.create_connection(listener.getsockname(), timeout=1))
        far, peer = listener.accept()
        on_failure.enter_context(far)
        if peer != near.getsockname():
            raise ConnectionError("another process connected to the relay's port")
        for sock in (near, far):
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        on_failure.pop_all()
    return near, far
