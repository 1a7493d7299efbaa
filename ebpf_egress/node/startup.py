"""Prepares the daemon's process, and makes sure that it is the node's only daemon."""

import asyncio
import contextlib
import logging
import os
import resource
import signal

import uvloop

from ebpf_egress.client.calls import request_handover
from ebpf_egress.config import paths, state_dir
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf, mounts, programs
from ebpf_egress.node.addresses import OwnAddresses
from ebpf_egress.node.daemon import STOP_SECONDS, Daemon
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.health.reserve import DescriptorReserve
from ebpf_egress.policy.load.contract import node_deny
from ebpf_egress.runs import descriptors
from ebpf_egress.runs.store import Store

MOST_FILES = 1 << 18


def serve(settings: Settings, autostarted: bool, for_kubernetes: bool = False) -> None:
    """An autostarted daemon exits when it is idle, and hands over to one that is started by hand."""
    if os.geteuid():
        raise CannotEnforce("the daemon needs root; use sudo")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A `run` that starts us has blocked those that it relays.
    node_deny(settings.deny)  # A bad entry must stop the daemon before it changes anything.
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
        with (
            state_dir.locked(settings, paths.DAEMON_LOCK, 2 * STOP_SECONDS),
            contextlib.ExitStack() as afterwards,
        ):
            store = Store(os.path.join(settings.state_dir, paths.RUN_RECORDS))
            descriptors.require_room(store.count_open())  # The last daemon's listeners need that room.
            fd_store.inherit()
            uvloop.run(_run(settings, autostarted, for_kubernetes, store, fd_store, starting, afterwards))


async def _run(
    settings: Settings,
    autostarted: bool,
    for_kubernetes: bool,
    store: Store,
    fd_store: FdStore,
    starting: contextlib.ExitStack,
    afterwards: contextlib.ExitStack,
) -> None:
    stopping, reserve = asyncio.Event(), DescriptorReserve()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    addresses = OwnAddresses()
    pin_root = mounts.pin_root(settings.state_dir)
    loaded, _ = await asyncio.gather(asyncio.to_thread(_load, pin_root, settings), addresses.refresh())
    daemon = Daemon(
        settings, autostarted, pin_root, loaded, store, addresses, stopping, fd_store, reserve, for_kubernetes
    )
    await daemon.recover()
    afterwards.callback(fd_store.close)
    afterwards.callback(daemon.close)
    await daemon.serve(on_ready=starting.close)


def _load(pin_root: str, settings: Settings) -> programs.Programs:
    loaded = programs.load(pin_root, settings.programs or programs.OBJECT, settings.event_buffer)
    if not os.path.exists(f"{loaded.folder}/programs/control"):
        loaded.pin()
    return loaded
