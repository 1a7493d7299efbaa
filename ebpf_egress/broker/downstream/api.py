"""Serves POST /v1/fetch and POST /v1/narrow, the API at the broker's own address."""

import asyncio
import base64
from typing import Any
from urllib.parse import quote

import idna
import orjson

from ebpf_egress.broker import limits
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.exchange import Exchange
from ebpf_egress.broker.http.interfaces import DownstreamSide
from ebpf_egress.broker.http.messages import (
    CONTINUE,
    METHOD,
    Headers,
    Refused,
    RequestHead,
    ResponseHead,
    check_headers,
    json_response,
    refusal,
    split_authority,
    split_url,
)
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.destinations import DEFAULT_PORTS

_FETCH_KEYS = {"agent", "run_id", "method", "url", "payload_class", "headers", "body", "body_base64"}
_VISIBLE = bytes(range(0x21, 0x7F))
MOST_DROPS = 256


class InvalidApiCall(Exception):
    """A call is malformed. The message tells the tool's author what to mend."""


def read_fetch(call: dict[str, Any]) -> tuple[RequestHead, bytes]:
    """Return the head and the body of the request that a call to /v1/fetch describes."""
    if unknown := call.keys() - _FETCH_KEYS:
        raise InvalidApiCall(
            f"unknown key {min(unknown)[:40]!r}; the keys are {', '.join(sorted(_FETCH_KEYS))}"
        )
    for key in _FETCH_KEYS - {"headers"}:
        required = key in ("agent", "run_id", "method", "url")
        if not isinstance(call.get(key), str) and (required or call.get(key) is not None):
            raise InvalidApiCall(f'"{key}" must be a string')
    if not METHOD.fullmatch(call["method"].encode()):
        raise InvalidApiCall('"method" is not an HTTP method')
    body = _body(call)
    try:
        scheme, authority, target = split_url(call["url"].strip().partition("#")[0].encode())
        if not authority.isascii():
            authority = idna.encode(authority.decode().partition(":")[0], uts46=True) + b"".join(
                authority.partition(b":")[1:]
            )
        port = split_authority(authority)[1]
        if port is not None and not 0 < port < 65536:
            raise Refused
    except (Refused, UnicodeError):
        raise InvalidApiCall('"url" must be like https://host/path, with no user name') from None
    target = quote(target, safe=_VISIBLE).encode()
    try:
        headers = _headers(call.get("headers") or {})
        request = RequestHead(scheme, port or DEFAULT_PORTS[scheme], call["method"].upper(), target, headers)
    except Refused:
        raise InvalidApiCall('"headers" must map header names to one-line strings') from None
    if len(target) + sum(len(name) + len(value) for name, value in headers) > limits.HEAD_BYTES:
        raise InvalidApiCall(f'"url" and "headers" may take {limits.HEAD_BYTES} bytes')
    request.take_expectation()
    request.authority = request.authority or authority
    request.host = split_authority(authority)[0]
    request.length, request.states_length = len(body), request.method in ("POST", "PUT", "PATCH")
    request.payload_class = call.get("payload_class")
    return request, body


def _headers(given: object) -> Headers:
    if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
        raise Refused
    return check_headers([(name.encode(), value.strip(" \t").encode()) for name, value in given.items()])


def _body(call: dict[str, Any]) -> bytes:
    if call.get("body_base64") is None:
        return (call.get("body") or "").encode()
    if call.get("body") is not None:
        raise InvalidApiCall('give "body" or "body_base64", not both')
    try:
        return base64.b64decode(call["body_base64"], validate=True)
    except ValueError:
        raise InvalidApiCall('"body_base64" is not base64') from None


