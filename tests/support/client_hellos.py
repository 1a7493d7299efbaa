"""Builds ClientHellos, by hand or by OpenSSL."""

import contextlib
import ssl


def vector(content, width):
    return len(content).to_bytes(width) + content


def extension(kind, content):
    return kind.to_bytes(2) + vector(content, 2)


def server_name(*names):
    return extension(0, vector(b"".join(b"\0" + vector(name, 2) for name in names), 2))


def message(*extensions):
    body = b"\x03\x03" + bytes(32) + vector(b"", 1) + vector(b"\x13\x01", 2) + vector(b"\0", 1)
    return b"\x01" + vector(body + vector(b"".join(extensions), 2), 3)


def records(handshake, size=16384):
    return b"".join(
        b"\x16\x03\x01" + vector(handshake[at : at + size], 2) for at in range(0, len(handshake), size)
    )


def openssl_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()
