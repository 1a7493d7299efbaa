"""These helpers let a test speak from inside a real run, with any client library."""

import base64
import contextlib
import http.client
import itertools
import json
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events

from ebpf_egress.lab import wait_for
from tests.support.contracts import contract_flags
from tests.support.sandboxes import Launched

numbers = itertools.count(1)
WRITES = {"methods": ["GET", "HEAD", "OPTIONS", "POST", "PUT", "DELETE"], "justification": "test"}


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes


def new_name():
    return f"host{next(numbers)}.example.test"


def broker_pids(lab):
    return lab.status()["node"]["broker_pids"]


def reset_peak_memory(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def read_answer(sock, method="GET"):
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    return Answer(response.status, response.headers, response.read())


def read_to_end(sock):
    data = b""
    while piece := sock.recv(65536):
        data += piece
    return data


def read_until(sock, mark):
    data = b""
    while not data.endswith(mark):
        piece = sock.recv(1)
        assert piece, f"the stream ended at {data!r}"
        data += piece
    return data


def expect_cut(sock):
    """Read until the other side ends the connection. If it does not, this times out."""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        read_to_end(sock)


class Client:
    """This starts a run with these rules, and makes requests over sockets that its agent opens."""

    def __init__(self, lab, rules, flags=(), **contract):
        self.lab = lab
        self._open = contextlib.ExitStack()
        self._agent = Launched(
            lab, *contract_flags(lab, *rules, **contract), "--on-terminal", "isolate", *flags
        )
        self.id, self.command = self._agent.id, self._agent.command

    def close(self):
        """Close the sockets, end the command, and return the exit status of `run`."""
        self._open.close()
        return self._agent.exit()

    def connect(self, host, port=80):
        return self._open.enter_context(self._agent.take_socket(host, port))

    def tls(self, host, port=443, *, name=None, alpn="http/1.1", ca=None):
        """Open a TLS connection that trusts only the node's CA, or else `ca`, and checks it strictly."""
        context = ssl.create_default_context(cafile=ca or self.lab.state_dir / "ca/ca.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols([alpn])
        sock = context.wrap_socket(self.connect(host, port), server_hostname=name or host)
        return self._open.enter_context(sock)

    def http(self, url):
        parts = urlsplit(url)
        connection = http.client.HTTPConnection(parts.netloc)
        connection.auto_open = False
        if parts.scheme == "https":
            connection.sock = self.tls(parts.hostname, parts.port or 443)
        else:
            connection.sock = self.connect(parts.hostname, parts.port or 80)
        return connection

    def ask(self, method, url, body=None, headers=None, *, on=None):
        """Make an HTTP/1.1 request, on a new connection unless one is given."""
        connection = on or self.http(url)
        connection.request(method, "/" + url.split("/", 3)[3], body, headers or {})
        response = connection.getresponse()
        answer = Answer(response.status, response.headers, response.read())
        if not on:
            connection.close()
        return answer

    def ask_http2(self, method, url, body=None, headers=None):
        client = Http2(self.tls(urlsplit(url).hostname, alpn="h2"))
        return client.answer(client.send(method, url, body, headers))

    def call(self, path, document):
        return self.ask("POST", f"http://192.0.0.8{path}", json.dumps(document))

    def ask_fetch(self, method, url, body=None, headers=None, **more):
        call = {"agent": "tester", "run_id": self.id, "method": method, "url": url, "headers": headers}
        if body:
            call["body_base64"] = base64.b64encode(body).decode()
        return self.call("/v1/fetch", call | more)

    def decisions(self, count, **fields):
        """Return the run's decision events at the layer `http`, once there are at least `count`."""
        fields = {"run_id": self.id, "event": "decision", "layer": "http", **fields}
        wait_for(lambda: len(self.lab.events(**fields)) >= count, f"{count} events with {fields}")
        return self.lab.events(**fields)

    def denial(self, answer):
        """Return the reason for a refusal, which must be the documented 403 and hold nothing more."""
        assert answer.status == 403, answer
        document = json.loads(answer.body)
        reason = document.pop("reason")
        assert reason in document.pop("message")
        assert document == {"error": "egress_denied", "retryable": False, "run_id": self.id}
        return reason


class Http2:
    """This small client sends whatever header list it is given."""

    def __init__(self, sock):
        self.sock = sock
        config = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self.events = []

    def send(self, method, url, body=None, headers=None, *, end=True):
        scheme, _, authority, path = url.split("/", 3)
        fields = {":method": method, ":scheme": scheme[:-1], ":authority": authority, ":path": "/" + path}
        fields |= {name.lower(): value for name, value in (headers or {}).items()}
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, list(fields.items()), end_stream=end and body is None)
        for at in range(0, len(body or b""), 16384):
            self.h2.send_data(stream, body[at : at + 16384])
        if end and body is not None:
            self.h2.end_stream(stream)
        self.flush()
        return stream

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def wait(self, stream, kind):
        """Return the stream's events, once one is of this kind."""
        while True:
            events = [event for event in self.events if getattr(event, "stream_id", None) == stream]
            if any(isinstance(event, kind) for event in events):
                return events
            data = self.sock.recv(65536)
            assert data, f"the connection ended after {self.events}"
            for event in self.h2.receive_data(data):
                self.events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self.flush()

    def answer(self, stream):
        events = self.wait(stream, h2.events.StreamEnded)
        head = next(event for event in events if isinstance(event, h2.events.ResponseReceived))
        headers = {name.decode(): value.decode() for name, value in head.headers}
        body = b"".join(event.data for event in events if isinstance(event, h2.events.DataReceived))
        return Answer(int(headers[":status"]), headers, body)
