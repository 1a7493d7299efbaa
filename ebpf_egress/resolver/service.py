"""One sandbox's resolver. It shares the daemon's loop with all the others, so each turn is short."""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import AsyncIterator, Coroutine
from enum import Enum
from typing import Any, NamedTuple, Protocol

from ebpf_egress.resolver import wire
from ebpf_egress.resolver.limits import Allowance, Cache
from ebpf_egress.resolver.queries import TCP_BYTES, Query, read_query, write_answer
from ebpf_egress.resolver.transport import receive_message, send_message
from ebpf_egress.resolver.upstream import Lookup, Upstream, clock

MAX_QUERY_BYTES = 4096
MAX_WAITING = 256
MAX_WAITING_WHEN_CROWDED = 8
MAX_CONNECTIONS = 64
IDLE_SECONDS = 10.0
QUEUE_BYTES = 1 << 20
CACHE_BYTES = 256 << 10
REPEAT_SECONDS = 10.0
# One turn repeats this many answers, or works out one.
BATCH = 32
# Working out answers may take this share of the loop, after a burst of this many seconds.
LOOP_SHARE = 0.2
BURST_SECONDS = 1.0
PAUSE_SECONDS = 0.005
FLOODED = 0.7  # of the queue

# What an upstream exchange costs the loop, which spends it where no sandbox can be charged.
_EXCHANGE_SECONDS = 0.0003
_ENTRY_BYTES = 280
_SO_RCVBUFFORCE, _SO_MEMINFO = 33, 55


class Outcome(Enum):
    ANSWER = wire.NOERROR
    NXDOMAIN = wire.NXDOMAIN
    SERVFAIL = wire.SERVFAIL


class DnsPolicy(Protocol):
    """What the resolver needs from its sandbox's run."""

    @property
    def epoch(self) -> int:
        """While this stays the same, an answer already given may be repeated with no ask or admit."""

    def verify_source(self, peer: tuple[Any, ...], query: bytes) -> bool:
        """Did this datagram come from the sandbox? Called once for each, before all else."""

    def ask(self, name: str) -> Outcome:
        """Judge, debit and log a name, spelt as by `wire.spell`."""

    def admit(self, name: str, addresses: list[str], ttl: float) -> list[str] | None:
        """Guard and grant. Gives the addresses to answer with, or None if they could not be granted."""


class _Job(NamedTuple):
    """A query for the addresses of a name in reach."""

    query: Query
    family: int
    limit: int
    epoch: int


class _Answer(NamedTuple):
    message: bytes
    repeat_seconds: float = 0.0


