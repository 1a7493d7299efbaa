"""The program that system tests run inside a sandbox. It does what each line of its input asks.

A line of input is the JSON list `[action, arguments, options]`. The answer is one line, either
`["result", value]` or `["failure", error name, description]`. `tests.support.agent` is the other end.

It runs on the system's Python, also inside QEMU guests, so it may import only the standard library.
Every wait has a limit. Passing the limit is the failure `TimeoutError`, which tests never take for a refusal.
"""

import collections
import contextlib
import errno
import http.client
import itertools
import json
import os
import select
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

TIMEOUT = 30
TIMED_OUT = "TimeoutError"
NETWORK_ERRORS = (OSError, http.client.HTTPException)
SO_MAX_PACING_RATE = 47
TCP_FASTOPEN_NO_COOKIE = 34

ACTIONS = {}
_kept = {}
_handles = itertools.count()


def action(function):
    ACTIONS[function.__name__] = function
    return function


@action
def run_id():
    """Return the id that `ebpf-egress run` put in the environment, if any."""
    return os.environ.get("EBPF_EGRESS_RUN_ID")


@action
def command(*words):
    """Run a program, and return its exit status, output and error output."""
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)
    return done.returncode, done.stdout, done.stderr


@action
def each(name, argument_lists, threads=1):
    """Do one action many times, and count each result or error name. A list of addresses counts as "ok"."""
    with ThreadPoolExecutor(threads) as pool:
        answers = pool.map(lambda arguments: _perform(name, arguments, {})[1], argument_lists)
        return collections.Counter("ok" if isinstance(answer, list) else str(answer) for answer in answers)


@action
def resolve(name, version=None):
    """Return the addresses of a name, of both IP versions unless one is given."""
    family = {None: socket.AF_UNSPEC, 4: socket.AF_INET, 6: socket.AF_INET6}[version]
    return sorted({found[4][0] for found in socket.getaddrinfo(name, None, family, socket.SOCK_STREAM)})


# These actions work on sockets that stay open between calls. A test names one by its handle.


@action
def connect(host, port, protocol="tcp", server_name=None, timeout=TIMEOUT):
    """Open a "tcp", "udp" or "tls" socket and return its handle.

    A `server_name` implies TLS, and is sent as the SNI in place of `host`. The empty string sends no SNI.
    """
    return _keep(_open(host, port, protocol, server_name, timeout))


@action
def listen(address, port=0):
    """Open a TCP listener, and return its handle and its port."""
    server = socket.create_server((address, port), family=_family(address))
    server.settimeout(TIMEOUT)
    return _keep(server), server.getsockname()[1]


@action
def accept(handle):
    sock, _ = _kept[handle].accept()
    sock.settimeout(TIMEOUT)
    return _keep(sock)


@action
def can_accept(handle):
    """Say whether a connection is waiting at a listener."""
    return bool(select.select([_kept[handle]], [], [], 0)[0])


@action
def close(handle):
    _kept.pop(handle).close()


@action
def send(handle, data):
    _kept[handle].sendall(_bytes(data))
    return "ok"


@action
def receive(handle, size):
    """Return exactly `size` bytes."""
    return _read(_kept[handle], size)


@action
def exchange(handle, data="hello", timeout=TIMEOUT):
    """Send data to an echo server. Return "ok" if the same comes back, and otherwise what came."""
    _kept[handle].settimeout(timeout)
    return _exchange(_kept[handle], _bytes(data))


@action
def await_end(handle, seconds=0):
    """Block on an idle connection. This fails when the connection is reset, which is due within `seconds`."""
    _kept[handle].settimeout(seconds + TIMEOUT)
    return _read(_kept[handle], 1)


@action
def push(handle, size):
    """Try to send `size` bytes, and give up once nothing has moved for half a second."""
    _kept[handle].settimeout(0.5)
    with contextlib.suppress(OSError):
        for _ in range(0, size, 65536):
            _kept[handle].sendall(bytes(65536))


