"""One request, from its head to the end of its response: judge, debit, send, relay and log."""

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from functools import partial
from typing import Any

from ebpf_egress.broker import limits
from ebpf_egress.broker.accounting import FlowAccounting
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.interfaces import AgentSide, OriginSide
from ebpf_egress.broker.http.messages import (
    CONTINUE,
    Headers,
    Refused,
    Request,
    Response,
    check_trailers,
    refusal,
    response_trailers,
)
from ebpf_egress.broker.inspect.body import BodyInspector
from ebpf_egress.broker.inspect.judge import BufferMode, Verdict
from ebpf_egress.broker.upstream.dial import Place
from ebpf_egress.broker.upstream.pool import Origin
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import DOWNLOAD, READ_METHODS
from ebpf_egress.policy.decide.verdict import Decision, refused


class Stage(Enum):
    HOLDING = auto()  # the verdict waits for the body
    WAITING = auto()  # for the classifier, or for a connection
    RELAYING = auto()
    OVER = auto()


HOLDING, WAITING, RELAYING, OVER = Stage  # Reading a member from its class is slow, and this is the hot path.


class Exchange:
    _verdict: Verdict
    _headers: Headers
    _head: bytes
    _origin: OriginSide | None = None
    _task: asyncio.Task[None] | None = None
    _body_bytes = _interims = 0
    _responding = _responded = _downloads = _retried = _agent_congested = False

    def __init__(
        self, caller: Caller, agent: AgentSide, request: Request, objection: Reason | None = None
    ) -> None:
        self._caller = caller
        self._run = caller.run
        self._agent = agent
        self._request = request
        self._objection = objection
        self._stage = WAITING
        self._began = caller.run.tick
        self._hearing = BodyInspector(caller.run, request)
        self._receipt = FlowAccounting(
            caller, "http", request.host or caller.server_name, request.port, request
        )

    # What the agent's side and the run tell it

    def start(self) -> None:
        if reason := self._objection or self._run.admit(self):
            self._refuse(reason)
            return
        verdict = self._hearing.open()
        if verdict.buffering is BufferMode.NOTHING:
            self._heed(verdict)
            return
        self._stage, self._receipt.decision = HOLDING, verdict.decision
        if not self._resume_hearing() and self._request.take_expectation():
            self._agent.send_response(CONTINUE)

    def request_body(self, piece: bytes) -> None:
        request = self._request
        self._body_bytes += len(piece)
        if self._stage is OVER:
            return
        if request.length is not None and self._body_bytes > request.length and not request.websocket:
            self.request_broken()
        elif self._stage is RELAYING:
            self._relay(piece)
        elif not self._hearing.hold(piece):
            self._refuse(Reason.RATE_LIMITED)
        elif self._stage is HOLDING:
            self._resume_hearing()
        elif self._hearing.held_bytes > limits.BUFFER_BYTES:
            self._agent.hold(True)

    def request_end(self, trailers: Headers) -> None:
        if not check_trailers(trailers) or self._request.length not in (None, 0, self._body_bytes):
            self.request_broken()
            return
        self._hearing.trailers = trailers
        if self._stage is HOLDING:
            self._resume_hearing()
        elif self._origin and self._debit(self._hearing.end_cost()):
            self._origin.send_end(trailers)
            if self._responded:
                self._origin = None
                self._finish()

    def request_broken(self) -> None:
        self._refuse(Reason.MALFORMED_REQUEST)

    def agent_congested(self, congested: bool) -> None:
        self._agent_congested = congested
        if self._origin:
            self._origin.hold(congested)

    def agent_gone(self) -> None:
        if self._stage is HOLDING:
            self._receipt.deny(Reason.PAYLOAD_UNREADABLE)
        elif self._stage is WAITING:
            self._receipt.event["error"] = "abandoned"
        self._finish()

    def each_second(self) -> None:
        age = self._run.tick - self._began
        if self._stage is HOLDING and age > limits.HELD_BODY_SECONDS:
            self._refuse(Reason.RATE_LIMITED)
        elif self._stage is RELAYING and age > limits.EVENT_SECONDS:
            self._receipt.log()

    def reconsider(self) -> None:
        """What has not left yet is looked at again when it is about to."""
        if self._stage is RELAYING:
            self._still_passes()

    def stop(self, reason: Reason) -> None:
        if self._stage is RELAYING:
            self._finish()  # It was allowed, and the run's end has an event of its own.
            self._agent.cut()
        else:
            self._refuse(reason)

    # What the origin's side tells it

    def response_head(self, response: Response) -> None:
        if response.status < 200 and response.status != 101:
            self._interims += 1  # HTTP/2 has no back-pressure for these.
            if self._interims <= limits.INTERIM_RESPONSES:
                self._agent.send_response(response)
            return
        run = self._run
        self._receipt.event["status"] = response.status
        if decision := run.judge.response(self._verdict, response, run.now()):
            self._downloads = True
            self._receipt.event["response_capability"] = DOWNLOAD
            if not self._accept(decision):
                return
        if b"set-cookie" in response.fields:
            run.cookies.note(self._request.host, response.headers)
        self._responding = True
        if self._hearing.trailers is not None:
            self._receipt.log()
        self._agent.send_response(response)

    def response_body(self, piece: bytes) -> None:
        self._agent.send_body(piece)

    def response_end(self, trailers: Headers) -> None:
        self._responded = True
        if self._hearing.trailers is not None:
            self._origin = None
            self._finish()
        self._agent.send_end(trailers and response_trailers(trailers))

    def origin_congested(self, congested: bool) -> None:
        self._agent.hold(congested)

    def origin_gone(self, *, unheard: bool, code: int | None = None) -> None:
        self._origin = None
        request = self._request
        if self._stage is OVER:
            return
        if self._responded:
            self._finish()
            self._agent.hold(False)
        elif unheard and not self._retried and request.length == 0 and request.method in READ_METHODS:
            self._retried = True
            self._run.origins.close_idle()  # The others may be as stale.
            self._wait(self._connect())
        elif self._responding or code is not None:
            self._finish()
            self._agent.cut(code)
        else:
            self._refuse(Reason.ORIGIN_UNREACHABLE)

    # Judging

    def _resume_hearing(self) -> bool:
        """Says whether enough of the body had come."""
        outcome = self._hearing.resume()
        if isinstance(outcome, Verdict):
            self._heed(outcome)
        elif outcome:
            self._wait(self._classify(outcome))
        return outcome is not None

    async def _classify(self, work: Callable[[], Verdict]) -> None:
        self._verdict = await self._run.in_thread(work)
        self._task = None
        if self._still_passes():
            self._send()

    def _heed(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if self._accept(verdict.decision):
            self._send()

    def _accept(self, decision: Decision) -> bool:
        self._receipt.decision = decision
        if decision.allowed or self._run.judge.passes(decision):
            return True
        self._refuse(decision.reason)
        return False

    def _still_passes(self) -> bool:
        decision = self._run.judge.again(self._verdict, self._downloads, self._run.now())
        if not decision.allowed and self._stage is RELAYING:
            self._receipt.log()
        self._verdict = self._verdict._replace(decision=decision)
        return self._accept(decision)

    def _fits_class(self) -> bool:
        rule = self._verdict.decision.rule
        if rule and rule.payload.max_bytes is not None and self._body_bytes > rule.payload.max_bytes:
            return self._accept(refused(Reason.PAYLOAD_TOO_LARGE, rule, self._verdict.decision.capability))
        return True

    # Sending

    def _send(self) -> None:
        if not self._prepare():
            return
        if origin := self._run.origins.take(self._request, self._verdict.decision.rule):
            self._send_on(origin)
        else:
            self._wait(self._connect())

    def _prepare(self) -> bool:
        request, rule = self._request, self._verdict.decision.rule
        self._headers = request.headers
        if rule and rule.credential:
            try:
                self._headers = self._run.credentialed(request, rule.credential)
            except Refused as unavailable:
                self._refuse(unavailable.reason)
                return False
        self._head = http1.request_head(request, self._headers)
        return True

    async def _connect(self) -> None:
        """The destination is paid for before it is dialled, and the bytes once they can leave."""
        run, request = self._run, self._request
        choices = run.judge.choices(request, self._verdict, run.now())
        decision, located = await run.locate(request.host, request.port, choices)
        self._verdict = self._verdict._replace(decision=decision)
        self._receipt.place = Place(located.name, located.addresses[0], request.port)
        cost, room = self._hearing.first_cost(self._head), run.remaining()["bytes_out"]
        if not self._still_passes() or not self._debit(cost if room is not None and cost > room else 0):
            return
        origin = await run.origins.open(request, decision.rule, located)
        self._task = None
        if self._still_passes() and self._prepare():
            self._send_on(origin)
        else:
            run.origins.spare(origin)

    def _send_on(self, origin: Origin) -> None:
        request, hearing, rule = self._request, self._hearing, self._verdict.decision.rule
        self._receipt.place = origin.place
        if (hearing.pieces and not self._fits_class()) or not self._debit(hearing.first_cost(self._head)):
            self._run.origins.spare(origin)
            return
        self._stage = RELAYING
        if rule and rule.credential and (rule.credential.name or self._verdict.facts.credentials):
            self._receipt.event["credential"] = str(rule.credential)
        side = self._origin = origin.send(self, request, self._headers, self._head)
        if self._agent_congested:
            side.hold(True)
        if request.length != 0:
            self._agent.hold(False)
            for piece in hearing.release():
                side.send_body(piece)
            if hearing.trailers is not None:
                side.send_end(hearing.trailers)

    def _relay(self, piece: bytes) -> None:
        """A body of known length was paid for with its head. A stream pays as it goes."""
        if self._request.websocket:
            paid = self._debit(len(piece))
        else:
            paid = self._request.length is not None or (
                self._fits_class() and self._debit(http1.chunk_size(piece))
            )
        if paid and self._origin:
            self._origin.send_body(piece)

    def _debit(self, size: int) -> bool:
        if not size and self._stage is RELAYING:
            return True
        if reason := self._receipt.debit(size):
            self._refuse(reason)
        return not reason

    # Ending

    def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        self._stage = WAITING
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._waited)

    def _waited(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            self._refuse(error.reason if isinstance(error, Refused) else Reason.SERVICE_DOWN)
            if not isinstance(error, Refused):
                raise error

    def _refuse(self, reason: Reason) -> None:
        if self._stage is OVER:
            return
        self._receipt.deny(reason)
        self._finish()
        self._run.tell_agent(reason, partial(self._tell, reason))

    def _tell(self, reason: Reason) -> None:
        self._caller.refused_at = self._run.tick
        if self._responding:
            self._agent.cut()
        else:
            self._agent.answer(*refusal(reason, self._run.view.id))

    def _finish(self) -> None:
        if self._stage is OVER:
            return
        self._stage = OVER
        self._receipt.log()
        self._run.open_flows.discard(self)
        if self._task:
            self._task.cancel()
        if self._origin:
            origin, self._origin = self._origin, None
            origin.cancel()
        if self._hearing.pieces:
            self._hearing.release()
