"""Takes one request from its head to the end of its response: it judges, debits, relays and logs it."""

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from functools import partial
from typing import Final

from ebpf_egress.broker import limits
from ebpf_egress.broker.accounting import FlowAccounting
from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.credentials.header import without_placeholders
from ebpf_egress.broker.credentials.store import OWN_CREDENTIAL, Presentation
from ebpf_egress.broker.holding import EXPLANATIONS, FlowHold
from ebpf_egress.broker.http import http1
from ebpf_egress.broker.http.interfaces import DownstreamSide, UpstreamSide
from ebpf_egress.broker.http.messages import (
    CONTINUE,
    Headers,
    Refused,
    RequestHead,
    ResponseHead,
    check_trailers,
    refusal,
    response_trailers,
)
from ebpf_egress.broker.inspect.body import BodyInspector
from ebpf_egress.broker.inspect.judge import BufferMode, Verdict
from ebpf_egress.broker.inspect.listings import ListingFilter
from ebpf_egress.broker.inspect.rewrite import with_header, without_foreign_cookies
from ebpf_egress.broker.refusals import PendingRefusal
from ebpf_egress.broker.upstream.destination import LedgerDestination
from ebpf_egress.broker.upstream.pool import UpstreamConnection
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.capabilities import DOWNLOAD
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.matchers.operations import loggable
from ebpf_egress.policy.rules import Rule


class ExchangeStage(Enum):
    HOLDING = auto()  # The verdict waits for the body.
    WAITING = auto()  # The request waits for the body's matchers, or for an upstream connection.
    RELAYING = auto()
    OVER = auto()


# Reading a member from its class is slow, and this is the hot path.
HOLDING: Final = ExchangeStage.HOLDING
WAITING: Final = ExchangeStage.WAITING
RELAYING: Final = ExchangeStage.RELAYING
OVER: Final = ExchangeStage.OVER


