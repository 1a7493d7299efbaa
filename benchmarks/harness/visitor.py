"""One process moves from cgroup to cgroup and does one thing in each, so that none has to be started.

Run as a script, it answers each JSON line of input with one of output. `Visitor` drives it.
"""

import contextlib
import json
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ebpf_egress.lab import Lab


class Visitor:
    def __init__(self, lab: "Lab") -> None:
        self._process = lab.popen(sys.executable, "-I", __file__)

    def __call__(self, cgroup: Path | None, action: str, *arguments: object) -> Any:
        assert self._process.stdout and self._process.stderr
        print(json.dumps([cgroup and str(cgroup), action, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{action} failed: {self._process.stderr.read()}")
        return json.loads(line)


def resolve(*names: str) -> int:
    return sum(len(socket.getaddrinfo(name, 0, socket.AF_INET, socket.SOCK_STREAM)) for name in names)


def overspend(address: str, port: int, size: int) -> float:
    """Send a datagram that is larger than the budget, and return the time just before."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock, contextlib.suppress(PermissionError):
        started = time.monotonic()
        sock.sendto(bytes(size), (address, port))
        raise RuntimeError("the datagram was not refused")
    return started


def refused_connect(address: str, port: int) -> float:
    with socket.socket() as sock, contextlib.suppress(PermissionError):
        started = time.monotonic()
        sock.connect((address, port))
        raise RuntimeError("the connection was not refused")
    return time.monotonic() - started


def refused_hello(host: str, server_name: str) -> float:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with (
        socket.create_connection((host, 443), 10) as sock,
        contextlib.suppress(ConnectionError, ssl.SSLEOFError),
    ):
        started = time.monotonic()
        context.wrap_socket(sock, server_hostname=server_name)
        raise RuntimeError("the ClientHello was not refused")
    return time.monotonic() - started


def timed(pause: float, *command: str) -> float:
    time.sleep(pause)
    started = time.monotonic()
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.monotonic() - started


if __name__ == "__main__":
    here = None
    for request in sys.stdin:
        cgroup, action, arguments = json.loads(request)
        if cgroup != here:
            Path(here := cgroup, "cgroup.procs").write_text("0")
        print(json.dumps(globals()[action](*arguments)), flush=True)
