"""Holds all that a worker keeps for one run. Only the `RunContext` is shared with other runs."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ebpf_egress.broker import limits
from ebpf_egress.broker.client_handshakes import ClientHandshakes
from ebpf_egress.broker.credentials.cookies import CookieJar
from ebpf_egress.broker.credentials.store import CredentialStore
from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.broker.decision_queue import DecisionQueue
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.broker.in_flight import InFlightRecords
from ebpf_egress.broker.inspect.judge import Judge
from ebpf_egress.broker.locator import HostLocator
from ebpf_egress.broker.questions import DaemonChannel, DaemonQuestions
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.transport.tls import TlsContexts
from ebpf_egress.broker.upstream.dialer import Dialer
from ebpf_egress.broker.upstream.pool import UpstreamPool
from ebpf_egress.broker.upstream.run_dialer import RunDialer
from ebpf_egress.ipc.readiness import ReadinessWatcher
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.dimensions import TERMINAL_REASONS
from ebpf_egress.model.events import Remaining
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import CredentialMasked, RunView, ShareCookies
from ebpf_egress.policy.decide.drops import set_off_by
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.request import RequestFacts
from ebpf_egress.policy.rules import Rule

T = TypeVar("T")


@dataclass(kw_only=True)
class RunContext:
    """The runs of one worker share these."""

    channel: DaemonChannel
    questions: DaemonQuestions
    watcher: ReadinessWatcher
    tls: TlsContexts
    dialer: Dialer
    ledger: Ledger
    in_flight: InFlightRecords
    credentials_dir: str
    tokens: TokenCache
    daemon_up: asyncio.Event
    """This is clear between two daemons. No request or tunnel may start then, as it might never be logged."""
    draining: bool = False
    """The daemon has been replaced, so clients are asked to reconnect, which takes them to a new worker."""
    log_writable: bool = False


class OpenConnection(Protocol):
    """A run needs this much of a downstream connection, to time it out and to end it."""

    deadline: float
    abort: Callable[[], None]

    def run_ended(self) -> None: ...


class OpenFlow(Protocol):
    """A run needs this much of a request or a tunnel that is under way."""

    def each_second(self) -> None: ...

    def log_now(self) -> None:
        """Log the flow if anything of it has left, without waiting for its response."""

    def reconsider(self) -> None:
        """Stop, unless the policy still permits the flow."""

    def stop(self, reason: Reason) -> None: ...

    def pause(self, reason: Reason) -> None:
        """Log what has left, and send nothing more until `carry_on`."""

    def carry_on(self) -> None:
        """Go on under the run's reauthorization, which judges and debits the rest."""


