"""Leaves suspended workers in the descriptor store, and finds those that the last daemon left there."""

import os
import socket

import msgspec

from ebpf_egress.ipc.fd_store import close_entry
from ebpf_egress.model.worker import WORKER_PROTOCOL, WorkerHandover
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.worker_process import WorkerHandle

KEY = b"workers"


def leave_workers(store: FdStore, handover: WorkerHandover, handles: list[WorkerHandle]) -> bool:
    """Say whether the store has them. `handles` are in the order of `handover.workers`."""
    try:
        # The cookies of many runs would not fit in one message, so the value travels as a file.
        with open(os.memfd_create("workers"), "wb") as file:
            file.write(msgspec.json.encode(handover))
            file.flush()
            descriptors = [fd for handle in handles for fd in (handle.pidfd, handle.link.fileno())]
            return store.put(KEY, WORKER_PROTOCOL, [file.fileno(), *descriptors])
    except OSError:
        return False


def claim_workers(store: FdStore) -> tuple[WorkerHandover, list[WorkerHandle]] | None:
    """Workers that speak another protocol are not adopted. They exit as their channels close."""
    entry = store.claim(KEY)
    if entry is None or entry[0] != WORKER_PROTOCOL:
        close_entry(entry)
        return None
    state, *descriptors = entry[1]
    with open(state, "rb") as file:
        handover = msgspec.json.decode(
            os.pread(state, os.fstat(file.fileno()).st_size, 0), type=WorkerHandover
        )
    return handover, [
        WorkerHandle(worker.pid, pidfd, socket.socket(fileno=link))
        for worker, pidfd, link in zip(handover.workers, descriptors[::2], descriptors[1::2], strict=True)
    ]
