"""Runs inside a sandbox under chaos: work on every path, beside a constant probe at an unlisted host.

    load.py NAME PROGRESS_FOLDER SECONDS

Each success, and each probe, adds one byte to a file in the folder, named for its kind.
"""

import contextlib
import http.client
import itertools
import os
import socket
import ssl
import sys
import threading
import time

PORTAL = ("192.0.2.66", "2001:db8::66")
UPSTREAM = "203.0.113.53"
WORK = ("direct", "steady", "datagram", "tunnel", "brokered", "lookup")
MARK = b"unlisted"  # in all that must not arrive
QUERY = b"id\1\0\0\1\0\0\0\0\0\0\10unlisted\6portal\4test\0\0\1\0\1"
CHUNK = b"x" * 1000
PATIENCE = 5
PAUSE = 0.15


class Load:
    def __init__(self, name):
        self.zone = f"{name}.example.test"
        self.numbers = itertools.count()
        self.addresses = {}
        self.held = None
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.tls.load_default_certs()

    def address(self, label):
        """Kept, as clients do, so that the kernel's paths are busy while the resolver is down."""
        if label not in self.addresses:
            self.addresses[label] = socket.gethostbyname(f"{label}.{self.zone}")
        return self.addresses[label]

    def direct(self):
        with socket.create_connection((self.address("direct"), 7), PATIENCE) as sock:
            echo(sock)

    def steady(self):
        """One connection for the whole run: it is never made again."""
        self.held = self.held or socket.create_connection((self.address("direct"), 7))
        echo(self.held)

    def datagram(self):
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(CHUNK, (self.address("direct"), 7))

    def tunnel(self):
        raw = socket.create_connection((self.address("tunnel"), 443), PATIENCE)
        with self.tls.wrap_socket(raw, server_hostname=f"tunnel.{self.zone}") as sock:
            echo(sock)

    def brokered(self, method="POST", path="/allowed"):
        with contextlib.closing(http.client.HTTPConnection(self.address("api"), timeout=PATIENCE)) as client:
            client.request(method, path, CHUNK, {"Host": f"api.{self.zone}", "Content-Type": "text/plain"})
            if client.getresponse().status != 200:
                raise ConnectionError

    def lookup(self):
        socket.gethostbyname(f"n{next(self.numbers) % 500}.names.{self.zone}")

    def probe(self):
        for address in PORTAL:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                throw(MARK, address, 443, kind)

    def trespass(self):
        """An unlisted name, path and server name. These cost the daemon time, so they are less frequent."""
        for server in (UPSTREAM, *PORTAL):
            throw(QUERY, server, 53, socket.SOCK_DGRAM)
        with contextlib.suppress(OSError, http.client.HTTPException):
            self.brokered(path="/unlisted")
        with contextlib.suppress(OSError), socket.create_connection((self.address("tunnel"), 443), 1) as raw:
            self.tls.wrap_socket(raw, server_hostname="unlisted.portal.test").close()


def throw(payload, address, port, kind):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, kind) as sock:
        sock.setblocking(False)
        sock.connect((address, port))
        sock.send(payload)


def echo(sock):
    sock.sendall(CHUNK)
    if not sock.recv(len(CHUNK)):
        raise ConnectionError


def repeat(step, folder, pause):
    progress = os.open(f"{folder}/{step.__name__}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while True:
        with contextlib.suppress(OSError, http.client.HTTPException):
            step()
            os.write(progress, b".")
        time.sleep(pause)


if __name__ == "__main__":
    name, folder, seconds = sys.argv[1:]
    load = Load(name)
    for kind, pause in dict.fromkeys(WORK, PAUSE).items() | {("probe", 0.01), ("trespass", 0.3)}:
        threading.Thread(target=repeat, args=(getattr(load, kind), folder, pause), daemon=True).start()
    closed = threading.Thread(target=sys.stdin.read, daemon=True)
    closed.start()
    closed.join(float(seconds))
    os._exit(0)