class ApiCall:
    """Gathers one call's JSON body, and then carries the call out."""

    def __init__(
        self, connection: DownstreamConnection, downstream: DownstreamSide, request: RequestHead
    ) -> None:
        self._connection = connection
        self._run = connection.run
        self._downstream = downstream
        self._request = request
        self._body: bytearray | None = bytearray()
        """This is None once the body is no longer being gathered."""
        self._began = connection.run.tick
        self._exchange: Exchange | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        request = self._request
        if request.target not in (b"/v1/fetch", b"/v1/narrow") or request.method != "POST":
            self._reject(404, b"Not Found", "the calls are POST /v1/fetch and POST /v1/narrow")
        elif reason := self._run.admit(self):
            self.stop(reason)
        elif (request.length or 0) > limits.HELD_BODY_BYTES:
            self.stop(Reason.PAYLOAD_TOO_LARGE)
        elif request.length == 0:
            self.request_end([])
        elif request.take_expectation():
            self._downstream.send_response(CONTINUE)

    def request_body(self, piece: bytes) -> None:
        if self._body is None:
            return
        if len(self._body) + len(piece) > limits.HELD_BODY_BYTES:
            self.stop(Reason.PAYLOAD_TOO_LARGE)
        elif not self._run.reserve(len(piece)):
            self.stop(Reason.RATE_LIMITED)
        else:
            self._body += piece

    def request_end(self, trailers: Headers) -> None:
        if self._body is None:
            return
        try:
            call = orjson.loads(self._take_body())
            if not isinstance(call, dict):
                raise InvalidApiCall("the body must be a JSON object")
            if self._request.target == b"/v1/fetch":
                self._fetch(call)
            else:
                self._narrow(call.get("drop"))
        except orjson.JSONDecodeError as error:
            self._reject(400, b"Bad Request", f"the body is not JSON: {error}")
        except InvalidApiCall as error:
            self._reject(400, b"Bad Request", str(error))

    def request_broken(self) -> None:
        self.stop(Reason.MALFORMED_REQUEST)

    def downstream_congested(self, congested: bool) -> None:
        if self._exchange:
            self._exchange.downstream_congested(congested)

    def downstream_closed(self) -> None:
        self._take_body()
        if self._exchange:
            self._exchange.downstream_closed()

    def each_second(self) -> None:
        if self._body is not None and self._run.tick - self._began > limits.HELD_BODY_SECONDS:
            self.stop(Reason.RATE_LIMITED)

    def log_now(self) -> None:
        """A fetch is logged by its own exchange, and a narrowing by the daemon."""

    def reconsider(self) -> None:
        pass

    def pause(self, reason: Reason) -> None:
        """Nothing leaves until the call has become an exchange, which pauses for itself."""

    def carry_on(self) -> None:
        pass

    def stop(self, reason: Reason) -> None:
        if self._body is not None:
            self._take_body()
            self._connection.record_denial("http", reason)
            self._downstream.send_local_reply(*refusal(reason, self._run.view.id))

    def _take_body(self) -> bytearray:
        body, self._body = self._body or bytearray(), None
        self._run.reserve(-len(body))
        self._run.open_flows.discard(self)
        return body

    def _fetch(self, call: dict[str, Any]) -> None:
        request, body = read_fetch(call)
        view, denial = self._run.view, None
        try:
            request.settle_host(request.host)
        except Refused as refused:
            denial = refused.reason
        if call["agent"] != self._run.policy.agent or call["run_id"] not in (view.id, *view.aliases):
            denial = Reason.IDENTITY_MISMATCH
        exchange = self._exchange = Exchange(
            self._connection, _FetchDownstream(self._downstream, request), request, denial
        )
        exchange.start()
        if body:
            exchange.request_body(body)
            exchange.request_end([])

    def _narrow(self, drop: object) -> None:
        if not isinstance(drop, list) or not 0 < len(drop) <= MOST_DROPS:
            raise InvalidApiCall(
                '"drop" must be a list such as ["CLASS_OR_RULE", "CLASS_OR_RULE:CAPABILITY"]'
            )
        if not all(isinstance(word, str) and len(word) <= 256 for word in drop):
            raise InvalidApiCall('each of "drop" must be CLASS_OR_RULE or CLASS_OR_RULE:CAPABILITY')
        self._run.open_flows.add(self)
        self._task = asyncio.create_task(self._ask_to_narrow(drop))

    async def _ask_to_narrow(self, drop: list[str]) -> None:
        problem = await self._run.narrow(drop)
        if problem:
            self._reject(400, b"Bad Request", problem)
        else:
            self._run.open_flows.discard(self)
            self._downstream.send_local_reply(
                *json_response(200, b"OK", {"dropped": drop, "run_id": self._run.view.id})
            )

    def _reject(self, status: int, phrase: bytes, message: str) -> None:
        self._take_body()
        complaint = {"error": "bad_call", "message": message, "retryable": False, "run_id": self._run.view.id}
        self._downstream.send_local_reply(*json_response(status, phrase, complaint))


class _FetchDownstream:
    """Carries the origin's response back as that of the call, which was a POST whatever it fetched."""

    def __init__(self, downstream: DownstreamSide, request: RequestHead) -> None:
        self._downstream = downstream
        self._request = request
        self.send_body, self.send_end = downstream.send_body, downstream.send_end
        self.send_local_reply, self.abort = downstream.send_local_reply, downstream.abort

    def send_response(self, response: ResponseHead) -> None:
        if response.status < 200:
            return
        if self._request.method == "HEAD" and response.status not in (204, 304):
            headers = [
                (b"Ebpf-Egress-" + n if n.lower() == b"content-length" else n, v) for n, v in response.headers
            ]
            response = ResponseHead(response.status, response.phrase, [*headers, (b"Content-Length", b"0")])
            response.bodyless = True
        self._downstream.send_response(response)

    def set_paused(self, paused: bool) -> None:
        """The call has been read in full, so there is nothing to pause."""
