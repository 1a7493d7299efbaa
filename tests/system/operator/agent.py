"""A workload that a test steers: a JSON list `[action, *arguments]` a line in, a JSON answer a line out.

It runs as `nobody` under the system's Python. A refusal by the network is an answer: {"error": ...}.
"""

import http.client
import json
import os
import socket
import ssl
import sys
from urllib.parse import urlsplit

PATIENCE = 15
flows = {}
trust = ssl.create_default_context()


def resolve(host):
    return socket.gethostbyname(host)


def connect(name, host, port, kind="tcp"):
    """Open a flow to an echo server, or with "web" to an HTTPS origin."""
    if kind == "web":
        flows[name] = http.client.HTTPSConnection(host, port, timeout=PATIENCE, context=trust)
        flows[name].connect()
        flows[name].auto_open = False
        return "ok"
    sock = socket.socket(type=socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
    sock.settimeout(PATIENCE)
    sock.connect((host, port))
    flows[name] = trust.wrap_socket(sock, server_hostname=host) if kind == "tls" else sock
    return "ok"


def echo(name, text):
    flows[name].sendall(text.encode())
    heard = 0
    while heard < len(text):
        if not (piece := flows[name].recv(1 << 16)):
            raise ConnectionResetError
        heard += len(piece)
    return "ok"


def send(host, port, text, kind="tcp"):
    connect("", host, port, kind)
    with flows[""]:
        return echo("", text)


def ask(name, method, path, body=None):
    flows[name].request(method, path, body, {"Content-Type": "application/json"} if body else {})
    response = flows[name].getresponse()
    response.read()
    return response.status


def request(method, url, body=None):
    url = urlsplit(url)
    if url.scheme == "https":
        connect("", url.hostname, url.port or 443, "web")
    else:
        flows[""] = http.client.HTTPConnection(url.netloc, timeout=PATIENCE)
    try:
        return ask("", method, url.path, body)
    finally:
        flows[""].close()


def call(path, body):
    return request("POST", os.environ["EBPF_EGRESS_BROKER"] + path, json.dumps(body))


def listen(name):
    """Read a stream to its end. Like `serve`, it answers twice."""
    flows[name].request("GET", "/stream")
    response = flows[name].getresponse()
    response.read(1)
    print(json.dumps("listening"), flush=True)
    response.read()
    return "complete"


def serve(port, text):
    with socket.create_server(("", port)) as server:
        print(json.dumps("listening"), flush=True)
        with server.accept()[0] as peer:
            peer.sendall(text.encode())


def whoami():
    return os.environ.get("EBPF_EGRESS_RUN_ID")


def obey(action, *arguments):
    try:
        return globals()[action](*arguments)
    except (OSError, http.client.HTTPException) as error:
        return {"error": type(error).__name__}


for line in sys.stdin:
    print(json.dumps(obey(*json.loads(line))), flush=True)
