"""This tool was written against the released sandbox.py. It prints all that it sees in its sandbox."""

import json
import os
import runpy
import sys
import urllib.error
import urllib.request
from types import SimpleNamespace

sandbox = SimpleNamespace(**runpy.run_path(sys.argv[1]))
RECORD, BROKER = "https://api.test/v1/7", os.environ["EBPF_EGRESS_BROKER"]


def fetch(method, url, agent="worker", **options):
    try:
        response = sandbox.fetch(method, url, agent=agent, **options)
    except sandbox.BrokerError as error:
        return {"raised": type(error).__name__, "retryable": error.retryable, **vars(error)}
    return {"status": response.status, "headers": ours(response.headers), "body": response.body.decode()}


def request(url, body=None):
    try:
        response = urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    return {"status": response.status, "headers": ours(response.headers), "body": json.load(response)}


def ours(headers):
    return {name: value for name, value in headers.items() if name.startswith(("Ebpf", "Content-Type"))}


def variable(value):
    if value.startswith("/run/"):
        return {"path": value, "exists": os.path.exists(value)}
    return value.partition(":")[0] if value == BROKER else value


seen = {
    "variables": {name: variable(value) for name, value in os.environ.items() if os.getcwd() not in value},
    "get": fetch("GET", RECORD, headers={"Accept": "text/plain"}, payload_class="identifier-only"),
    "head": fetch("HEAD", RECORD),
    "post text": fetch("POST", "https://api.test/echo", body="text"),
    "post bytes": fetch("POST", "https://api.test/echo", body=b"bytes"),
    "denied": fetch("DELETE", RECORD),
    "another agent": fetch("GET", RECORD, agent="other"),
    "bad call": fetch("GET", "no url"),
    "unreachable": fetch("GET", "https://api.test:8443/"),
    "403": request("https://api.test/admin"),
    "400": request(f"{BROKER}/v1/fetch", {"unknown": 1}),
    "404": request(f"{BROKER}/unknown"),
    "narrow route": request(f"{BROKER}/v1/narrow", {"drop": ["echo"]}),
    "narrow": sandbox.narrow("records"),
    "after narrow": fetch("GET", RECORD),
}
del seen["variables"]["PATH"]
print(json.dumps(seen))