class Resolver:
    """Owns the sockets that it is given, until `close`."""

    def __init__(self, upstream: Upstream, gate: DnsPolicy) -> None:
        self._upstream = upstream
        self._gate = gate
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections = 0
        self._waiting = 0
        self._allowance = Allowance(LOOP_SHARE, BURST_SECONDS)
        self._queue = asyncio.Lock()
        # Query to answer, both without their id, as given in `_epoch`.
        self._repeats: Cache[bytes, bytes] = Cache(CACHE_BYTES)
        self._epoch = -1
        self._closed = False

    def serve_datagrams(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        # The default queue drops part of a burst of a few hundred lookups, and each drop is a long wait.
        with contextlib.suppress(PermissionError):
            sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, QUEUE_BYTES)
        self._loop = asyncio.get_running_loop()
        self._listeners.append(sock)
        self._listen(sock)

    def serve_connection(self, sock: socket.socket) -> None:
        if self._closed or self._connections >= MAX_CONNECTIONS:
            sock.close()
            return

        def release(_: object) -> None:
            self._connections -= 1
            sock.close()

        sock.setblocking(False)
        self._connections += 1
        self._start(self._converse(sock)).add_done_callback(release)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        while self._listeners:
            sock = self._listeners.pop()
            self._loop.remove_reader(sock.fileno())
            sock.close()
        self._repeats.clear()

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _listen(self, sock: socket.socket) -> None:
        if not self._closed:
            self._loop.add_reader(sock.fileno(), self._take_turn, sock)

    def _take_turn(self, sock: socket.socket) -> None:
        self._forget_earlier_epochs()
        now, verify_source, repeats = clock(), self._gate.verify_source, self._repeats.entries
        for _ in range(BATCH):
            try:
                message, peer = sock.recvfrom(MAX_QUERY_BYTES)
            except OSError:
                return
            if not verify_source(peer, message):
                continue
            repeat = repeats.get(message[2:])
            if repeat is None or repeat[1] <= now:
                self._take_datagram(sock, message, peer)
                break
            _send(sock, message[:2] + repeat[0], peer)
        if not self._closed and (delay := self._allowance.delay(clock()) or _flood_pause(sock)):
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(max(delay, PAUSE_SECONDS), self._listen, sock)

    def _take_datagram(self, sock: socket.socket, message: bytes, peer: tuple[Any, ...]) -> None:
        step = self._begin(message, datagram=True)
        if isinstance(step, _Job):
            self._start(self._answer_later(step, sock, message, peer))
        elif step is not None:
            self._deliver(step, sock, message, peer)

    async def _answer_later(
        self, job: _Job, sock: socket.socket, message: bytes, peer: tuple[Any, ...]
    ) -> None:
        self._deliver(await self._await_upstream(job), sock, message, peer)

    def _deliver(self, answer: _Answer, sock: socket.socket, message: bytes, peer: tuple[Any, ...]) -> None:
        if answer.repeat_seconds:
            self._forget_earlier_epochs()
            size = _ENTRY_BYTES + len(message) + len(answer.message)
            self._repeats.put(message[2:], answer.message[2:], size, clock(), answer.repeat_seconds)
        _send(sock, answer.message, peer)

    def _forget_earlier_epochs(self) -> None:
        epoch = self._gate.epoch
        if epoch != self._epoch:
            self._epoch = epoch
            self._repeats.clear()

    async def _converse(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # TimeoutError is one.
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    message = await receive_message(sock, MAX_QUERY_BYTES)
                async with self._own_turn():
                    step = self._begin(message, datagram=False)
                if step is None:
                    return
                answer = await self._await_upstream(step) if isinstance(step, _Job) else step
                async with asyncio.timeout(IDLE_SECONDS):
                    await send_message(sock, answer.message)

    @contextlib.asynccontextmanager
    async def _own_turn(self) -> AsyncIterator[None]:
        """One reply from upstream can wake hundreds of a sandbox's tasks. Only one works in each turn."""
        async with self._queue:
            await asyncio.sleep(self._allowance.delay(clock()))
            yield

    def _begin(self, message: bytes, datagram: bool) -> _Answer | _Job | None:
        """The answer, or a job that holds a place among those waiting and must go to `_await_upstream`."""
        started = time.thread_time()
        query = read_query(message)
        step = query and self._judge(query, query.datagram_bytes if datagram else TCP_BYTES)
        self._allowance.spend(time.thread_time() - started, clock())
        return step

    def _judge(self, query: Query, limit: int) -> _Answer | _Job:
        if query.error:
            return _Answer(write_answer(query, query.error))
        name, family = query.name, query.family
        outcome = self._gate.ask(name)
        if outcome is not Outcome.ANSWER:
            return _Answer(write_answer(query, outcome.value))  # Never repeated: each denial is counted.
        if family is None:
            return _Answer(write_answer(query, wire.NOERROR), REPEAT_SECONDS)
        job = _Job(query, family, limit, self._gate.epoch)
        if lookup := self._upstream.cached(name, family):
            return self._admit(job, lookup)
        if self._waiting >= (MAX_WAITING_WHEN_CROWDED if self._upstream.crowded else MAX_WAITING):
            return _Answer(write_answer(query, wire.SERVFAIL))
        self._waiting += 1
        return job

    async def _await_upstream(self, job: _Job) -> _Answer:
        try:
            lookup = await self._upstream.addresses(job.query.name, job.family)
            async with self._own_turn():
                started = time.thread_time()
                answer = self._admit(job, lookup)
                self._allowance.spend(time.thread_time() - started + _EXCHANGE_SECONDS, clock())
                return answer
        finally:
            self._waiting -= 1

    def _admit(self, job: _Job, lookup: Lookup) -> _Answer:
        # The TTL that we state leaves out the time for which we repeat it, so no client overstays.
        repeat = min(lookup.ttl / 2, REPEAT_SECONDS) if job.epoch == self._gate.epoch else 0.0
        if not lookup.addresses:
            return _Answer(write_answer(job.query, lookup.rcode), repeat)
        admitted = self._gate.admit(job.query.name, lookup.addresses, lookup.ttl)
        if admitted is None:
            return _Answer(write_answer(job.query, wire.SERVFAIL))
        # If the guard refused them all, the answer is empty and not NXDOMAIN, on which musl would
        # throw away the other family's addresses too.
        message = write_answer(job.query, wire.NOERROR, admitted, int(lookup.ttl - repeat), job.limit)
        return _Answer(message, repeat if admitted else 0.0)


def _flood_pause(sock: socket.socket) -> float:
    """A queue that is nearly full belongs to a sandbox that is not waiting for its answers."""
    queued, room = struct.unpack("II", sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 8))
    return PAUSE_SECONDS if queued > FLOODED * room else 0.0


def _send(sock: socket.socket, message: bytes, peer: tuple[Any, ...]) -> None:
    try:  # noqa: SIM105 (suppress() would cost a tenth of the cached path)
        sock.sendto(message, peer)
    except OSError:
        pass  # As a lost datagram: the client asks again.
