"""All that a worker holds for one run. Nothing in it is shared with another."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from ebpf_egress.broker import limits
from ebpf_egress.broker.credentials.store import CookieJar, CredentialStore
from ebpf_egress.broker.downstream.connection import Caller
from ebpf_egress.broker.event_queue import Journal
from ebpf_egress.broker.http.messages import Headers, Refused, Request
from ebpf_egress.broker.inspect.judge import Judge, guard_admits
from ebpf_egress.broker.transport.tls import Contexts
from ebpf_egress.broker.upstream.pool import Origins
from ebpf_egress.ipc.channel import Channel
from ebpf_egress.ipc.readiness import Watch
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.workers import Located, RunView
from ebpf_egress.policy.decide.verdict import Decision
from ebpf_egress.policy.effective import Credential

T = TypeVar("T")
_TERMINAL = frozenset(
    (
        Reason.RUN_ENDED,
        Reason.BYTES_EXHAUSTED,
        Reason.DESTINATIONS_EXHAUSTED,
        Reason.NAMES_EXHAUSTED,
        Reason.RULE_BYTES_EXHAUSTED,
        Reason.WINDOW_OVER,
    )
)


class Node(Protocol):
    """What the runs of one worker share."""

    channel: Channel
    contexts: Contexts
    credentials_dir: str
    ledger: Ledger
    log_writable: bool
    watch: Watch

    async def ask(self, question: str, *arguments: object) -> Any:
        """Put a question to the daemon."""


class OpenFlow(Protocol):
    """A request or a tunnel that is under way."""

    def each_second(self) -> None: ...

    def reconsider(self) -> None:
        """Stop, unless the policy still permits it."""

    def stop(self, reason: Reason) -> None: ...


class Run:
    def __init__(self, node: Node, view: RunView) -> None:
        self.node = node
        self.tick = 0
        """Seconds since the worker met this run: a clock that costs nothing to read."""
        self.journal = Journal(view.number, node.channel)
        self.turns = self.journal.turns
        self.origins = Origins(self.turns, node.contexts.verifying)
        self.cookies = CookieJar()
        self.callers: set[Caller] = set()
        self.open_flows: set[OpenFlow] = set()
        self.ended = False
        self._held_bytes = self._narrowings = 0
        self._untold: list[Callable[[], None]] = []
        self._narrowing = asyncio.Lock()
        self._located: dict[tuple[str, int], tuple[float, Located]] = {}
        self._thread: ThreadPoolExecutor | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.update(view)

    def update(self, view: RunView) -> None:
        self.view = view
        self.judge = Judge(view.policy, view.observe)
        self.credentials = CredentialStore(self.node.credentials_dir, view.policy)
        destinations = (d for rule in view.policy.rules + view.policy.dropped for d in rule.destinations)
        self.plain_ports = {destination.port for destination in destinations if destination.scheme == "http"}
        self._reconsider()

    def now(self) -> float:
        return self.view.clock_offset + time.clock_gettime(time.CLOCK_BOOTTIME)

    def remaining(self) -> dict[str, int | None]:
        return self.node.ledger.remaining(self.view.number)

    def admit(self, flow: OpenFlow) -> Reason | None:
        if self.ended:
            return Reason.RUN_ENDED
        if not self.node.log_writable or self.node.channel.backlog > limits.EVENT_BACKLOG_BYTES:
            return Reason.LOG_UNWRITABLE
        if len(self.open_flows) >= limits.REQUESTS:
            return Reason.RATE_LIMITED
        self.open_flows.add(flow)
        return None

    def reserve(self, size: int) -> bool:
        """Account for body bytes that are held, or with a negative size let go."""
        if self._held_bytes + size > limits.HELD_BYTES:
            return False
        self._held_bytes += size
        return True

    def credentialed(self, request: Request, credential: Credential) -> Headers:
        if not credential.name:
            return request.headers
        if request.scheme != "https":
            raise Refused(Reason.CREDENTIAL_NOT_ALLOWED)
        return self.credentials.with_credential(request.headers, credential)

    async def locate(self, host: str, port: int, choices: list[Decision]) -> tuple[Decision, Located]:
        """The first of the decisions whose rule the guard admits an address for, and those addresses."""
        until, located = self._located.get((host, port), (0.0, None))
        if located is None or until <= self.now():
            reason, *rest = await self.node.ask("locate", self.view.number, host, port)
            located = Located(Reason(reason), *rest)
            if located.reason or not located.addresses:
                raise Refused(located.reason or Reason.ORIGIN_UNREACHABLE)
            if len(self._located) >= limits.LOCATED_HOSTS:
                self._located.clear()
            self._located[host, port] = self.now() + located.ttl, located
        for choice in choices:
            rule = choice.rule
            if addresses := [a for a in located.addresses if not rule or guard_admits(rule, host, a)]:
                return choice, located._replace(addresses=addresses)
        raise Refused(Reason.ADDRESS_GUARD)

    async def narrow(self, drop: list[str]) -> str | None:
        """Gives the daemon's complaint, if any. Each narrowing is logged in full, so they are spaced out."""
        async with self._narrowing:
            problem: str | None = await self.node.ask("narrow", self.view.number, drop)
            self._narrowings += 1
            if self._narrowings > limits.QUICK_NARROWINGS:
                await asyncio.sleep(limits.FLOOD_PAUSE_SECONDS)
        return problem

    def tell_agent(self, reason: Reason, tell: Callable[[], None]) -> None:
        """Of a refusal. One that ends the run waits for the daemon, which may freeze the agent first."""
        loop = asyncio.get_running_loop()
        if reason in _TERMINAL and not self.ended:
            if not self._untold:
                loop.call_later(limits.END_SECONDS, self._tell_untold)
            self._untold.append(tell)
        elif self.journal.flooded:
            loop.call_later(limits.FLOOD_PAUSE_SECONDS, tell)
        else:
            tell()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """A run's big bodies are classified one at a time, beside the loop."""
        self._thread = self._thread or ThreadPoolExecutor(1)
        return await asyncio.wrap_future(self._thread.submit(work))

    def each_second(self) -> None:
        self.tick += 1
        if self.now() >= self._next_expiry:  # The loop's timers stand still while the node is suspended.
            self._reconsider()
        for flow in list(self.open_flows):
            flow.each_second()
        for caller in [caller for caller in self.callers if caller.deadline < self.tick]:
            caller.abort()
        self.origins.each_second()
        self.credentials.each_second()
        self.journal.each_second()

    def end(self) -> None:
        """Nothing more leaves. A client that has been given its last answer may still read it."""
        self.ended = True
        self._tell_untold()
        for flow in list(self.open_flows):
            flow.stop(Reason.RUN_ENDED)
        for caller in list(self.callers):
            caller.dismiss()
        self.origins.close_idle()
        if self._timer:
            self._timer.cancel()
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
        self.journal.each_second()
        self.journal.close()

    def _tell_untold(self) -> None:
        while self._untold:
            self._untold.pop()()

    def _reconsider(self) -> None:
        now = self.now()
        expiries = (rule.expires_at for rule in self.view.policy.rules if rule.live(now))
        self._next_expiry = min(filter(None, expiries), default=math.inf)
        if self._timer:
            self._timer.cancel()
        if self._next_expiry < math.inf:
            delay = min(self._next_expiry - now + 0.001, 24 * 3600)
            self._timer = asyncio.get_running_loop().call_later(delay, self._reconsider)
        self._located.clear()
        for flow in list(self.open_flows):
            flow.reconsider()
        self.origins.close_idle()
        self.journal.send()