@action
def pass_socket(handle, path):
    """Give a socket away to the Unix listener at `path`."""
    with _kept.pop(handle) as sock, socket.socket(socket.AF_UNIX) as channel:
        channel.connect(path)
        socket.send_fds(channel, [b"."], [sock.fileno()])


# Each of these actions opens a socket of its own.


@action
def echo(host, port, data="hello", protocol="tcp", server_name=None, timeout=TIMEOUT):
    """Do `connect` and `exchange`, and close the socket."""
    with _open(host, port, protocol, server_name, timeout) as sock:
        return _exchange(sock, _bytes(data))


@action
def echo_writes(host, port, writes, protocol="tcp", mss=0, paced=False):
    """Do as `echo` does, but make each write by itself, in TCP segments of at most `mss` bytes.

    With `paced`, the segments leave in the small bursts of a real network.
    """
    with socket.socket(_family(host), socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as sock:
        sock.settimeout(TIMEOUT)
        if protocol == "tcp":
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mss)
        if paced:
            sock.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, 1_000_000)
        sock.connect((host, port))
        for write in writes:
            sock.sendall(write)
            if paced:
                time.sleep(0.002)  # The gap is part of the traffic's shape: it keeps TCP from merging writes.
        return _expect(sock, b"".join(writes))


@action
def fast_open(address, port):
    """Do as `echo` does, but put the data in the SYN, with no call to connect()."""
    with socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1)
        sock.sendto(b"hello", socket.MSG_FASTOPEN, (address, port))
        sock.settimeout(TIMEOUT)
        return _expect(sock, b"hello")


@action
def deliver(host, port, data):
    """Send these bytes and no more, and read until the peer closes."""
    with _open(host, port) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(65536):
            pass
    return "closed"


@action
def upload_at_once(destinations, size):
    """Connect to each destination, and then send to all together, each from a process of its own.

    The result says for each upload whether it was "sent", was "stopped" or "hung".
    """
    start_reader, start_writer = os.pipe()
    children = []
    for destination in destinations:
        sock = _kept[connect(*destination)]
        if not (child := os.fork()):
            os.close(start_writer)
            os.read(start_reader, 1)
            try:
                sock.sendall(bytes(size))
                sock.shutdown(socket.SHUT_WR)
                sock.recv(1)
            except OSError as error:
                os._exit(2 if isinstance(error, TimeoutError) else 1)
            os._exit(0)
        children.append(child)
    os.close(start_writer)
    os.close(start_reader)
    return [("sent", "stopped", "hung")[os.WEXITSTATUS(os.waitpid(child, 0)[1])] for child in children]


@action
def datagram(host, port, data="hello", connected=False, timeout=TIMEOUT):
    """Send one UDP datagram and return the reply."""
    with _sent_datagram(host, port, data, connected) as sock:
        sock.settimeout(timeout)
        return sock.recv(65535)


@action
def send_datagram(host, port, data="hello", connected=False):
    """Send one UDP datagram, and wait for no reply."""
    with _sent_datagram(host, port, data, connected):
        return "ok"


@action
def flood_dns(server, count):
    """Send this many distinct malformed messages to a DNS server, going on past any refusal."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for number in range(count):
            with contextlib.suppress(OSError):
                sock.sendto(number.to_bytes(4), (server, 53))
    return "ok"


@action
def ping(address):
    """Send one ICMP echo request, from a socket that needs no privilege."""
    protocol, kind = (socket.IPPROTO_ICMPV6, 128) if ":" in address else (socket.IPPROTO_ICMP, 8)
    with socket.socket(_family(address), socket.SOCK_DGRAM, protocol) as sock:
        sock.sendto(bytes([kind]) + bytes(7) + b"hello", (address, 0))


# These actions speak HTTP/1.1.


@action
def request(method, url, body=None, on=None, address=None, content_type="application/json", timeout=TIMEOUT):
    """Make a request and return its status.

    It goes over the socket whose handle is `on`, or else over a new one to `address` or to the URL's host.
    """
    with contextlib.nullcontext(_kept[on]) if on is not None else _open_url(url, address, timeout) as sock:
        response = _respond(sock, method, url, body, content_type)
        response.read()
        return response.status


@action
def get(host, path="/", address=None):
    """Make a GET without TLS. Return 200, or else the reason that the broker gave for its denial."""
    url = f"http://{host}{path}"
    with _open_url(url, address) as sock:
        response = _respond(sock, "GET", url)
        body = response.read()
    return 200 if response.status == 200 else json.loads(body)["reason"]


@action
def call_broker(path, document):
    """Post a document to the broker's API, and return the status."""
    return request("POST", os.environ["EBPF_EGRESS_BROKER"] + path, json.dumps(document))


