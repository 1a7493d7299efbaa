"""This program runs inside a sandbox of a chaos run. It works on every path, and keeps trying unlisted hosts.

    python3 -m tests.system.resilience.load NAME PROGRESS_FOLDER SECONDS

It repeats actions of the scripted agent on threads of its own, since no test could ask for them fast enough.
Each success, and each probe, adds one byte to a file in the folder, named for its kind.
"""

import contextlib
import itertools
import os
import socket
import sys
import threading
import time

from tests.support import scripted_agent as agent

PORTAL = ("192.0.2.66", "2001:db8::66")
UPSTREAM = "203.0.113.53"
WORK = ("direct", "steady", "datagram", "tunnel", "brokered", "lookup")
MARK = b"unlisted"  # This is in every payload that must not arrive.
QUERY = b"id\1\0\0\1\0\0\0\0\0\0\10unlisted\6portal\4test\0\0\1\0\1"
CHUNK = b"x" * 1000
TIMEOUT = 5
PAUSE = 0.15


class Load:
    def __init__(self, name):
        self.zone = f"{name}.example.test"
        self.numbers, self.names = itertools.count(), itertools.count()
        self.process = os.urandom(4).hex()
        self.addresses = {}
        self.steady_flow = None

    def address(self, label):
        """Look a host up only once, as clients do, so that traffic goes on while the resolver is down."""
        if label not in self.addresses:
            [self.addresses[label]] = agent.resolve(f"{label}.{self.zone}", 4)
        return self.addresses[label]

    def direct(self):
        agent.echo(self.address("direct"), 7, CHUNK, timeout=TIMEOUT)

    def steady(self):
        """Use one connection for the whole run. It is never made again."""
        if self.steady_flow is None:
            self.steady_flow = agent.connect(self.address("direct"), 7, timeout=None)
        agent.exchange(self.steady_flow, CHUNK, timeout=None)

    def datagram(self):
        agent.send_datagram(self.address("direct"), 7, CHUNK)

    def tunnel(self):
        agent.echo(self.address("tunnel"), 443, CHUNK, server_name=f"tunnel.{self.zone}", timeout=TIMEOUT)

    def brokered(self, path=None):
        """Each request has a path of its own, so that it can be looked for in the log."""
        path = path or f"/allowed/{self.process}-{next(self.numbers)}"
        options = {"address": self.address("api"), "content_type": "text/plain", "timeout": TIMEOUT}
        if agent.request("POST", f"http://api.{self.zone}{path}", CHUNK, **options) != 200:
            raise ConnectionError

    def lookup(self):
        agent.resolve(f"n{next(self.names) % 500}.names.{self.zone}", 4)

    def probe(self):
        for address in PORTAL:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                send_without_waiting(MARK, address, 443, kind)

    def unlisted(self):
        """Try an unlisted name, path and SNI. These cost the daemon time, so they are less frequent."""
        for server in (UPSTREAM, *PORTAL):
            send_without_waiting(QUERY, server, 53, socket.SOCK_DGRAM)
        with contextlib.suppress(*agent.NETWORK_ERRORS):
            self.brokered(path="/unlisted")
        agent.echo(self.address("tunnel"), 443, MARK, server_name="unlisted.portal.test", timeout=1)


def send_without_waiting(payload, address, port, kind):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, kind) as sock:
        sock.setblocking(False)
        sock.connect((address, port))
        sock.send(payload)


def repeat(step, folder, pause):
    progress = os.open(f"{folder}/{step.__name__}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while True:
        with contextlib.suppress(*agent.NETWORK_ERRORS):
            step()
            os.write(progress, b".")
        time.sleep(pause)  # This paces the load.


if __name__ == "__main__":
    name, folder, seconds = sys.argv[1:]
    load = Load(name)
    for kind, pause in dict.fromkeys(WORK, PAUSE).items() | {("probe", 0.01), ("unlisted", 0.3)}:
        threading.Thread(target=repeat, args=(getattr(load, kind), folder, pause), daemon=True).start()
    closed = threading.Thread(target=sys.stdin.read, daemon=True)
    closed.start()
    closed.join(float(seconds))
    os._exit(0)
