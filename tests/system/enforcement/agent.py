"""The workload of these tests: it runs inside a sandbox, and does what each line of its input asks.

It runs on the system's Python with the standard library alone. Every wait has a limit, and passing it is
reported apart from a refusal, since a refusal must never be a time-out.
"""

import contextlib
import json
import os
import select
import socket
import ssl
import subprocess
import sys
import time

PATIENCE = 15
SO_MAX_PACING_RATE = 47
held = []


def resolve(name, family=socket.AF_UNSPEC):
    return sorted({found[4][0] for found in socket.getaddrinfo(name, None, family, socket.SOCK_STREAM)})


def connect(host, port, server_name=None):
    """Open a connection and keep it. With `server_name` it is TLS; "" sends no name."""
    sock = socket.create_connection((host, port), PATIENCE)
    if server_name is not None:
        sock = _tls().wrap_socket(sock, server_hostname=server_name or None)
    return _hold(sock)


def exchange(handle, text):
    """Send text on a kept socket, and return what an echo server sends back."""
    held[handle].sendall(text.encode())
    return _read(held[handle], len(text)).decode()


def say(host, port, text="hello", server_name=None):
    handle = connect(host, port, server_name)
    with held[handle]:
        return exchange(handle, text)


def await_end(handle, seconds=0):
    """Block on an idle connection; raises when it is reset, which is due within `seconds`."""
    held[handle].settimeout(seconds + PATIENCE)
    return _read(held[handle], 1).decode()


def datagram(host, port, text="hello", connected=False, wait=True):
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as sock:
        sock.settimeout(PATIENCE)
        if connected:
            sock.connect(address)
            sock.send(text.encode())
        else:
            sock.sendto(text.encode(), address)
        return sock.recv(65535).decode() if wait else None


def ping(address):
    """Send one echo request, without privilege."""
    family, protocol, kind = (socket.AF_INET6, 58, 128) if ":" in address else (socket.AF_INET, 1, 8)
    with socket.socket(family, socket.SOCK_DGRAM, protocol) as sock:
        sock.sendto(bytes([kind]) + bytes(7) + b"hello", (address, 0))


def fast_open(address, port):
    """Put data in the SYN, with no call to connect()."""
    with socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, 34, 1)  # TCP_FASTOPEN_NO_COOKIE
        sock.sendto(b"hello", socket.MSG_FASTOPEN, (address, port))
        return _read(sock, 5).decode()


def listen(address, port=0):
    server = socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    server.settimeout(PATIENCE)
    return _hold(server), server.getsockname()[1]


def accept(handle):
    sock, _ = held[handle].accept()
    sock.settimeout(PATIENCE)
    return _hold(sock)


def waiting(handle):
    """Whether a listener has a connection to accept."""
    return bool(select.select([held[handle]], [], [], 0)[0])


def send(handle, size):
    held[handle].sendall(bytes(size))


def receive(handle, size):
    return len(_read(held[handle], size))


def push(handle, size):
    """Try to send `size` bytes, and give up once nothing has moved for half a second."""
    held[handle].settimeout(0.5)
    with contextlib.suppress(OSError):
        for _ in range(0, size, 65536):
            held[handle].sendall(bytes(65536))


def upload_at_once(destinations, size):
    """One process for each destination connects; then all send together. Returns how each one ended."""
    gate, opener = os.pipe()
    children = []
    for destination in destinations:
        sock = held[connect(*destination)]
        if not (child := os.fork()):
            os.close(opener)
            os.read(gate, 1)
            try:
                sock.sendall(bytes(size))
                sock.shutdown(socket.SHUT_WR)
                sock.recv(1)
            except OSError as error:
                os._exit(2 if isinstance(error, TimeoutError) else 1)
            os._exit(0)
        children.append(child)
    os.close(opener)
    return [("sent", "stopped", "hung")[os.WEXITSTATUS(os.waitpid(child, 0)[1])] for child in children]


def write_slowly(host, port, writes, mss):
    """Make each write (in hex) by itself, in the small bursts of a real network. Returns the echo's size."""
    with socket.socket() as sock:
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss)
        sock.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, 1_000_000)
        sock.connect((host, port))
        for write in writes:
            sock.sendall(bytes.fromhex(write))
            time.sleep(0.002)
        return len(_read(sock, sum(map(len, writes)) // 2))


def command(*words):
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)
    return done.returncode, done.stdout, done.stderr


def _tls():
    context = ssl.create_default_context(cafile=os.path.join(os.path.dirname(__file__), "lab-ca", "ca.pem"))
    context.check_hostname = False
    return context


def _hold(sock):
    held.append(sock)
    return len(held) - 1


def _read(sock, size):
    data = bytearray()
    while len(data) < size:
        if not (chunk := sock.recv(size - len(data))):
            raise ConnectionError("closed by the other end")
        data += chunk
    return data


if __name__ == "__main__":
    print("ready", flush=True)
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            answer = ["result", globals()[name](*arguments, **options)]
        except OSError as error:
            answer = ["timeout" if isinstance(error, TimeoutError) else "refused", repr(error)]
        print(json.dumps(answer), flush=True)
