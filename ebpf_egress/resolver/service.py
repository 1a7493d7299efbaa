"""One sandbox's resolver. It shares the daemon's loop with all the others, so it works in short steps."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from enum import Enum
from typing import NamedTuple, Protocol

from ebpf_egress.kernel.orig_dst import SocketAddress
from ebpf_egress.model.events import Process
from ebpf_egress.resolver import wire
from ebpf_egress.resolver.backlog import Backlog
from ebpf_egress.resolver.limits import Cache, TokenBucket
from ebpf_egress.resolver.queries import TCP_BYTES, Query, read_query, write_answer, write_failure
from ebpf_egress.resolver.transport import receive_message, send_message
from ebpf_egress.resolver.upstream import Lookup, clock

MAX_QUERY_BYTES = 4096
MAX_WAITING = 256
MAX_WAITING_WHEN_CROWDED = 8
MAX_CONNECTIONS = 64
IDLE_SECONDS = 10.0
QUEUE_BYTES = 1 << 20
CACHE_BYTES = 256 << 10
REPEAT_SECONDS = 10.0
# In one iteration of the loop it repeats this many cached answers, or works out one.
BATCH = 32
# Working out answers may take this share of the loop, after a burst of this many seconds.
LOOP_SHARE = 0.2
BURST_SECONDS = 1.0
PAUSE_SECONDS = 0.005
# A backlog is read faster than it is answered. So near MAX_WAITING or at MAX_CONNECTIONS, reading waits for
# room. It may wait this many seconds and then this share of the time, in case no room comes.
ROOM_SECONDS = 2.0
ROOM_SHARE = 0.1
NEARLY_FULL = 0.75

# What an upstream exchange costs the loop, which spends it where no sandbox can be charged.
_EXCHANGE_SECONDS = 0.0003
_ENTRY_BYTES = 280
_SO_RCVBUFFORCE = 33


class NameVerdict(Enum):
    ANSWER = wire.NOERROR
    NXDOMAIN = wire.NXDOMAIN
    SERVFAIL = wire.SERVFAIL
    STALLED = -2  # The run has ended, and the query waits for a reauthorization.
    UNLISTED = -1  # It gets an address of ours, and nothing about it goes upstream.


class NameSource(Protocol):
    """The resolver gets its answers from this, which all sandboxes share."""

    @property
    def crowded(self) -> bool: ...

    def cached(self, name: str, family: int) -> Lookup | None: ...

    async def addresses(self, name: str, family: int) -> Lookup: ...


class DnsPolicy(Protocol):
    """The resolver asks this about its sandbox's run."""

    @property
    def epoch(self) -> int:
        """While this stays the same, an answer already given may be repeated with no ask or admit."""

    def verify_source(self, peer: SocketAddress, query: bytes) -> bool:
        """Say whether this datagram came from the sandbox. It is called once for each, before all else."""

    def last_sender(self) -> Process | None:
        """Give the process that sent the datagram which was verified last."""

    def ask(self, name: str, sender: Process | None) -> NameVerdict:
        """Judge, debit and log a name, spelt as by `wire.spell`."""

    @property
    def stalled(self) -> bool:
        """Whether the run has ended, and its queries wait for a reauthorization."""

    async def await_next_run(self) -> None:
        """Return once the sandbox has another run, or will have none."""

    def admit_unlisted(self, name: str, family: int) -> str | None:
        """Grant an address of ours to a name that is UNLISTED, unless there is no room."""

    def ask_service(self, name: str, sender: Process | None) -> NameVerdict:
        """Do as `ask` does for an SRV query, whose name may be that of a service of a host in reach."""

    def failed(self, name: str, sender: Process | None) -> None:
        """Note that no upstream server gave an answer for a name in reach."""

    def admit(self, name: str, addresses: list[str], ttl: float, sender: Process | None) -> list[str] | None:
        """Guard and grant the addresses. Give those to answer with, or None if granting failed."""


class _Job(NamedTuple):
    """A query for the addresses or other records of a name in reach."""

    query: Query
    family: int | None  # With none, the query is to be judged again under the next run.
    limit: int
    epoch: int
    sender: Process | None


class _Answer(NamedTuple):
    message: bytes
    repeat_seconds: float = 0.0


