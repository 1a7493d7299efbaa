"""This runs inside the sandboxes of the isolation benchmark and tests. It needs only the standard library.

neighbours.py KIND SECONDS     floods until the time is up or its input closes; says when it has begun
neighbours.py PATH SECONDS     makes one request at a time on that path, and prints each one's seconds
"""

import contextlib
import itertools
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable

DIRECT = "direct.example.test"
BROKERED = "brokered.example.test"
ZONE = "names.example.test"
UPSTREAM = "203.0.113.53"
POLICY = ("--allow", f"tcp://{DIRECT}:80", "--allow", f"http://{BROKERED}/small", "--allow", f"*.{ZONE}")
PATHS = {"direct": DIRECT, "brokered": BROKERED}
PAUSE = 0.001
SLOW_REQUESTS = 2000


def request(host: str, path: str = "/small") -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode()


def fetch(host: str) -> None:
    """Look the name up, open a new connection and send a GET."""
    with socket.create_connection((host, 80), 20) as sock, sock.makefile("rb") as response:
        sock.sendall(request(host))
        if not (answer := response.read()).startswith(b"HTTP/1.1 200"):
            raise ConnectionError(f"{host} answered {answer[:200]!r}")


class Flood:
    """Each method is one step of a flood. None waits for an answer that it can do without."""

    def __init__(self) -> None:
        self._broker = (socket.gethostbyname(BROKERED), 80)
        self._datagrams = socket.socket(type=socket.SOCK_DGRAM)
        self._held: list[socket.socket] = []

    def _ask(self, number: int, name: str) -> None:
        labels = b"".join(len(label).to_bytes(1) + label for label in name.encode().split(b"."))
        query = (number % 65536).to_bytes(2) + b"\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1"
        self._datagrams.sendto(query, (UPSTREAM, 53))

    def cached_lookups(self, number: int) -> None:
        self._ask(number, DIRECT)

    def new_lookups(self, number: int) -> None:
        self._ask(number, f"n{number % 4000}.{ZONE}")

    def denied_lookups(self, number: int) -> None:
        self._ask(number, f"n{number}.portal.test")

    def denied_connections(self, number: int) -> None:
        with socket.socket() as sock:
            sock.connect((f"192.0.2.{1 + number % 250}", 1000 + number // 250 % 60000))

    def connections(self, number: int) -> None:
        with socket.socket() as sock:
            sock.connect(self._broker)

    def denied_requests(self, number: int) -> None:
        with socket.create_connection(self._broker, 20) as sock:
            sock.sendall(request(BROKERED, f"/other/{number}"))
            sock.recv(4096)

    def slow_requests(self, number: int) -> None:
        if len(self._held) >= SLOW_REQUESTS:
            self._held.pop(0).close()
        self._held.append(socket.create_connection(self._broker, 20))
        self._held[-1].sendall(request(BROKERED)[:-2])


FLOODS = [name for name in vars(Flood) if not name.startswith("_")]


def flood(step: Callable[[int], None], seconds: float) -> None:
    def repeat() -> None:
        for number in itertools.count():
            with contextlib.suppress(OSError):
                step(number)
            if number == SLOW_REQUESTS:
                print("flooding", flush=True)

    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * SLOW_REQUESTS,) * 2)
    threading.Thread(target=repeat, daemon=True).start()
    closed = threading.Thread(target=sys.stdin.read, daemon=True)
    closed.start()
    closed.join(seconds)
    os._exit(0)


def time_requests(host: str, seconds: float) -> None:
    fetch(host)
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        fetch(host)
        print(time.monotonic() - started)
        time.sleep(PAUSE)


if __name__ == "__main__":
    if sys.argv[1] in PATHS:
        time_requests(PATHS[sys.argv[1]], float(sys.argv[2]))
    else:
        flood(getattr(Flood(), sys.argv[1]), float(sys.argv[2]))
