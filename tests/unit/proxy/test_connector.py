"""A scripted proxy on the loopback address answers CONNECT in the ways that real ones do."""

import asyncio
import contextlib
import socket
import threading

import pytest

from ebpf_egress.lab.authority import Authority
from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.model.reasons import Reason
from ebpf_egress.proxy.connector import ProxyConnector
from ebpf_egress.proxy.messages import ProxyFailure, own_answer
from tests.support.dns import on_loop

OPENED = b"HTTP/1.1 200 Connection established\r\n\r\n"


@contextlib.contextmanager
def scripted(answer, context=None, userinfo="me:s3cret"):
    """Serve one connection: read the request, and leave the rest to `answer(sock, request)`."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as plain:
            plain.settimeout(20)
            with context.wrap_socket(plain, server_side=True) if context else plain as sock:
                answer(sock, sock.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield UpstreamProxy("https" if context else "http", *listener.getsockname(), userinfo)


async def read_all(sock):
    received = b""
    while piece := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
        received += piece
    return received


@pytest.mark.parametrize("head", [OPENED, b"HTTP/1.0 200 OK\n\n", b"HTTP/1.1 100 Continue\r\n\r\n" + OPENED])
@pytest.mark.parametrize("step", [1, 7, 1000])
@on_loop
async def test_what_follows_the_head_is_left_for_the_tunnel(head, step):
    whole, asked = head + b"SSH-2.0\r\n\r\nmore", []

    def answer(sock, request):
        asked.append(request)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(whole), step):
            sock.sendall(whole[start : start + step])

    with scripted(answer) as proxy, await ProxyConnector(proxy, None).tunnel("2001:db8::1", 22) as sock:
        assert await read_all(sock) == b"SSH-2.0\r\n\r\nmore"
    assert asked[0].startswith(b"CONNECT [2001:db8::1]:22 HTTP/1.1\r\nHost: [2001:db8::1]:22\r\n")
    assert b"\r\nProxy-Authorization: Basic bWU6czNjcmV0\r\n" in asked[0]


@pytest.mark.parametrize(
    ("reply", "reason", "cause"),
    [
        (
            b"HTTP/1.1 407 s3cret\r\nProxy-Authenticate: Basic x\r\n\r\n",
            "PROXY_AUTH_FAILED",
            "does not accept",
        ),
        (
            b"HTTP/1.1 407 \r\nProxy-Authenticate: NTLM\r\nproxy-authenticate: Negotiate\r\n\r\n",
            "PROXY_AUTH_FAILED",
            "only Basic",
        ),
        (b"HTTP/1.1 302 Found\r\nLocation: /login?s3cret\r\n\r\n", "PROXY_REFUSED", "answered 302"),
        (
            b"HTTP/1.1 504 x\r\nProxy-Status: p; error=dns_timeout\r\n\r\n",
            "ORIGIN_UNREACHABLE",
            "(dns_timeout)",
        ),
        (b"SSH-2.0-OpenSSH\r\n", "PROXY_UNREACHABLE", "does not answer in HTTP"),
        (b"HTTP/1.1 200 OK\r\n", "PROXY_UNREACHABLE", "it closed the connection"),
        (b"HTTP/1.1 200 OK\r\n" + b"x" * 70_000, "PROXY_UNREACHABLE", "its head is over"),
    ],
    ids=["password", "ntlm", "portal", "timeout", "not-http", "cut", "endless"],
)
@on_loop
async def test_a_failure_names_the_proxy_and_the_cause_and_quotes_nothing(reply, reason, cause):
    with scripted(lambda sock, _: sock.sendall(reply)) as proxy, pytest.raises(ProxyFailure) as failure:
        await ProxyConnector(proxy, None).tunnel("a.test", 443)
    assert failure.value.reason is Reason[reason]
    said = failure.value.strerror
    assert said.startswith(f"the proxy {proxy} ") and cause in said and "s3cret" not in said


def test_an_origins_own_error_is_not_taken_for_the_proxys():
    proxy = UpstreamProxy("http", "proxy", 3128)
    assert (
        own_answer(proxy, 403, {b"via": b"1.1 squid", b"proxy-status": b"proxy; received-status=403"}) is None
    )
    assert own_answer(proxy, 403, {b"x-squid-error": b"ERR_ACCESS_DENIED 0"}).reason is Reason.PROXY_REFUSED


@on_loop
async def test_an_https_proxy_is_verified_and_a_half_close_passes_through_it(tmp_path):
    authority, received = Authority(tmp_path), bytearray()

    def answer(sock, _):
        sock.sendall(OPENED)
        while piece := sock.recv(1 << 16):
            received.extend(piece)
        sock.sendall(b"x" * 1_000_000)
        sock.unwrap()

    with (
        scripted(answer, authority.server_context("127.0.0.1")) as proxy,
        pytest.raises(ProxyFailure, match=r"not trusted.*upstream_ca"),
    ):
        await ProxyConnector(proxy, None).tunnel("a.test", 443)

    with scripted(answer, authority.server_context("127.0.0.1")) as proxy:
        connector = ProxyConnector(proxy, str(authority.path))
        with await connector.tunnel("a.test", 443) as sock:
            await asyncio.get_running_loop().sock_sendall(sock, bytes(range(256)) * 4000)
            sock.shutdown(socket.SHUT_WR)
            assert await read_all(sock) == b"x" * 1_000_000
        await asyncio.gather(*connector.relays)
    assert received == bytes(range(256)) * 4000
