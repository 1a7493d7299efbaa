"""The node agent: one process and one event loop. Stopping it, in any way, opens nothing."""

import asyncio
import collections
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import uvloop

from ebpf_egress.audit.analysis.drift import Drift
from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.log.writer import AuditLog
from ebpf_egress.audit.notify.outbox import Outbox
from ebpf_egress.client import autostart, transport
from ebpf_egress.config import paths
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import CannotEnforce, DaemonDown, EgressError
from ebpf_egress.kernel import libbpf, mounts, programs
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.events import Unlogged
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.kernel.tables import Tables
from ebpf_egress.node.addresses import OwnAddresses
from ebpf_egress.node.control import Caller, ControlServer
from ebpf_egress.node.metrics import Metrics
from ebpf_egress.node.operations import Operations
from ebpf_egress.node.services import Services
from ebpf_egress.runs import changes, ending, sites
from ebpf_egress.runs.adoption import adopt
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.registry import Registry, logger
from ebpf_egress.runs.store import Store, StoreFailure
from ebpf_egress.runs.watch import Watch

TICK_SECONDS = 0.5
IDLE_SECONDS = 2.0
HOUSEKEEPING_SECONDS = 60
STOP_SECONDS = 10.0
MOST_FILES = 1 << 18


def serve(settings: Settings, on_demand: bool) -> None:
    """An on-demand daemon exits when it has nothing to do, and gives way to one that is started by hand."""
    if os.geteuid():
        raise CannotEnforce("the daemon needs root; use sudo")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a `run` that summons us has blocked those it passes on
    libbpf.library()
    mounts.cgroup_root()
    autostart.prepare_state_dir(settings)
    logging.basicConfig(format="%(asctime)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, MOST_FILES), most))

    with contextlib.ExitStack() as starting:
        if not on_demand:  # or else whoever summoned us holds it
            starting.enter_context(autostart.locked(settings, paths.START_LOCK, autostart.START_SECONDS))
            with contextlib.suppress(DaemonDown):
                transport.call("give_way", config=settings.file)
        with (
            autostart.locked(settings, paths.DAEMON_LOCK, 2 * STOP_SECONDS),
            contextlib.ExitStack() as afterwards,
        ):
            uvloop.run(Daemon(settings, on_demand).run(starting, afterwards))


class Daemon:
    def __init__(self, settings: Settings, on_demand: bool) -> None:
        self._settings, self._on_demand = settings, on_demand
        self._cgroup_root = mounts.cgroup_root()
        self._version = version("ebpf-egress")
        self._stopping = asyncio.Event()

    async def run(self, starting: contextlib.ExitStack, afterwards: contextlib.ExitStack) -> None:
        """Closes `starting` once it is ready. What it leaves on `afterwards` is for after the loop."""
        settings, loop = self._settings, asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._stopping.set)
        addresses, metrics = OwnAddresses(), Metrics()
        pin_root = mounts.pin_root(settings.state_dir)
        store = Store(os.path.join(settings.state_dir, paths.RUN_RECORDS))
        loaded, _ = await asyncio.gather(asyncio.to_thread(_load, pin_root, settings), addresses.refresh())
        registry = self._registry = _registry(settings, loaded, store, addresses, metrics)
        self._services = registry.services = Services(registry, settings, loaded.folder)
        watch = Watch(registry, loaded.folder)
        await adopt(registry)
        watch.listen()

        operations = Operations(registry, settings, pin_root, self._health).table()
        operations |= {"give_way": self._give_way, "uninstall": self._uninstall}
        self._control = ControlServer(operations, self._inside_run)
        duties = [
            self._keep_watch(watch),
            addresses.follow(lambda added: changes.guard_addresses(registry, added)),
            registry.journal.outbox.deliver(),
        ]
        if settings.metrics:
            duties.append(metrics.serve(settings.metrics, self._health))
        tasks = [asyncio.create_task(duty) for duty in duties]
        gc.freeze()
        gc.set_threshold(20_000)  # events free themselves, and each collection is a pause for every run
        with _signposted(settings):
            await self._control.open(settings.state_dir, autostart.control_gid(settings))
            starting.close()
            _tell_systemd("READY=1")
            stop = asyncio.create_task(self._stopping.wait())
            done, _ = await asyncio.wait([stop, *tasks], return_when=asyncio.FIRST_COMPLETED)
            self._control.close()
        for task in tasks:
            task.cancel()
        afterwards.callback(self._close, pin_root)
        await self._wind_down(watch)
        for finished in done:
            finished.result()

    async def _wind_down(self, watch: Watch) -> None:
        """Take on nothing new, and let what is under way end. Kernel events now wait for the next daemon."""
        registry = self._registry
        _tell_systemd("STOPPING=1")
        for sandbox in registry.sandboxes:
            self._services.close(sandbox)
        await self._services.broker.close()
        watch.stop()
        await registry.settle(STOP_SECONDS)

    def _close(self, pin_root: str) -> None:
        """Runs stay in force. With none, nothing of ours stays in the kernel."""
        registry = self._registry
        for run in [run for run in registry.runs.values() if run.unsaved]:
            registry.save(run)
        registry.journal.maintain()
        registry.journal.save()
        registry.journal.log.close()
        with contextlib.suppress(StoreFailure):
            registry.store.set_fact("daemon", 0)
        registry.store.close()
        if not registry.sandboxes and registry.journal.writable:
            mounts.remove_pins(pin_root)
            sites.remove_default_parent(self._settings.cgroup_parent)

    async def _keep_watch(self, watch: Watch) -> None:
        registry, retention = self._registry, self._settings.retention
        busy_at = kept_at = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await watch.tick()
            registry.journal.maintain()
            self._services.broker.set_log_writable(registry.journal.writable)
            _tell_systemd("WATCHDOG=1")
            now = time.monotonic()
            if now - kept_at > HOUSEKEEPING_SECONDS:
                kept_at = now
                registry.journal.save()
                with contextlib.suppress(StoreFailure):
                    registry.store.forget_before(time.time() - retention if retention else 0)
            if not registry.idle or self._control.callers or registry.journal.outbox.pending:
                busy_at = now
            elif self._on_demand and now - busy_at > IDLE_SECONDS:
                return

    def _inside_run(self, pid: int) -> bool:
        try:
            path = Cgroup.path_of(pid, self._cgroup_root)
        except OSError:
            return True  # it has gone, or we cannot see it: either way we cannot tell
        return any(s.processes and s.processes.holds(path) for s in self._registry.sandboxes)

    def _health(self) -> Json:
        registry = self._registry
        log, outbox = registry.journal.log, registry.journal.outbox
        failures = [problem for problem in (log.problem, registry.store_problem) if problem]
        return {
            "name": self._settings.node_name,
            "daemon": "up",
            "pid": os.getpid(),
            "version": self._version,
            "healthy": not failures,
            "problems": [*failures, *outbox.problems, *filter(None, [registry.clock.problem])],
            "log": {"seq": log.head.seq, "hash": log.head.hash, "writable": registry.journal.writable},
            "outbox_pending": outbox.pending,
            "events_lost": registry.journal.events_lost,
            "runs": collections.Counter(run.record.state for run in registry.runs.values()),
            "broker_pids": self._services.broker.pids,
        }

    async def _give_way(self, caller: Caller) -> None:
        if not self._on_demand or caller.uid:
            raise CannotEnforce(
                f"a daemon is already running for {self._settings.state_dir}, as pid {os.getpid()}"
            )
        self._stopping.set()

    async def _uninstall(self, caller: Caller, force: bool = False) -> Json:
        registry = self._registry
        active = [sandbox.run.id for sandbox in registry.sandboxes if sandbox.run.active]
        if active and not force:
            shown = ", ".join(active[:10])
            raise EgressError(f"{len(active)} runs are active ({shown}); end them first, or give --force")
        released = registry.sandboxes
        for sandbox in released:
            sandbox.run.ended_by = caller.fields()
            ending.end(registry, sandbox.run, RunState.REVOKED, "uninstalled")
        await asyncio.gather(*(ending.release(registry, sandbox) for sandbox in released))
        asyncio.get_running_loop().call_later(0.05, self._stopping.set)  # after this answer
        return {"revoked": active, "detached": [sandbox.run.id for sandbox in released], "pid": os.getpid()}


