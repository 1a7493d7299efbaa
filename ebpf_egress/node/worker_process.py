"""The daemon's hold on one broker worker: its process, its channel and the calls that await a reply."""

import asyncio
import contextlib
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.worker import (
    WORKER_REPLY_SECONDS,
    CallDone,
    MessageFromWorker,
    MessageToWorker,
    WorkerSuspended,
)

BATCH_SECONDS = 0.004
EXIT_MILLISECONDS = 1000
# By default glibc gives each freed buffer of a bulk transfer back to the kernel, and faults the next one in.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20), "MALLOC_TRIM_THRESHOLD_": str(8 << 20)}

_DECODER = msgspec.json.Decoder(MessageFromWorker)
_REPLIES = (CallDone, WorkerSuspended)
# An adopted worker may still answer the last daemon's calls, so no two daemons use the same numbers.
_calls = itertools.count(time.monotonic_ns())


class WorkerHandle(NamedTuple):
    pid: int
    pidfd: int
    link: socket.socket
    child: subprocess.Popen[bytes] | None = None  # An adopted worker is not our child.


def spawn_worker() -> WorkerHandle:
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        # It gets its own session, so that Ctrl-C or a hangup reaches only the daemon, which stops in order.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "ebpf_egress.broker.worker"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env=os.environ | MALLOC,
            start_new_session=True,
        )
        handle = WorkerHandle(child.pid, os.pidfd_open(child.pid), ours, child)
        on_failure.pop_all()
    return handle


class WorkerProcess:
    def __init__(
        self,
        handle: WorkerHandle,
        on_message: Callable[["WorkerProcess", MessageFromWorker], None],
        on_lost: Callable[["WorkerProcess"], None],
    ) -> None:
        self.handle = handle
        self.draining = handle.child is None
        """An earlier daemon started it, so it gets no new connection."""
        self.open_flows = 0
        """It had this many requests and tunnels under way when it was suspended."""
        self._on_message, self._on_lost = on_message, on_lost
        self._waiting: dict[int, asyncio.Future[None]] = {}
        # A cookie that a draining worker reports must reach the others before the client's next request.
        batch_seconds = 0 if self.draining else BATCH_SECONDS
        self.channel: Channel[MessageToWorker, MessageFromWorker] = Channel(
            handle.link, _DECODER.decode, self._receive, self._lost, batch_seconds
        )

    def call(
        self, message: Callable[[int], MessageToWorker], seconds: float = WORKER_REPLY_SECONDS
    ) -> asyncio.Future[None]:
        """Send the message that is made from a new call number. The future is done when the worker replies.

        A silent worker is killed, lest it serve under an old policy, and the future is then done too.
        """
        loop, call = asyncio.get_running_loop(), next(_calls)
        future = self._waiting[call] = loop.create_future()
        loop.call_later(seconds, lambda: self.kill() if call in self._waiting else None)
        self.channel.send(message(call))
        return future

    def kill(self) -> None:
        self.channel.close()

    def _receive(self, message: MessageFromWorker) -> None:
        if isinstance(message, WorkerSuspended):
            self.open_flows = message.open_flows
        if isinstance(message, _REPLIES):
            self._settle(message.call)
        else:
            self._on_message(self, message)

    def _settle(self, call: int) -> None:
        future = self._waiting.pop(call, None)
        if future and not future.done():
            future.set_result(None)

    def _lost(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.handle.pidfd, signal.SIGKILL)
        exited = select.poll()  # Its in-flight records can be read only once it has gone.
        exited.register(self.handle.pidfd)
        exited.poll(EXIT_MILLISECONDS)
        os.close(self.handle.pidfd)
        if self.handle.child:
            self.handle.child.wait()
        self._on_lost(self)
        for call in list(self._waiting):
            self._settle(call)