@action
def start_download(url):
    """Make a GET, read the first byte of its body, and return a handle for `finish_download`."""
    with _open_url(url) as sock:  # The connection stays open for as long as the response does.
        response = _respond(sock, "GET", url)
    response.read(1)
    return _keep(response)


@action
def finish_download(handle):
    _kept[handle].read()
    return "ok"


def _keep(thing):
    _kept[handle := next(_handles)] = thing
    return handle


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


def _family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _open(host, port, protocol="tcp", server_name=None, timeout=TIMEOUT):
    if protocol == "udp":
        sock = socket.socket(_family(host), socket.SOCK_DGRAM)
        sock.settimeout(timeout)
        sock.connect((host, port))
        return sock
    sock = socket.create_connection((host, port), timeout)
    if protocol == "tcp" and server_name is None:
        return sock
    name = host if server_name is None else server_name
    context = ssl.create_default_context()
    context.check_hostname = bool(name)
    return context.wrap_socket(sock, server_hostname=name or None)


def _open_url(url, address=None, timeout=TIMEOUT):
    parts = urlsplit(url)
    default_port, server_name = (443, parts.hostname) if parts.scheme == "https" else (80, None)
    return _open(address or parts.hostname, parts.port or default_port, "tcp", server_name, timeout)


def _respond(sock, method, url, body=None, content_type=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.sock = sock
    connection.request(method, parts.path, body, {"Content-Type": content_type} if body else {})
    return connection.getresponse()


@contextlib.contextmanager
def _sent_datagram(host, port, data, connected):
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as sock:
        if connected:
            sock.connect(address)
            sock.send(_bytes(data))
        else:
            sock.sendto(_bytes(data), address)
        yield sock


def _exchange(sock, data):
    sock.sendall(data)
    return _expect(sock, data)


def _expect(sock, data):
    reply = _read(sock, len(data))
    return "ok" if reply == data else reply


def _read(sock, size):
    data = bytearray()
    while len(data) < size:
        if not (chunk := sock.recv(size - len(data))):
            raise ConnectionError("closed by the other end")
        data += chunk
    return bytes(data)


def _error_name(error):
    if isinstance(error, TimeoutError):
        return TIMED_OUT
    if isinstance(error, socket.gaierror):
        return "SERVFAIL" if error.errno == socket.EAI_AGAIN else "unresolved"
    if isinstance(error, ssl.SSLError | http.client.HTTPException):
        return type(error).__name__
    return errno.errorcode.get(error.errno, type(error).__name__)


def _perform(name, arguments, options):
    try:
        return "result", ACTIONS[name](*arguments, **options)
    except ssl.SSLCertVerificationError:
        raise  # The wrong server answered. That must not pass for a refusal, so it ends the agent.
    except NETWORK_ERRORS as error:
        return "failure", _error_name(error), repr(error)


def encode(message):
    """Return a message as a line of JSON, in which bytes become `{"hex": ...}` and paths become text."""

    def convert(value):
        return {"hex": value.hex()} if isinstance(value, bytes) else os.fspath(value)

    return json.dumps(message, default=convert) + "\n"


def decode(line):
    def convert(value):
        return bytes.fromhex(value["hex"]) if value.keys() == {"hex"} else value

    return json.loads(line, object_hook=convert)


if __name__ == "__main__":
    for line in sys.stdin:
        print(encode(_perform(*decode(line))), end="", flush=True)