def _load(pin_root: str, settings: Settings) -> programs.Programs:
    loaded = programs.load(pin_root, settings.programs or programs.OBJECT, settings.event_buffer)
    if not os.path.exists(f"{loaded.folder}/programs/control"):
        loaded.pin()
    return loaded


def _registry(
    settings: Settings, loaded: programs.Programs, store: Store, addresses: OwnAddresses, metrics: Metrics
) -> Registry:
    state, name = settings.state_dir, settings.node_name
    log = AuditLog(
        settings.audit_dir, name, settings.retention, settings.audit_stdout, autostart.control_gid(settings)
    )
    outbox = Outbox(os.path.join(state, "outbox"), settings.notify, settings.upstream_ca)
    journal = Journal(
        log, settings.audit_dir, name, outbox, Drift(state), metrics.observe, Unlogged(loaded.folder)
    )
    clock = Clock(store)
    hooks = Hooks(loaded if clock.rebooted else replace(loaded, former_signature=store.fact("signature")))
    kernel = (Ledger(loaded.folder), Tables(loaded.folder), hooks)
    return Registry(
        store,
        clock,
        *kernel,
        journal,
        addresses.current,
        settings.splice_tunnels,
        settings.grant_quota,
    )


@contextlib.contextmanager
def _signposted(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if settings.state_dir_link:
            with contextlib.suppress(OSError):  # commands are only slower without it
                os.makedirs(paths.STATE_DIR_LINKS, exist_ok=True)
                os.symlink(settings.state_dir, settings.state_dir_link)
            cleanup.enter_context(contextlib.suppress(OSError))
            cleanup.callback(os.rmdir, paths.STATE_DIR_LINKS)
            cleanup.callback(os.unlink, settings.state_dir_link)
        yield


def _tell_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
            try:
                link.sendto(message.encode(), address.replace("@", "\0", 1) if address[0] == "@" else address)
            except OSError as error:
                logger.warning("cannot tell systemd %s: %s", message, error.strerror)