class BrokerRun:
    def __init__(self, context: RunContext, view: RunView) -> None:
        self.context = context
        self.tick = 0
        """This counts the seconds since the worker met the run. It is a clock that costs nothing to read."""
        self.scheduler = FairScheduler(self._send_decisions)
        self.decisions = DecisionQueue(view.number, context.channel, self.scheduler, context.in_flight)
        self.locator = HostLocator(
            lambda *asked: context.questions.locate(self.view.number, *asked), self.now
        )
        self.dialer = RunDialer(context.dialer)
        self.upstreams = UpstreamPool(self.scheduler, self.dialer, context.tls.client_context)
        self.cookies = CookieJar()
        self.credentials = CredentialStore(
            context.credentials_dir, context.tokens, self.scheduler, self._report_masked
        )
        self.handshakes = ClientHandshakes()
        self.connections: set[OpenConnection] = set()
        self.open_flows: set[OpenFlow] = set()
        self.ended = False
        self._held_bytes = self._narrowings = 0
        self._delayed_refusals: list[Callable[[], None]] = []
        self._narrowing, self._dropping = asyncio.Lock(), asyncio.Lock()
        self._dropped: set[tuple[str, ...]] = set()
        self._thread: ThreadPoolExecutor | None = None
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._adopt(view)
        self._reconsider()

    def update(self, view: RunView) -> None:
        """Put a view in force unless a later one is, and stop the open flows that it does not permit."""
        if view.revision >= self.view.revision:
            self._adopt(view)
            self._reconsider()

    def carry_on(self, view: RunView) -> None:
        """Become the run that follows this one, with its connections and cookies."""
        self.decisions.carry_on(view.number)
        self._adopt(view)
        self._reconsider()
        for flow in [] if view.paused else list(self.open_flows):
            flow.carry_on()

    def pauses_for(self, reason: Reason) -> bool:
        """Say whether a flow that is refused for this reason waits for a reauthorization instead."""
        return self.view.stalls and reason in TERMINAL_REASONS and not self.ended

    def suspend(self) -> None:
        """Send the daemon all that would be lost if no other came, and all that the next one needs."""
        for flow in self.open_flows:
            flow.log_now()
        self.upstreams.close_idle()
        self.decisions.flush()
        if digests := list(self.cookies.given):
            self._send_cookies(digests)

    def resume(self, view: RunView) -> None:
        """Put a new daemon's view in force. Each daemon counts revisions afresh."""
        self._adopt(view)
        self._reconsider()
        self.share_cookies([])

    def share_cookies(self, digests: list[bytes]) -> None:
        """Learn the cookies that the run got through other workers, and report its new ones from now on."""
        self.cookies.given.add(digests)
        self.cookies.share = self._send_cookies

    def now(self) -> float:
        return self.view.clock_offset + time.clock_gettime(time.CLOCK_BOOTTIME)

    def remaining(self) -> Remaining:
        return self.context.ledger.remaining(self.view.number)

    def admit(self, flow: OpenFlow) -> Reason | None:
        """Count a new flow as open, or return why the run cannot take one now."""
        if self.ended:
            return Reason.RUN_ENDED
        if not self.context.log_writable or self.context.channel.backlog > limits.EVENT_BACKLOG_BYTES:
            return Reason.LOG_UNWRITABLE
        if len(self.open_flows) >= limits.REQUESTS:
            return Reason.RATE_LIMITED
        self.open_flows.add(flow)
        return None

    def reserve(self, size: int) -> bool:
        """Count body bytes as held, or return False if they do not fit. A negative size releases them."""
        if self._held_bytes + size > limits.HELD_BYTES:
            return False
        self._held_bytes += size
        return True

    async def narrow(self, drop: list[str]) -> str | None:
        """Narrow the run and return what was wrong, if anything.

        Each narrowing is logged with the whole policy, so after the first few they are spaced out.
        """
        async with self._narrowing:
            problem = await self.context.questions.narrow(self.view.number, drop)
            self._narrowings += 1
            if self._narrowings > limits.QUICK_NARROWINGS:
                await asyncio.sleep(limits.FLOOD_PAUSE_SECONDS)
        return problem

    def pending_drops(self, request: RequestFacts, deciding: Rule | None) -> list[Rule]:
        """Return the rules whose `then_drop` this request sets off, unless the daemon has confirmed it."""
        return [
            rule for rule in set_off_by(self.policy, request, deciding) if rule.then_drop not in self._dropped
        ]

    async def drop_on_use(self, rules: list[Rule], still_passes: Callable[[], bool]) -> None:
        """Return once these rules' drops are in force. Of two rules that drop each other, the first wins."""
        async with self._dropping:
            for rule in rules:
                if rule.then_drop not in self._dropped and still_passes():
                    if await self.context.questions.narrow(self.view.number, list(rule.then_drop), rule.id):
                        raise Refused(Reason.RUN_ENDED if self.ended else Reason.SERVICE_DOWN)
                    self._dropped.add(rule.then_drop)

    def schedule_refusal(self, reason: Reason, send: Callable[[], None]) -> None:
        """Call `send`, which tells the agent of a refusal, now or after a delay.

        A refusal that ends the run waits for the daemon, which may freeze the agent first. Under a flood of
        denials each one waits a moment, which slows the agent down.
        """
        loop = asyncio.get_running_loop()
        if reason in TERMINAL_REASONS and not self.ended:
            if not self._delayed_refusals:
                loop.call_later(limits.END_SECONDS, self._send_delayed_refusals)
            self._delayed_refusals.append(send)
        elif self.decisions.flooded:
            loop.call_later(limits.FLOOD_PAUSE_SECONDS, send)
        else:
            send()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Do slow work off the event loop. A run has one thread, so its big bodies are judged in turn."""
        self._thread = self._thread or ThreadPoolExecutor(1)
        return await asyncio.wrap_future(self._thread.submit(work))

    def each_second(self) -> None:
        if self.view.paused:  # A frozen client is not slow, so nothing times out.
            self.decisions.each_second()
            return
        self.tick += 1
        if self.now() >= self._next_expiry:  # The loop's timers stand still while the node is suspended.
            self._reconsider()
        for flow in list(self.open_flows):
            flow.each_second()
        for connection in [connection for connection in self.connections if connection.deadline < self.tick]:
            connection.abort()
        self.upstreams.each_second()
        self.credentials.each_second()
        self.decisions.each_second()

    def end(self) -> None:
        """Let nothing more leave. A client that has been sent its last response may still read it."""
        self.ended = True
        self._send_delayed_refusals()
        for flow in list(self.open_flows):
            flow.stop(Reason.RUN_ENDED)
        for connection in list(self.connections):
            connection.run_ended()
        self.upstreams.close_idle()
        if self._expiry_timer:
            self._expiry_timer.cancel()
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
        self.decisions.close()

    def _adopt(self, view: RunView) -> None:
        policy = self.policy = Policy.from_stored(view.policy)
        self.view = view
        self.judge = Judge(policy, view.observe)
        self.credentials.adopt(policy)
        destinations = (d for rule in policy.rules + policy.dropped for d in rule.destinations)
        self.plain_ports = {destination.port for destination in destinations if destination.scheme == "http"}

    def _send_cookies(self, digests: list[bytes]) -> None:
        self.context.channel.send(ShareCookies(self.view.number, digests))

    def _report_masked(self, credential: str, host: str) -> None:
        self.context.channel.send(CredentialMasked(self.view.number, credential, host))

    def _send_decisions(self) -> None:
        self.decisions.send()

    def _send_delayed_refusals(self) -> None:
        while self._delayed_refusals:
            self._delayed_refusals.pop()()

    def _reconsider(self) -> None:
        """Check everything that is open or cached against the rules that are live now."""
        now = self.now()
        expiries = (rule.expires_at for rule in self.policy.rules if rule.live(now))
        self._next_expiry = min(filter(None, expiries), default=math.inf)
        if self._expiry_timer:
            self._expiry_timer.cancel()
        if self._next_expiry < math.inf:
            delay = min(self._next_expiry - now + 0.001, 24 * 3600)
            self._expiry_timer = asyncio.get_running_loop().call_later(delay, self._reconsider)
        self.locator.forget()
        for flow in list(self.open_flows):
            if self.view.paused:
                flow.pause(Reason.RUN_ENDED)
            else:
                flow.reconsider()
        self.upstreams.close_idle()
        if self.view.paused:
            self.decisions.flush()
        self.decisions.send()
