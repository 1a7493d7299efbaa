"""Runs inside a sandbox and does as the test says: one JSON call a line in, one result a line out.

A failed call's result is the name of its error. Only the standard library is at hand here.
"""

import collections
import contextlib
import errno
import http.client
import json
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 20
CALLS = {}
held = {}


def call(function):
    def attempt(*args):
        try:
            return function(*args)
        except socket.gaierror as error:
            return "SERVFAIL" if error.errno == socket.EAI_AGAIN else "unresolved"
        except (OSError, http.client.HTTPException) as error:
            return errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)

    CALLS[function.__name__] = attempt
    return function


@call
def ready():
    return "ok"


@call
def resolve(name, family=0):
    found = socket.getaddrinfo(name, None, {4: socket.AF_INET, 6: socket.AF_INET6}.get(family, 0))
    return sorted({entry[4][0] for entry in found})


def _dial(host, port, server_name=None):
    sock = socket.create_connection((host, port), PATIENCE)
    return (
        ssl.create_default_context().wrap_socket(sock, server_hostname=server_name) if server_name else sock
    )


def _echo(sock, size):
    sock.sendall(b"x" * size)
    while size:
        if not (chunk := sock.recv(size)):
            return "closed"
        size -= len(chunk)
    return "ok"


@call
def echo(host, port, size=1, server_name=None):
    """Connect, send `size` bytes and read them back."""
    with _dial(host, port, server_name) as sock:
        return _echo(sock, size)


@call
def hold(key, host, port, server_name=None):
    held[key] = _dial(host, port, server_name)
    return "ok"


@call
def echo_held(key, size=1, patience=PATIENCE):
    held[key].settimeout(patience)
    return _echo(held[key], size)


@call
def hold_datagrams(key, host, port):
    held[key] = socket.socket(type=socket.SOCK_DGRAM)
    held[key].connect((host, port))
    return "ok"


@call
def send_held(key, text):
    held[key].sendall(text.encode())
    return "ok"


@call
def read_held(key):
    return held[key].recv(65536).decode()


@call
def spray(server, count):
    """Send this many distinct scraps to a DNS server, going on past any refusal."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for number in range(count):
            with contextlib.suppress(OSError):
                sock.sendto(number.to_bytes(4), (server, 53))
    return "ok"


@call
def datagram(host, port, payload_hex="00", patience=None):
    """Send one datagram, and with `patience` wait for the reply."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.sendto(bytes.fromhex(payload_hex), (host, port))
        sock.settimeout(patience)
        return sock.recv(65535).hex() if patience else "ok"


@call
def deliver(host, port, payload_hex):
    """Send these bytes and no more, and read until the peer closes."""
    with _dial(host, port) as sock:
        sock.sendall(bytes.fromhex(payload_hex))
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(65536):
            pass
        return "closed"


@call
def get(host, path="/", address=None):
    """The HTTP status, or for a denial its reason."""
    connection = http.client.HTTPConnection(address or host, timeout=PATIENCE)
    try:
        connection.request("GET", path, headers={"Host": host})
        response = connection.getresponse()
        body = response.read()
        return response.status if response.status == 200 else json.loads(body)["reason"]
    finally:
        connection.close()


@call
def each(name, argument_lists, threads=1):
    """Make one call many times, and count the results."""
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(lambda args: CALLS[name](*args), argument_lists)
        return collections.Counter("ok" if isinstance(result, list) else str(result) for result in results)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *args = json.loads(line)
        print(json.dumps(CALLS[name](*args)), flush=True)
