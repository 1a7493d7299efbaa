"""Opens connections to the upstream proxy, and tunnels through it with CONNECT."""

import asyncio
import contextlib
import os
import re
import socket
import ssl
import time
from functools import lru_cache

from ebpf_egress.config.roots import system_context
from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.model.reasons import Reason
from ebpf_egress.proxy.messages import ProxyFailure, check_connect_reply, connect_request
from ebpf_egress.proxy.tls_relay import TlsRelay

CONNECT_SECONDS = 5.0  # for each of the proxy's addresses
REPLY_SECONDS = 30.0
ADDRESS_SECONDS = 30.0
MAX_ADDRESSES = 4
HEAD_BYTES = 32 * 1024
INTERIM_REPLIES = 8

_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")


async def look_up(proxy: UpstreamProxy) -> list[str]:
    """Find the proxy as any program on the node would, by the system's resolver."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(proxy.host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        cause = f"the name of the proxy {proxy} does not resolve ({error.strerror})"
        raise ProxyFailure(Reason.PROXY_UNREACHABLE, cause) from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def verifying_context(upstream_ca: str | None) -> ssl.SSLContext:
    """Give a context that trusts the system's CAs and those that are in the file now."""
    return _context(upstream_ca, os.stat(upstream_ca).st_mtime_ns if upstream_ca else 0)


@lru_cache(maxsize=1)
def _context(upstream_ca: str | None, _version: int) -> ssl.SSLContext:
    context = system_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 sets it, and many a company's CA fails it.
    if upstream_ca:
        context.load_verify_locations(upstream_ca)
    return context


class ProxyConnector:
    """Each socket that it gives does not block. Each failure is a `ProxyFailure`."""

    def __init__(self, proxy: UpstreamProxy, upstream_ca: str | None) -> None:
        self.proxy = proxy
        self.relays: set[asyncio.Task[None]] = set()
        """These tasks serve the open sockets of an https:// proxy, so the loop must outlive them."""
        self._upstream_ca = upstream_ca
        self._addresses: list[str] = []
        self._stale_at = 0.0

    async def open(self) -> socket.socket:
        """Give a socket whose next byte goes to the proxy."""
        sock = await self._connect()
        if self.proxy.scheme == "http":
            return sock
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            try:
                relay = TlsRelay(sock, verifying_context(self._upstream_ca), self.proxy.host)
                async with asyncio.timeout(REPLY_SECONDS):
                    await relay.handshake()
                plain, task = relay.start()
            except ssl.SSLCertVerificationError as error:
                why = f"has a certificate that is not trusted ({error.verify_message}); see upstream_ca"
                raise self._unreachable(why) from None
            except OSError as error:
                raise self._unreachable(f"failed the TLS handshake ({_words(error)})") from None
            on_failure.pop_all()
        self.relays.add(task)
        task.add_done_callback(self.relays.discard)
        return plain

    async def tunnel(self, host: str, port: int) -> socket.socket:
        """Give a socket whose next byte goes to the origin. The proxy resolves `host`."""
        request = connect_request(self.proxy, host, port)
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(await self.open())
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    await asyncio.get_running_loop().sock_sendall(sock, request)
                    await self._await_tunnel(sock)
            except ProxyFailure:
                raise
            except OSError as error:
                raise self._unreachable(f"gave no answer to CONNECT ({_words(error)})") from None
            on_failure.pop_all()
        return sock

    async def _await_tunnel(self, sock: socket.socket) -> None:
        for _ in range(INTERIM_REPLIES):
            if check_connect_reply(self.proxy, await _read_head(sock)):
                return
        raise ConnectionError("too many interim responses")

    async def _connect(self) -> socket.socket:
        if time.monotonic() >= self._stale_at:
            try:
                self._addresses = (await look_up(self.proxy))[:MAX_ADDRESSES]
            except ProxyFailure:
                if not self._addresses:  # Otherwise the last ones serve while DNS is down.
                    raise
            self._stale_at = time.monotonic() + ADDRESS_SECONDS
        why = ""
        for address in list(self._addresses):
            try:
                sock = await _connect(address, self.proxy.port)
            except OSError as error:
                why = _words(error)
            else:
                self._addresses.sort(key=address.__ne__)
                return sock
        self._stale_at = 0.0
        raise self._unreachable(f"cannot be reached ({why})")

    def _unreachable(self, why: str) -> ProxyFailure:
        return ProxyFailure(Reason.PROXY_UNREACHABLE, f"the proxy {self.proxy} {why}")


async def _connect(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
        on_failure.pop_all()
    return sock


async def _read_head(sock: socket.socket) -> bytes:
    """Read no byte past the head, since the greeting of a server that speaks first may follow at once."""
    head = b""
    while len(head) < HEAD_BYTES:
        head += await asyncio.get_running_loop().sock_recv(sock, 1) or _closed()
        if not _END_OF_HEAD.search(head[-4:]):
            with contextlib.suppress(BlockingIOError):
                waiting = sock.recv(HEAD_BYTES, socket.MSG_PEEK)
                end = _END_OF_HEAD.search(head + waiting)
                head += sock.recv(end.end() - len(head) if end else len(waiting))
        if _END_OF_HEAD.search(head[-4:]) or not head.startswith(b"HTTP/"[: len(head)]):
            return head
    raise ConnectionError(f"its head is over {HEAD_BYTES} bytes")


def _closed() -> bytes:
    raise ConnectionError("it closed the connection")


def _words(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return (error.reason or "no reason given").lower().replace("_", " ")
    if error.errno:
        return os.strerror(error.errno)
    return str(error) or "timed out"