class Exchange:
    _verdict: Verdict
    _outbound: RequestHead
    """This is the request as the origin gets it, with the rule's credential."""
    _head: bytes
    _presentation: Presentation | None = None
    _upstream: UpstreamSide | None = None
    _listing: ListingFilter | None = None
    _task: asyncio.Task[None] | None = None
    _refusal: PendingRefusal | None = None
    _hold: FlowHold | None = None
    _unsent_end: Headers | None = None
    """The request ended with these trailers while it was paused."""
    _paused = False
    _upstream_congested = False
    _body_bytes = 0
    _interims = 0
    _responding = False
    _responded = False
    _downloads = False
    _retried = False
    _downstream_congested = False

    def __init__(
        self,
        connection: DownstreamConnection,
        downstream: DownstreamSide,
        request: RequestHead,
        denial: Reason | None = None,
    ) -> None:
        """With `denial`, the request is refused and logged for that reason without being judged."""
        self._connection = connection
        self._run = connection.run
        self._downstream = downstream
        self._request = request
        self._denial = denial
        self._stage = WAITING
        self._began = connection.run.tick
        self._inspector = BodyInspector(connection.run, request)
        self._accounting = FlowAccounting(
            connection, "http", request.host or connection.server_name, request.port, request
        )

    # The downstream connection and the run call these.

    def start(self) -> None:
        if reason := self._denial or self._run.admit(self):
            self._refuse(reason)
        elif self._run.view.paused:
            self.pause(Reason.RUN_ENDED)
        else:
            self._judge()

    def _judge(self) -> None:
        verdict = self._inspector.judge_head()
        if verdict.buffering is BufferMode.NOTHING:
            self._apply_verdict(verdict)
            return
        self._stage, self._accounting.decision = HOLDING, verdict.decision
        if not self._judge_body() and self._request.take_expectation():
            self._downstream.send_response(CONTINUE)

    def request_body(self, piece: bytes) -> None:
        request = self._request
        self._body_bytes += len(piece)
        if self._stage is OVER:
            if self._refusal:
                self._refusal.add(piece)
            return
        if request.length is not None and self._body_bytes > request.length and not request.websocket:
            self.request_broken()
        elif self._stage is RELAYING:
            self._relay(piece)
        else:
            self._keep(piece)

    def _keep(self, piece: bytes) -> None:
        if not self._inspector.hold(piece):
            self._accounting.cause = (
                f"the run's buffered bodies are over {limits.HELD_BYTES // limits.MIB} MiB"
            )
            self._refuse(Reason.RATE_LIMITED)
        elif self._stage is HOLDING:
            self._judge_body()
        elif self._inspector.held_bytes > limits.BUFFER_BYTES:
            self._downstream.set_paused(True)

    def request_end(self, trailers: Headers) -> None:
        if self._refusal:
            self._refusal.end()
            return
        if not check_trailers(trailers) or self._request.length not in (None, 0, self._body_bytes):
            self.request_broken()
            return
        self._inspector.trailers = trailers
        if self._stage is HOLDING:
            self._judge_body()
        elif self._upstream and not self._paused and self._debit(self._inspector.end_cost()):
            self._upstream.send_end(trailers)
            if self._responded:
                self._upstream = None
                self._finish()
        elif self._paused and self._stage is RELAYING:
            self._unsent_end, self._inspector.trailers = trailers, None

    def request_broken(self) -> None:
        self._accounting.cause = "the body's length, chunks or trailers are wrong"
        self._refuse(Reason.MALFORMED_REQUEST)

    def downstream_congested(self, congested: bool) -> None:
        self._downstream_congested = congested
        if self._upstream:
            self._upstream.set_paused(congested)

    def downstream_closed(self) -> None:
        if self._stage is HOLDING:
            self._accounting.deny(Reason.PAYLOAD_UNREADABLE)
        elif self._accounting.held == "abandoned":
            self._accounting.deny(self._accounting.decision.reason)
        elif self._stage is WAITING:
            self._accounting.error = "abandoned"
        self._finish()

    def each_second(self) -> None:
        age = self._run.tick - self._began
        if self._stage is HOLDING and age > limits.HELD_BODY_SECONDS:
            self._accounting.cause = f"a buffered body took over {limits.HELD_BODY_SECONDS} s to come"
            self._refuse(Reason.RATE_LIMITED)
        elif self._stage is RELAYING and age > limits.EVENT_SECONDS:
            self._accounting.log()

    def log_now(self) -> None:
        if self._stage is RELAYING:
            self._accounting.log()

    def reconsider(self) -> None:
        """Check a request that is being relayed. Any other is checked again just before it is sent."""
        if self._stage is RELAYING and not self._paused:
            self._still_passes()

    def stop(self, reason: Reason) -> None:
        if self._stage is RELAYING:
            self._finish()  # It was allowed, and the run's end has an event of its own.
            self._downstream.abort()
        else:
            self._refuse(reason)

    def pause(self, reason: Reason) -> None:
        if self._paused or self._stage is OVER:
            return
        self._paused = True
        self._accounting.pause(reason, under_way=self._stage is RELAYING)
        if self._stage is not RELAYING:
            self._stage = WAITING
            self._hold = self._inspector.hold_judge = self._connection.on_end = None
            if self._task:
                self._task.cancel()

    def carry_on(self) -> None:
        if not self._paused or self._stage is OVER:
            return
        self._paused, self._began = False, self._run.tick
        self._accounting.reopen(under_way=self._stage is RELAYING)
        if self._stage is not RELAYING:
            self._task = None
            self._downstream.set_paused(False)
            self._judge()
        elif self._still_passes():
            self._downstream.set_paused(self._upstream_congested)
            for piece in self._inspector.release():
                if self._stage is RELAYING:
                    self._relay(piece)
            trailers, self._unsent_end = self._unsent_end, None
            if trailers is not None and self._stage is RELAYING:
                self.request_end(trailers)

    # The upstream connection calls these.

    def response_head(self, response: ResponseHead) -> None:
        if response.status < 200 and response.status != 101:
            self._interims += 1  # HTTP/2 has no back-pressure for these.
            if self._interims <= limits.INTERIM_RESPONSES:
                self._downstream.send_response(response)
            return
        run = self._run
        self._accounting.status = response.status
        if response.status == 401 and self._presentation:
            run.credentials.rejected(self._presentation)
        if decision := self._inspector.judge.response(self._verdict, response, run.now()):
            self._downloads = True
            self._accounting.response_capability = DOWNLOAD
            if not self._accept(decision):
                return
        if b"set-cookie" in response.fields:
            run.cookies.note(self._request.host, response.headers)
        if self._listing and not self._listing.head(response):
            self._refuse(Reason.PAYLOAD_UNREADABLE)
            return
        self._responding = True
        if self._inspector.trailers is not None:
            self._accounting.log()
        self._downstream.send_response(response)

    def response_body(self, piece: bytes) -> None:
        if self._listing:
            self._send_listing(self._listing.feed(piece))
        else:
            self._downstream.send_body(piece)

    def _send_listing(self, filtered: bytes | None) -> bool:
        if filtered is None:
            self._refuse(Reason.PAYLOAD_UNREADABLE)
        elif filtered:
            self._downstream.send_body(filtered)
        return filtered is not None

    def response_end(self, trailers: Headers) -> None:
        if self._listing and not self._send_listing(self._listing.end()):
            return
        self._responded = True
        if self._inspector.trailers is not None:
            self._upstream = None
            self._finish()
        self._downstream.send_end(trailers and response_trailers(trailers))

    def upstream_congested(self, congested: bool) -> None:
        self._upstream_congested = congested
        self._downstream.set_paused(congested)

    def upstream_closed(self, fault: Refused, *, unanswered: bool = False, code: int | None = None) -> None:
        self._upstream = None
        if self._stage is OVER:
            return
        if self._responded:
            self._finish()
            self._downstream.set_paused(False)
        elif unanswered and not self._retried and not self._paused and self._request.can_repeat:
            self._retried = True
            self._run.upstreams.close_idle()  # The other idle connections may be as stale.
            self._wait(self._connect())
        elif self._responding or code is not None or unanswered:
            # The client sees what it would have seen alone, so its own rules for retrying apply.
            self._accounting.fail(fault)
            self._finish()
            self._downstream.abort(code)
        else:
            self._accounting.cause = fault.cause
            self._refuse(fault.reason)

    def refuse(self, reason: Reason) -> None:
        """The response cannot be masked, or the request's chunks cannot be signed."""
        if reason is Reason.RESPONSE_UNREADABLE and self._stage is not OVER:
            self._accounting.fail(Refused(reason))
        self._refuse(reason)

    # These reach the verdict, and check it again later.

    def _judge_body(self) -> bool:
        """Act on the verdict if enough of the body has come, and say whether it had."""
        outcome = self._inspector.judge_body()
        if isinstance(outcome, Verdict):
            self._apply_verdict(outcome)
        elif outcome:
            self._wait(self._judge_in_thread(outcome))
        return outcome is not None

    async def _judge_in_thread(self, work: Callable[[], Verdict]) -> None:
        self._take(await self._run.in_thread(work))
        self._task = None
        if self._still_passes():
            self._send()

    def _apply_verdict(self, verdict: Verdict) -> None:
        self._take(verdict)
        if not verdict.decision.allowed and self._holds(verdict):
            return
        if self._accept(verdict.decision):
            self._send()

    def _holds(self, verdict: Verdict) -> bool:
        """Start to wait for a person's decision, if this denial may be held. Say whether it may."""
        connection, accounting = self._connection, self._accounting
        if self._hold or connection.has_ended:
            return False
        hold = self._hold = FlowHold.of(connection, verdict.decision, verdict.facts, accounting.path)
        if hold:
            # Unless a decision comes, it is the client that gave up. Its request must not be sent after that.
            accounting.decision, accounting.held = verdict.decision, "abandoned"
            connection.on_end = partial(self._refuse, verdict.decision.reason)
            self._wait(self._await_decision(hold))
        return bool(hold)

    async def _await_decision(self, hold: FlowHold) -> None:
        approved = await hold.wait()
        self._task = self._connection.on_end = None
        self._accounting.held = hold.outcome
        if approved:
            self._inspector.hold_judge, self._began = lambda: hold.judge, self._run.tick
            self._downstream.set_paused(False)
            self._judge()
        else:
            self._refuse(self._verdict.decision.reason)

    def _take(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if verdict.redaction:
            self._accounting.redacted = self._inspector.apply_redaction(verdict)
        if verdict.facts.operations:
            self._accounting.operation = loggable(verdict.facts.operations)

    def _accept(self, decision: Decision) -> bool:
        self._accounting.decision = decision
        if decision.allowed or self._run.judge.passes(decision):
            return True
        self._refuse(decision.reason)
        return False

    def _still_passes(self) -> bool:
        decision = self._inspector.judge.again(self._verdict, self._downloads, self._run.now())
        if not decision.allowed and self._stage is RELAYING:
            self._accounting.log()
        self._verdict = self._verdict._replace(decision=decision)
        return self._accept(decision)

    def _fits_payload_class(self) -> bool:
        rule = self._verdict.decision.rule
        if rule and rule.payload.max_bytes is not None and self._body_bytes > rule.payload.max_bytes:
            return self._accept(refused(Reason.PAYLOAD_TOO_LARGE, rule, self._verdict.decision.capability))
        return True

    # These send the request upstream.

    def _send(self) -> None:
        run, rule = self._run, self._verdict.decision.rule
        if run.policy.dropping_rules and (rules := run.pending_drops(self._verdict.facts, rule)):
            self._wait(self._drop_first(rules))
            return
        if rule and rule.credential and run.credentials.must_wait(rule.credential):
            self._wait(self._connect())
            return
        if not self._prepare():
            return
        if run.context.daemon_up.is_set() and (
            upstream := run.upstreams.take(self._outbound, rule, self._connection)
        ):
            self._send_on(upstream)
        else:
            self._wait(self._connect())

    async def _drop_first(self, rules: list[Rule]) -> None:
        await self._run.drop_on_use(rules, self._still_passes)
        self._task = None
        if self._stage is not OVER and self._still_passes():
            self._send()

    def _prepare(self) -> bool:
        """Build the outbound head. If its credential cannot be added, refuse and return False."""
        request, rule = self._request, self._verdict.decision.rule
        if presented := self._verdict.facts.credentials:
            request = without_placeholders(request, presented)
        if rule and rule.strips_cookies:
            sent, request = request, without_foreign_cookies(request, self._verdict.facts, rule)
            self._accounting.cookies_stripped = request is not sent
        if rule and rule.operations:
            self._listing = self._run.judge.listing_filter(self._verdict, self._run.now())
            request = with_header(request, b"Accept-Encoding", b"identity") if self._listing else request
        body = None if self._inspector.trailers is None else self._inspector.pieces
        try:
            self._presentation = self._run.credentials.present(
                request, rule.credential if rule else None, body
            )
        except Refused as unavailable:
            self._refuse(unavailable.reason)
            return False
        if self._presentation:
            request = self._presentation.head
        self._outbound, self._head = request, http1.request_head(request)
        return True

    async def _connect(self) -> None:
        """Open an upstream connection. The destination is debited first, and the bytes once it is open."""
        run, request = self._run, self._request
        await run.context.daemon_up.wait()
        choices = self._inspector.judge.choices(request, self._verdict, run.now())
        process = self._connection.destination.process
        decision, located = await run.locator.locate(request.host, request.port, process, choices)
        self._verdict = self._verdict._replace(decision=decision)
        self._accounting.destination = LedgerDestination(
            located.name_number, located.addresses[0], request.port
        )
        if decision.rule and decision.rule.credential:
            await run.credentials.wait(decision.rule.credential)
        if not self._still_passes() or not self._prepare():
            return
        cost = self._inspector.first_cost(self._head)
        if not self._debit(self._accounting.cost_before_dialling(cost)):
            return
        upstream = await run.upstreams.open(self._outbound, decision.rule, located, self._connection)
        if not run.context.daemon_up.is_set():
            run.upstreams.discard(upstream)
            self._wait(self._connect())
            return
        self._task = None
        if self._still_passes():
            self._send_on(upstream)
        else:
            run.upstreams.discard(upstream)

    def _send_on(self, upstream: UpstreamConnection) -> None:
        request, inspector, rule = self._request, self._inspector, self._verdict.decision.rule
        self._accounting.destination = upstream.destination
        fits = not inspector.pieces or self._fits_payload_class()
        presentation = self._presentation
        if rule and rule.credential and (rule.credential.name or self._verdict.facts.credentials):
            self._accounting.credential = str(rule.credential)
            self._accounting.credential_owners = (presentation and presentation.owners) or OWN_CREDENTIAL
        if not fits or not self._debit(inspector.first_cost(self._head)):
            self._run.upstreams.discard(upstream)
            return
        self._stage = RELAYING
        if presentation:
            side = self._upstream = self._run.credentials.send(presentation, self, upstream, self._head)
        else:
            side = self._upstream = upstream.send(self, self._outbound, self._head)
        if self._downstream_congested:
            side.set_paused(True)
        if request.length != 0:
            self._downstream.set_paused(False)
            for piece in inspector.release():
                side.send_body(piece)
            if inspector.trailers is not None:
                side.send_end(inspector.trailers)

    def _relay(self, piece: bytes) -> None:
        """Send a piece upstream. A stream is debited piece by piece, and any other body with its head."""
        if self._paused:
            paid = False
        elif self._request.websocket:
            paid = self._debit(len(piece))
        else:
            paid = self._request.length is not None or (
                self._fits_payload_class() and self._debit(http1.chunk_size(piece))
            )
        if paid and self._upstream:
            self._upstream.send_body(piece)
        elif self._paused and self._stage is RELAYING:
            self._keep(piece)

    def _debit(self, size: int) -> bool:
        if not size and self._stage is RELAYING:
            return True
        if reason := self._accounting.debit(size):
            self._refuse(reason)
        return not reason

    # These wait for slow work, and end the exchange.

    def _wait(self, work: Coroutine[object, object, None]) -> None:
        self._stage = WAITING
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._waited)

    def _waited(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            self._accounting.cause = error.cause if isinstance(error, Refused) else None
            self._refuse(error.reason if isinstance(error, Refused) else Reason.SERVICE_DOWN)
            if not isinstance(error, Refused):
                raise error

    def _refuse(self, reason: Reason) -> None:
        if self._stage is OVER:
            return
        if self._run.pauses_for(reason):
            self.pause(reason)
            return
        if self._paused:  # It has been logged. A refusal would be stale by the time that it was read.
            self._finish()
            self._downstream.abort()
            return
        self._accounting.deny(reason)
        inspector = self._inspector
        if self._connection.address:  # A caller of /v1/fetch reads JSON, whatever it fetched.
            self._refusal = PendingRefusal(
                self._request, inspector.pieces, inspector.trailers is not None, self._event_stream()
            )
        self._finish()
        if self._refusal and self._refusal.wants_body:
            self._downstream.set_paused(False)
        self._run.schedule_refusal(reason, partial(self._send_refusal, reason))

    def _event_stream(self) -> Callable[[bytes], None] | None:
        """Find the open MCP event stream that told the client to post this request."""
        request = self._request
        for flow in (
            self._run.open_flows if self._run.policy.has_matchers and request.method == "POST" else ()
        ):
            if (
                isinstance(flow, Exchange)
                and flow._listing
                and flow._request.host == request.host
                and flow._listing.endpoint.endswith(request.target)
            ):
                return flow._send_event
        return None

    def _send_event(self, event: bytes) -> None:
        if self._stage is RELAYING:
            self._downstream.send_body(event)

    def _send_refusal(self, reason: Reason) -> None:
        self._connection.refused_at = float(self._run.tick)
        decision = self._accounting.decision
        detail = EXPLANATIONS.get(self._accounting.held) or decision.detail
        reply = refusal(reason, self._run.view.id, detail if decision.reason is reason else None)
        if self._responding:
            self._downstream.abort()
        elif self._refusal:
            self._refusal.send(reply, self._downstream.send_local_reply)
        else:
            self._downstream.send_local_reply(*reply)

    def _finish(self) -> None:
        if self._stage is OVER:
            return
        self._stage = OVER
        self._accounting.log()
        self._accounting.close(self._responded)
        self._run.open_flows.discard(self)
        if self._hold:
            self._connection.on_end = None
        if self._task:
            self._task.cancel()
        if self._upstream:
            upstream, self._upstream = self._upstream, None
            upstream.cancel()
        if self._inspector.pieces:
            self._inspector.release()
