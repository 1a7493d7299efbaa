"""Takes over from the last daemon, and runs this one's event loop until it is told to stop."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

import uvloop

from ebpf_egress.config import paths
from ebpf_egress.config.settings import Settings
from ebpf_egress.kernel.programs import Verified
from ebpf_egress.node.addresses import OwnAddresses
from ebpf_egress.node.daemon import Daemon
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.health.reserve import DescriptorReserve
from ebpf_egress.runs import descriptors
from ebpf_egress.runs.store import Store


def run(
    settings: Settings,
    autostarted: bool,
    for_kubernetes: bool,
    pin_root: str,
    verified: Verified,
    fd_store: FdStore,
    on_ready: Callable[[], None],
) -> None:
    """Call this with the daemon's lock held."""
    store = Store(os.path.join(settings.state_dir, paths.RUN_RECORDS))
    descriptors.require_room(store.count_open())  # The last daemon's listeners need that room.
    fd_store.inherit()
    programs = verified.pin_maps()
    if not os.path.exists(f"{programs.folder}/programs/control"):
        programs.pin()

    async def serve() -> None:
        stopping, reserve, addresses = asyncio.Event(), DescriptorReserve(), OwnAddresses()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await addresses.refresh()
        daemon = Daemon(
            settings,
            autostarted,
            pin_root,
            programs,
            store,
            addresses,
            stopping,
            fd_store,
            reserve,
            for_kubernetes,
        )
        await daemon.recover()
        afterwards.callback(fd_store.close)
        afterwards.callback(daemon.close)
        await daemon.serve(on_ready)

    with contextlib.ExitStack() as afterwards:
        uvloop.run(serve())
