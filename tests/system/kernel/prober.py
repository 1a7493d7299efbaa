"""Runs in a sandbox, on the system's Python. Each line of input is a list of calls, and gets their results.

A refusal is a result. A time-out is not: it ends the program, since nothing may hang.
"""

import json
import socket
import sys

PATIENCE = 20


def resolve(name):
    try:
        return sorted({found[4][0] for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)})
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise
        return []


def echoes(protocol, address, port, writes, mss=0):
    """Make each write (in hex) by itself. Does all of it come back?"""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    expected = bytes.fromhex("".join(writes))
    with socket.socket(family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as sock:
        sock.settimeout(PATIENCE)
        if protocol == "tcp":
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss)
        try:
            sock.connect((address, port))
            for write in writes:
                sock.sendall(bytes.fromhex(write))
            while expected and (chunk := sock.recv(65536)) and expected.startswith(chunk):
                expected = expected[len(chunk) :]
        except TimeoutError:
            sys.exit(f"{protocol} to {address} port {port} hung, with MSS {mss} and {writes!s:.400}")
        except OSError:
            return False
    return not expected


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(line)]), flush=True)