class Resolver:
    """It owns the sockets that it is given, until `close`."""

    def __init__(self, upstream: NameSource, policy: DnsPolicy) -> None:
        self._upstream = upstream
        self._policy = policy
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections = 0
        self._waiting = 0
        self._loop_time = TokenBucket(LOOP_SHARE, BURST_SECONDS)
        self._room_time = TokenBucket(ROOM_SHARE, ROOM_SECONDS)
        self._refuse_until = 0.0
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
        self._listen(Backlog(sock))

    def accept_pause(self) -> float:
        """Say how long to leave connections in the listener's queue, so that there is room for the next."""
        return self._pause_for_room() if self._connections >= MAX_CONNECTIONS else 0.0

    def serve_connection(self, sock: socket.socket, sender: Process | None) -> None:
        if self._closed or self._connections >= MAX_CONNECTIONS:
            sock.close()
            return

        def release(_: object) -> None:
            self._connections -= 1
            sock.close()

        sock.setblocking(False)
        self._connections += 1
        self._start(self._serve_stream(sock, sender)).add_done_callback(release)

    async def drain(self, seconds: float) -> None:
        """Read no more queries, and wait this long at most for the answers that are under way."""
        self._closed = True
        for sock in self._listeners:
            self._loop.remove_reader(sock.fileno())
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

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

    def _listen(self, backlog: Backlog) -> None:
        if not self._closed:
            self._loop.add_reader(backlog.sock.fileno(), self._read_datagrams, backlog)

    def _read_datagrams(self, backlog: Backlog) -> None:
        self._forget_earlier_epochs()
        sock, now = backlog.sock, clock()
        verify_source, repeats = self._policy.verify_source, self._repeats.entries
        for read in range(1, BATCH + 1):  # noqa: B007 (it is used after the loop)
            try:
                message, peer = sock.recvfrom(MAX_QUERY_BYTES)
            except OSError:
                return
            if not verify_source(peer, message):
                continue
            repeat = repeats.get(message[2:])
            if repeat is not None and now < repeat[1]:
                _send(sock, message[:2] + repeat[0], peer)
            elif now >= self._refuse_until:
                self._take_datagram(sock, message, peer)
                break
            elif failure := write_failure(message):
                _send(sock, failure, peer)
        if not self._closed and (pause := self._pause_after(read, backlog)):
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(max(pause, PAUSE_SECONDS), self._listen, backlog)

    def _pause_after(self, read: int, backlog: Backlog) -> float:
        """Say how long to leave the queue alone, after reading this many datagrams from it."""
        now = clock()
        backlog.measure(read, now)
        delay = self._loop_time.delay(now)
        if backlog.is_flood:
            return max(delay, PAUSE_SECONDS)
        if backlog.is_overloaded:
            # If they all waited, we would answer only clients that have given up.
            self._refuse_until = now + PAUSE_SECONDS
            return 0.0
        return delay or (self._pause_for_room() if self._waiting >= NEARLY_FULL * MAX_WAITING else 0.0)

    def _pause_for_room(self) -> float:
        now = clock()
        if self._room_time.delay(now):
            return 0.0
        self._room_time.spend(PAUSE_SECONDS, now)
        return PAUSE_SECONDS

    def _take_datagram(self, sock: socket.socket, message: bytes, peer: SocketAddress) -> None:
        step = self._begin(message, self._policy.last_sender(), datagram=True)
        if isinstance(step, _Job):
            self._start(self._answer_later(step, sock, message, peer))
        elif step is not None:
            self._deliver(step, sock, message, peer)

    async def _answer_later(
        self, job: _Job, sock: socket.socket, message: bytes, peer: SocketAddress
    ) -> None:
        self._deliver(await self._await_upstream(job), sock, message, peer)

    def _deliver(self, answer: _Answer, sock: socket.socket, message: bytes, peer: SocketAddress) -> None:
        if answer.repeat_seconds:
            self._forget_earlier_epochs()
            size = _ENTRY_BYTES + len(message) + len(answer.message)
            self._repeats.put(message[2:], answer.message[2:], size, clock(), answer.repeat_seconds)
        _send(sock, answer.message, peer)

    def _forget_earlier_epochs(self) -> None:
        epoch = self._policy.epoch
        if epoch != self._epoch:
            self._epoch = epoch
            self._repeats.clear()

    async def _serve_stream(self, sock: socket.socket, sender: Process | None) -> None:
        with contextlib.suppress(OSError):  # TimeoutError is one.
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    message = await receive_message(sock, MAX_QUERY_BYTES)
                async with self._one_per_iteration():
                    step = self._begin(message, sender, datagram=False)
                if step is None:
                    return
                answer = await self._await_upstream(step) if isinstance(step, _Job) else step
                async with asyncio.timeout(IDLE_SECONDS):
                    await send_message(sock, answer.message)

    @contextlib.asynccontextmanager
    async def _one_per_iteration(self) -> AsyncIterator[None]:
        """A reply from upstream can wake hundreds of a sandbox's tasks. One works in each iteration."""
        async with self._queue:
            await asyncio.sleep(self._loop_time.delay(clock()))
            yield

    def _begin(self, message: bytes, sender: Process | None, datagram: bool) -> _Answer | _Job | None:
        """Give the answer, or a job that counts as waiting and must go to `_await_upstream`."""
        started = time.thread_time()
        query = read_query(message)
        step = query and self._judge(query, query.datagram_bytes if datagram else TCP_BYTES, sender)
        self._loop_time.spend(time.thread_time() - started, clock())
        return step

    def _judge(self, query: Query, limit: int, sender: Process | None) -> _Answer | _Job:
        if query.error:
            return _Answer(write_answer(query, query.error))
        name, family = query.name, query.family
        verdict = (self._policy.ask_service if family == wire.SRV else self._policy.ask)(name, sender)
        if verdict is NameVerdict.STALLED:
            if self._waiting >= MAX_WAITING:
                return _Answer(write_answer(query, wire.SERVFAIL))
            self._waiting += 1
            return _Job(query, None, limit, self._policy.epoch, sender)
        if verdict is NameVerdict.UNLISTED:
            if family is None or family == wire.TXT:
                return _Answer(write_answer(query, wire.NOERROR))
            if address := self._policy.admit_unlisted(name, family):
                return _Answer(write_answer(query, wire.NOERROR, [address], 0, limit))
            verdict = NameVerdict.NXDOMAIN
        if verdict is not NameVerdict.ANSWER:
            return _Answer(write_answer(query, verdict.value))  # Never repeated: each denial is counted.
        if family is None:
            return _Answer(write_answer(query, wire.NOERROR), REPEAT_SECONDS)
        job = _Job(query, family, limit, self._policy.epoch, sender)
        if lookup := self._upstream.cached(name, family):
            return self._admit(job, lookup)
        if self._waiting >= (MAX_WAITING_WHEN_CROWDED if self._upstream.crowded else MAX_WAITING):
            return _Answer(write_answer(query, wire.SERVFAIL))
        self._waiting += 1
        return job

    async def _await_upstream(self, job: _Job) -> _Answer:
        step: _Answer | _Job = job
        while isinstance(step, _Job):
            try:
                answer = await self._look_up(step)
                if answer is None:
                    await self._policy.await_next_run()
            finally:
                self._waiting -= 1
            step = answer or self._judge(job.query, job.limit, job.sender)
        return step

    async def _look_up(self, job: _Job) -> _Answer | None:
        """Give None if the query must wait for the sandbox's next run."""
        if job.family is None:
            return None
        lookup = await self._upstream.addresses(job.query.name, job.family)
        async with self._one_per_iteration():
            if self._policy.stalled:
                return None
            started = time.thread_time()
            answer = self._admit(job, lookup)
            self._loop_time.spend(time.thread_time() - started + _EXCHANGE_SECONDS, clock())
            return answer

    def _admit(self, job: _Job, lookup: Lookup) -> _Answer:
        # The TTL that we state leaves out the time for which we repeat it, so no client overstays.
        repeat = min(lookup.ttl / 2, REPEAT_SECONDS) if job.epoch == self._policy.epoch else 0.0
        if not lookup.addresses:
            if lookup.rcode == wire.SERVFAIL and job.family != 6:  # Most clients do without AAAA.
                self._policy.failed(job.query.name, job.sender)
            ttl = int(lookup.ttl - repeat)
            return _Answer(write_answer(job.query, lookup.rcode, lookup.records, ttl, job.limit), repeat)
        admitted = self._policy.admit(job.query.name, lookup.addresses, lookup.ttl, job.sender)
        if admitted is None:
            return _Answer(write_answer(job.query, wire.SERVFAIL))
        # If the guard refused them all, the answer is empty and not NXDOMAIN, on which musl would
        # throw away the other family's addresses too.
        message = write_answer(job.query, wire.NOERROR, admitted, int(lookup.ttl - repeat), job.limit)
        return _Answer(message, repeat if admitted else 0.0)


def _send(sock: socket.socket, message: bytes, peer: SocketAddress) -> None:
    try:  # noqa: SIM105 (suppress() would cost a tenth of the cached path)
        sock.sendto(message, peer)
    except OSError:
        pass  # As a lost datagram: the client asks again.
