"""Lets a tool inside a sandbox fetch through the broker, and give up reach.

This file needs only the standard library, so it can be copied into an image by itself.

    try:
        page = fetch("GET", "https://api.example.test/v1/records/7", agent="intake-classifier-v3")
    except EgressDenied as denial:
        return f"Not allowed ({denial.reason}). Do not try again."
"""

from __future__ import annotations

import base64
import http.client
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import urlsplit

__all__ = ["BadCall", "BrokerError", "EgressDenied", "Response", "Unreachable", "fetch", "narrow"]


class BrokerError(Exception):
    """A call to the broker failed. `retryable` says whether the same call could succeed later."""

    retryable = False


class EgressDenied(BrokerError):
    """The run's contract or budget refuses this. Asking again, or in another way, will not help."""

    def __init__(self, reason: str, run_id: str) -> None:
        super().__init__(reason, run_id)
        self.reason = reason
        self.run_id = run_id

    def __str__(self) -> str:
        return f"egress denied: {self.reason} (run {self.run_id}); do not retry"


class BadCall(BrokerError, ValueError):
    """The call itself is wrong, or was not made from inside a run."""


class Unreachable(BrokerError):
    """The origin or the broker did not answer."""

    retryable = True


@dataclass(frozen=True)
class Response:
    """This is the origin's own response: no redirect is followed, and an error status raises nothing."""

    status: int
    headers: Message
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def fetch(
    method: str,
    url: str,
    *,
    agent: str,
    payload_class: str | None = None,
    headers: Mapping[str, str] | None = None,
    body: bytes | str | None = None,
    timeout: float = 60,
) -> Response:
    """Send one request through the broker.

    `agent` is the name in the run's contract. With `payload_class`, the request must also fit that class.
    """
    call = {
        "agent": agent,
        "run_id": _variable("EBPF_EGRESS_RUN_ID"),
        "method": method,
        "url": url,
        "payload_class": payload_class,
        "headers": dict(headers or {}),
    }
    if isinstance(body, bytes):
        call["body_base64"] = base64.b64encode(body).decode()
    else:
        call["body"] = body
    return _post("/v1/fetch", call, timeout)


def narrow(*drop: str, timeout: float = 60) -> None:
    """Give up each CLASS_OR_RULE[:CAPABILITY] for the rest of the run, and wait until that is in force."""
    _post("/v1/narrow", {"drop": drop}, timeout)


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise BadCall(f"{name} is not set: this process is not inside an ebpf-egress run")
    return os.environ[name]


def _post(path: str, call: Mapping[str, object], timeout: float) -> Response:
    connection = http.client.HTTPConnection(urlsplit(_variable("EBPF_EGRESS_BROKER")).netloc, timeout=timeout)
    try:
        connection.request("POST", path, json.dumps(call).encode(), {"Content-Type": "application/json"})
        answer = connection.getresponse()
        response = Response(answer.status, answer.headers, answer.read())
    except PermissionError:
        # The kernel refuses connect() once the run has ended.
        raise EgressDenied("run-ended", os.environ.get("EBPF_EGRESS_RUN_ID", "")) from None
    except (OSError, http.client.HTTPException) as error:
        raise Unreachable(f"no answer from the broker: {error}") from error
    finally:
        connection.close()
    # The broker removes this header from origins' responses, so an origin cannot forge a denial.
    if response.status < 400 or "Ebpf-Egress" not in response.headers:
        return response
    problem = response.json()
    if problem["error"] == "egress_denied":
        raise EgressDenied(problem["reason"], problem["run_id"])
    if problem["error"] == "origin_unreachable" or problem["retryable"]:
        failure = Unreachable(problem["reason"])
        failure.retryable = problem["retryable"]
        raise failure
    raise BadCall(problem["message"])
