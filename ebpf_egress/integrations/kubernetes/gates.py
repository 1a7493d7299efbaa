"""Calls each gate that waits on this node, and lets its pod go on once it is enforced.

gate/gate.c describes the protocol. The kubelet names a pod's folder after its uid, so a gate cannot speak for
another pod.
"""

import contextlib
import logging
import math
import os
import queue
import socket
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.integrations.kubernetes import objects, sandboxes
from ebpf_egress.integrations.kubernetes.api import Api
from ebpf_egress.integrations.kubernetes.pods import GATE
from ebpf_egress.integrations.kubernetes.sandboxes import SandboxRequest
from ebpf_egress.ipc.fd_store import peer_of

PROTOCOL = "1"
SOCKET = "gate.sock"
MAX_REQUEST = 1024
READ_SECONDS = 5
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 10.0

log = logging.getLogger(__name__)


class _Wait(NamedTuple):
    due: float  # This is infinite while the gate is queued or being called.
    pause: float = FIRST_PAUSE
    cause: str = ""


class Gates:
    """One thread calls `find`, and any number call `answer_next`."""

    def __init__(self, api: Api, node: str, pods_dir: str, admit: Callable[[SandboxRequest], None]) -> None:
        self._api, self._node, self._pods_dir, self._admit = api, node, pods_dir, admit
        self._waits: dict[tuple[str, int], _Wait] = {}
        self._due: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()  # No gate is in it twice.

    def find(self) -> None:
        """Queue the gates that are due. A socket's time tells a pod's new gate from its last one."""
        present, now = set(), time.monotonic()
        for uid in os.listdir(self._pods_dir):
            with contextlib.suppress(OSError):
                present.add((uid, os.lstat(self._socket_of(uid)).st_ctime_ns))
        for gate, wait in list(self._waits.items()):
            if gate not in present and wait.due < math.inf:
                del self._waits[gate]
        busy = {uid for (uid, _), wait in list(self._waits.items()) if wait.due == math.inf}
        for gate in present:
            wait = self._waits.get(gate, _Wait(now))
            if wait.due <= now and gate[0] not in busy:
                self._waits[gate] = wait._replace(due=math.inf)
                self._due.put(gate)

    def answer_next(self) -> None:
        gate = self._due.get()
        _, pause, cause = self._waits[gate]
        with contextlib.suppress(OSError):  # The gate has gone, or has left its socket behind.
            cause = self._call(gate[0], cause)
        self._waits[gate] = _Wait(time.monotonic() + pause, min(2 * pause, LONGEST_PAUSE), cause)

    def _call(self, uid: str, last_cause: str) -> str:
        """Give why the pod must still wait, if it must."""
        with _connect(self._socket_of(uid)) as connection, connection.makefile("rb") as stream:
            data, request, cause = stream.read(MAX_REQUEST), None, ""
            try:
                request = parse(data, uid, peer_of(connection)[0])
                self._admit(request)
            except (EgressError, OSError) as error:
                cause = sandboxes.refusal(error)
            connection.sendall(cause.encode() or b"ok")
        if cause and cause != last_cause:
            log.warning("pod %s waits: %s", uid, cause)
            if request:
                self._explain(request, cause)
        return cause

    def _explain(self, request: SandboxRequest, cause: str) -> None:
        """The gate prints the cause too, so nothing is lost if the API server cannot take the Event."""
        pod, path = {"name": request.pod, "uid": request.pod_uid}, sandboxes.pod_path(request)
        event = objects.event(
            request.namespace, pod, self._node, cause, "EgressNotStarted", cause, time.time()
        )
        with contextlib.suppress(EgressError):
            found = self._api.get(path, metadata_only=True)
            if found and found["metadata"]["uid"] == request.pod_uid:  # A gate may claim any pod's name.
                self._api.create(f"/api/v1/namespaces/{request.namespace}/events", event)

    def _socket_of(self, uid: str) -> str:
        return os.path.join(self._pods_dir, uid, sandboxes.EMPTY_DIRS, GATE, SOCKET)


def parse(data: bytes, uid: str, pid: int) -> SandboxRequest:
    try:
        protocol, namespace, pod, _ = data.decode().split("\0")
    except ValueError:
        raise InvalidInput("cannot read the gate's request; patch the pod with this release") from None
    if protocol != PROTOCOL:
        raise InvalidInput(f"the gate is of version {protocol}, and this agent speaks {PROTOCOL}")
    if not namespace or not pod:
        raise InvalidInput("the gate's POD_NAMESPACE or POD_NAME is empty")
    return SandboxRequest(namespace, pod, uid, pid)


def _connect(path: str) -> socket.socket:
    """Any pod can make a volume of this name, so a link in it is not followed."""
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as on_failure:
        file = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        opened.callback(os.close, file)
        if not stat.S_ISSOCK(os.fstat(file).st_mode):
            raise ConnectionRefusedError(path)
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(READ_SECONDS)
        connection.connect(f"/proc/self/fd/{file}")  # The path itself is too long for a socket's address.
        on_failure.pop_all()
    return connection
