"""One request, from its head to the end of its response: judge, hold, debit, send, relay and log."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from typing import Any

from ebpf_egress.broker import http1, limits
from ebpf_egress.broker.caller import Caller
from ebpf_egress.broker.dial import Place
from ebpf_egress.broker.judge import Sight, Verdict
from ebpf_egress.broker.messages import Headers, Refused, Request, Response, check_trailers, refusal
from ebpf_egress.broker.origins import Origin
from ebpf_egress.broker.receipt import Receipt
from ebpf_egress.broker.sides import AgentSide, OriginSide
from ebpf_egress.policy.capabilities import DOWNLOAD, READ_METHODS
from ebpf_egress.policy.decide import Decision
from ebpf_egress.policy.decide import refused as refused_by
from ebpf_egress.policy.reasons import Reason

_CONTINUE = Response(100, b"Continue", [])


class Stage(Enum):
    HOLDING = auto()  # the verdict waits for the body
    WAITING = auto()  # for the classifier, or for a connection
    RELAYING = auto()
    OVER = auto()


class Exchange:
    _verdict: Verdict
    _place: Place
    _headers: Headers
    _head: bytes
    _origin: OriginSide | None = None
    _task: asyncio.Task[None] | None = None
    _trailers: Headers | None = None
    """Set once the request has ended."""
    _body_bytes = _held_bytes = _ceiling = 0
    _responding = _responded = _downloads = _retried = _agent_congested = False

    def __init__(
        self, caller: Caller, agent: AgentSide, request: Request, objection: Reason | None = None
    ) -> None:
        self._caller = caller
        self._run = caller.run
        self._agent = agent
        self._request = request
        self._objection = objection
        self._stage = Stage.WAITING
        self._began = caller.run.tick
        self._pieces: list[bytes] = []
        self._receipt = Receipt(caller, "http", request.host or caller.server_name, request.port, request)

    # What the agent's side and the run tell it

    def start(self) -> None:
        if self._request.length == 0:
            self._trailers = []
        if reason := self._objection or self._run.admit(self):
            self._refuse(reason)
        else:
            self._judge_head()

    def request_body(self, piece: bytes) -> None:
        request = self._request
        self._body_bytes += len(piece)
        if self._stage is Stage.OVER:
            return
        if request.length is not None and self._body_bytes > request.length and not request.websocket:
            self.request_broken()
        elif self._stage is Stage.RELAYING:
            self._relay(piece)
        elif not self._run.reserve(len(piece)):
            self._refuse(Reason.RATE_LIMITED)
        else:
            self._held_bytes += len(piece)
            self._pieces.append(piece)
            if self._stage is Stage.HOLDING:
                self._judge_body()
            elif self._held_bytes > limits.BUFFER_BYTES:
                self._agent.hold(True)

    def request_end(self, trailers: Headers) -> None:
        request = self._request
        if self._stage is Stage.OVER:
            return
        if not check_trailers(trailers) or (request.length and self._body_bytes != request.length):
            self.request_broken()
            return
        self._trailers = trailers
        if self._stage is Stage.HOLDING:
            self._judge_body()
        elif self._stage is Stage.RELAYING and self._origin and self._debit(self._end_cost()):
            self._origin.send_end(trailers)
            if self._responded:
                self._finish()

    def request_broken(self) -> None:
        self._refuse(Reason.MALFORMED_REQUEST)

    def agent_congested(self, congested: bool) -> None:
        self._agent_congested = congested
        if self._origin:
            self._origin.hold(congested)

    def agent_gone(self) -> None:
        if self._stage is Stage.HOLDING:
            self._receipt.deny(Reason.PAYLOAD_UNREADABLE)
        elif self._stage is Stage.WAITING:
            self._receipt.event["error"] = "abandoned"
        self._finish()

    def each_second(self) -> None:
        age = self._run.tick - self._began
        if self._stage is Stage.HOLDING and age > limits.HELD_BODY_SECONDS:
            self._refuse(Reason.RATE_LIMITED)
        elif self._stage is Stage.RELAYING and age > limits.EVENT_SECONDS:
            self._receipt.log()

    def reconsider(self) -> None:
        """The policy has changed. What has not left yet is looked at again when it is about to."""
        if self._stage is Stage.RELAYING:
            self._still_passes()

    def stop(self, reason: Reason) -> None:
        if self._stage is Stage.RELAYING:
            self._finish()  # It was allowed, and the run's end has an event of its own.
            self._agent.cut()
        else:
            self._refuse(reason)

    # What the origin's side tells it

    def response_head(self, response: Response) -> None:
        run = self._run
        if response.status >= 200 or response.status == 101:
            self._receipt.event["status"] = response.status
            if decision := run.judge.response(self._verdict, response, run.now()):
                self._downloads = True
                self._receipt.event["response_capability"] = DOWNLOAD
                if not self._accept(decision):
                    return
            if b"set-cookie" in response.fields:
                run.cookies.note(self._request.host, response.headers)
            self._responding = True
            if self._trailers is not None:
                self._receipt.log()
        self._agent.send_response(response)

    def response_body(self, piece: bytes) -> None:
        self._agent.send_body(piece)

    def response_end(self, trailers: Headers) -> None:
        self._responded = True
        if self._trailers is not None:
            self._origin = None
            self._finish()
        self._agent.send_end(trailers)

    def origin_congested(self, congested: bool) -> None:
        self._agent.hold(congested)

    def origin_gone(self, *, unheard: bool, code: int | None = None) -> None:
        self._origin = None
        request = self._request
        if self._stage is Stage.OVER:
            return
        if self._responded:
            self._finish()
            self._agent.hold(False)
        elif unheard and not self._retried and request.length == 0 and request.method in READ_METHODS:
            self._retried = True
            self._wait(self._connect())
        elif self._responding or (code is not None and request.http2):
            self._finish()
            self._agent.cut(code)
        else:
            self._refuse(Reason.ORIGIN_UNREACHABLE)

    # Judging

    def _judge_head(self) -> None:
        run, request = self._run, self._request
        cookies = request.fields.get(b"cookie")
        foreign = run.cookies.foreign(request.host, cookies) if cookies else []
        self._heed(run.judge.head(request, foreign, run.now()))

    def _heed(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if verdict.sight is Sight.NOTHING:
            if self._accept(verdict.decision):
                self._send()
            return
        self._stage = Stage.HOLDING
        self._receipt.decision = verdict.decision
        self._ceiling = self._run.judge.ceiling(verdict.facts, self._run.now())
        if not self._judge_body() and self._request.take_expectation():
            self._agent.send_response(_CONTINUE)

    def _judge_body(self) -> bool:
        """Says whether enough of it had come."""
        run, request, verdict = self._run, self._request, self._verdict
        ended = self._trailers is not None
        if ended and request.length is None and not self._trailers:
            request.length, request.states_length = self._held_bytes, request.method not in READ_METHODS
            self._judge_head()
        elif verdict.sight is Sight.START:
            # A stream may be waiting for an answer to its first piece.
            wanted = 1 if request.length is None and not request.is_multipart else limits.BODY_START_BYTES
            if not ended and self._held_bytes < wanted:
                return False
            self._heed(run.judge.start(request, verdict.facts, b"".join(self._pieces), run.now()))
        elif max(self._held_bytes, request.length or 0) > self._ceiling:
            self._heed(run.judge.whole(request, verdict, None, [], [], run.now()))
        elif ended:
            body = b"".join(self._pieces)
            self._pieces = [body] if body else []
            case = (request, verdict, body, self._trailers or [], run.vault.values(), run.now())
            if len(body) <= limits.INLINE_BODY_BYTES and b"content-encoding" not in request.fields:
                self._heed(run.judge.whole(*case))
            else:
                judge = run.judge
                self._wait(self._classify(lambda: judge.whole(*case)))
        else:
            return False
        return True

    async def _classify(self, classify: Callable[[], Verdict]) -> None:
        verdict = await self._run.in_thread(classify)
        self._task = None
        self._verdict = verdict
        if not verdict.decision.allowed or self._still_passes():
            self._heed(self._verdict)

    def _accept(self, decision: Decision) -> bool:
        self._receipt.decision = decision
        if decision.allowed or self._run.judge.passes(decision):
            return True
        self._refuse(decision.reason)
        return False

    def _still_passes(self) -> bool:
        decision = self._run.judge.again(self._verdict, self._downloads, self._run.now())
        if not decision.allowed and self._stage is Stage.RELAYING:
            self._receipt.log()
        self._verdict = self._verdict._replace(decision=decision)
        return self._accept(decision)

    # Sending

    def _send(self) -> None:
        request, rule = self._request, self._verdict.decision.rule
        self._headers = request.headers
        if rule and rule.credential:
            try:
                self._headers = self._run.credentialed(request, rule.credential)
            except Refused as refused:
                self._refuse(refused.reason)
                return
        self._head = http1.request_head(request, self._headers)
        if origin := self._run.origins.take(request, rule):
            self._send_on(origin)
        else:
            self._wait(self._connect())

    async def _connect(self) -> None:
        """The destination is paid for before it is dialled, and the bytes once they can leave."""
        run, request = self._run, self._request
        located = await run.locate(request.host, request.port, self._verdict.decision.rule)
        self._place = Place(located.name, located.addresses[0], request.port)
        cost, room = self._first_cost(), run.remaining()["bytes_out"]
        if not self._still_passes() or not self._debit(cost if room is not None and cost > room else 0):
            return
        origin = await run.origins.open(request, self._verdict.decision.rule, located)
        self._task = None
        if self._still_passes():
            self._send_on(origin)
        else:
            run.origins.spare(origin)

    def _send_on(self, origin: Origin) -> None:
        self._place = origin.place
        request, pieces, rule = self._request, self._pieces, self._verdict.decision.rule
        if (pieces and not self._fits()) or not self._debit(self._first_cost()):
            self._run.origins.spare(origin)
            return
        self._stage = Stage.RELAYING
        if rule and rule.credential and (rule.credential.name or self._verdict.facts.credentials):
            self._receipt.event["credential"] = str(rule.credential)
        side = self._origin = origin.send(self, request, self._headers, self._head)
        if self._agent_congested:
            side.hold(True)
        if request.length != 0:
            self._agent.hold(False)
            for piece in pieces:
                side.send_body(piece)
            self._release()
            if self._trailers is not None:
                side.send_end(self._trailers)

    def _relay(self, piece: bytes) -> None:
        """A body of known length was paid for with its head. A stream pays as it goes."""
        request = self._request
        if request.websocket:
            paid = self._debit(len(piece))
        else:
            paid = request.length is not None or (self._fits() and self._debit(http1.chunk_size(piece)))
        if paid and self._origin:
            self._origin.send_body(piece)

    def _fits(self) -> bool:
        rule = self._verdict.decision.rule
        if rule and rule.payload.max_bytes is not None and self._body_bytes > rule.payload.max_bytes:
            self._verdict = self._verdict._replace(decision=refused_by(Reason.PAYLOAD_TOO_LARGE, rule))
            return self._accept(self._verdict.decision)
        return True

    def _first_cost(self) -> int:
        if self._request.length is not None:
            return len(self._head) + self._request.length + (self._end_cost() if self._trailers else 0)
        end = 0 if self._trailers is None else self._end_cost()
        return len(self._head) + sum(map(http1.chunk_size, self._pieces)) + end

    def _end_cost(self) -> int:
        return (
            len(http1.last_chunk(self._trailers or []))
            if self._trailers or self._request.length is None
            else 0
        )

    def _debit(self, size: int) -> bool:
        if not size and self._stage is Stage.RELAYING:
            return True
        if reason := self._receipt.debit(self._place, size):
            self._refuse(reason)
        return not reason

    # Ending

    def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        self._stage = Stage.WAITING
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._waited)

    def _waited(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            self._refuse(error.reason if isinstance(error, Refused) else Reason.SERVICE_DOWN)
            if not isinstance(error, Refused):
                raise error

    def _refuse(self, reason: Reason) -> None:
        if self._stage is Stage.OVER:
            return
        self._receipt.deny(reason)
        self._finish()
        self._caller.refused_at = self._run.tick
        if self._responding:
            self._agent.cut()
        elif self._run.journal.flooded:
            answer = refusal(reason, self._run.view.id)
            asyncio.get_running_loop().call_later(limits.FLOOD_PAUSE_SECONDS, self._agent.answer, *answer)
        else:
            self._agent.answer(*refusal(reason, self._run.view.id))

    def _finish(self) -> None:
        if self._stage is Stage.OVER:
            return
        self._stage = Stage.OVER
        self._receipt.log()
        self._run.open_flows.discard(self)
        if self._task:
            self._task.cancel()
        if self._origin:
            origin, self._origin = self._origin, None
            if not self._responded or self._trailers is None:
                origin.cancel()
        if self._pieces:
            self._release()

    def _release(self) -> None:
        self._run.reserve(-self._held_bytes)
        self._pieces, self._held_bytes = [], 0
