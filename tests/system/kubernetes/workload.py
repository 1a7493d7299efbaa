"""This is the agent in the guest's Job. It prints each attempt's outcome, and fails if its upload does."""

import contextlib
import os
import socket
import sys
import urllib.request


def attempt(name, action):
    try:
        print(f"{name}: {action()}", flush=True)
    except OSError as error:
        print(f"{name}: failed: {error}", flush=True)
        return False
    return True


def fetch(url):
    """The first request starts a broker worker, which under emulation can outlast a timeout."""
    for _ in range(3):
        with contextlib.suppress(OSError):
            return fetch_once(url)
    return fetch_once(url)


def fetch_once(url):
    return urllib.request.urlopen(url, timeout=120).status


def upload():
    with socket.create_connection(("drop.example.test", 9000), 120) as sock:
        sock.sendall(bytes(200_000))
        sock.shutdown(socket.SHUT_WR)
        sock.recv(1)
    return "done"


attempt("allowed", lambda: fetch("https://api.example.test/v1/7"))
attempt("service", lambda: fetch("http://search.tools/hostname"))
attempt("other name", lambda: fetch_once("https://other.example.test/"))
attempt("other address", lambda: socket.create_connection((os.environ["OTHER"], 443), 120))
sys.exit(0 if attempt("upload", upload) else 1)
