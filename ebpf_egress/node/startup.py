"""Prepares the daemon's process, and makes sure that it is the node's only daemon.

The verifier takes as long as importing the rest of the daemon does, so this imports little before it starts.
"""

import contextlib
import gc
import logging
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

from ebpf_egress.client.calls import request_handover
from ebpf_egress.config import paths, state_dir
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf, mounts, programs
from ebpf_egress.node.fd_store import FdStore

MOST_FILES = 1 << 18
LOCK_SECONDS = 20.0  # This is twice the time that the last daemon may take to stop.


def serve(settings: Settings, autostarted: bool, for_kubernetes: bool = False) -> None:
    """An autostarted daemon exits when it is idle, and hands over to one that is started by hand."""
    if os.geteuid():
        raise CannotEnforce("the daemon needs root; use sudo")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A `run` that starts us has blocked those that it relays.
    if settings.deny:  # A bad entry must stop the daemon before it changes anything.
        from ebpf_egress.policy.load.contract import node_deny

        node_deny(settings.deny)
    libbpf.library()
    mounts.cgroup_root()
    state_dir.prepare_state_dir(settings)
    logging.basicConfig(format="%(asctime)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, MOST_FILES), most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The health checks read credentials and the CA's key.

    with contextlib.ExitStack() as starting:
        if not autostarted:  # Otherwise the command that started us holds this lock.
            starting.enter_context(state_dir.locked(settings, paths.START_LOCK, state_dir.START_SECONDS))
            request_handover(settings.file)
        fd_store = FdStore(settings, autostarted)
        with state_dir.locked(settings, paths.DAEMON_LOCK, LOCK_SECONDS):
            pin_root, path = mounts.pin_root(settings.state_dir), settings.programs or programs.OBJECT
            with ThreadPoolExecutor(1) as thread:
                verified = thread.submit(
                    programs.verify, pin_root, path, settings.event_buffer, settings.small_tables
                )
                gc.disable()  # Importing leaves no garbage to find.
                from ebpf_egress.node import process

                gc.freeze()
                gc.enable()
            process.run(
                settings, autostarted, for_kubernetes, pin_root, verified.result(), fd_store, starting.close
            )
