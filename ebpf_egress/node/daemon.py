"""The node agent: one process and one event loop. Stopping it, in any way, opens nothing.

This is the only place that knows all of the daemon's parts. Each of them is given the few that it uses.
"""

import asyncio
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import assert_never

from ebpf_egress.audit.journal import open_journal
from ebpf_egress.config import paths
from ebpf_egress.config.settings import Settings
from ebpf_egress.config.state_dir import control_gid
from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.kernel import cgroup_tree, mounts
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.events import EventRing, Unlogged
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.kernel.tables import Tables
from ebpf_egress.model import control
from ebpf_egress.model.events import Alert, DaemonRecovered, Event
from ebpf_egress.model.replies import UninstallReply
from ebpf_egress.model.worker import HoldAnswer, HoldQuestion
from ebpf_egress.node import listeners, run_requests, systemd
from ebpf_egress.node.addresses import OwnAddresses
from ebpf_egress.node.control import Caller, ControlServer
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.health.checks import node_checks
from ebpf_egress.node.health.credentials import CredentialCheck
from ebpf_egress.node.health.dns import DnsCheck
from ebpf_egress.node.health.kubernetes import KubernetesCheck
from ebpf_egress.node.health.monitor import HealthMonitor
from ebpf_egress.node.health.reserve import DescriptorReserve
from ebpf_egress.node.hosts_files import HostsFiles
from ebpf_egress.node.metrics import Metrics
from ebpf_egress.node.recovery_calls import RecoveryCalls
from ebpf_egress.node.run_calls import RunCalls
from ebpf_egress.node.services import SandboxServices
from ebpf_egress.node.start_calls import StartCalls
from ebpf_egress.node.status import StatusCalls
from ebpf_egress.node.upstream_proxy import ProxyWatch
from ebpf_egress.policy.load.contract import node_deny
from ebpf_egress.runs import recovery
from ebpf_egress.runs.background import Background
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.departures import Departures
from ebpf_egress.runs.enforcer import Enforcer, SandboxOptions
from ebpf_egress.runs.families import Families
from ebpf_egress.runs.hooks import Hooks
from ebpf_egress.runs.kernel_events import KernelEventHandler
from ebpf_egress.runs.lifecycle import Phase
from ebpf_egress.runs.loader import RunLoader
from ebpf_egress.runs.manager import RunManager
from ebpf_egress.runs.monitor import SandboxMonitor
from ebpf_egress.runs.outages import Outages
from ebpf_egress.runs.proxy_routing import ProxyRouting
from ebpf_egress.runs.reserve import EndReserve
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import RunLog
from ebpf_egress.runs.sandbox import Sandbox
from ebpf_egress.runs.store import Store, StoreFailure
from ebpf_egress.runs.table import RunTable
from ebpf_egress.runs.tasks import Tasks

TICK_SECONDS = 0.5
IDLE_SECONDS = 2.0
HOUSEKEEPING_SECONDS = 60
STOP_SECONDS = 10.0
# While a thread parses a contract or reconciles a run, each system call of the loop may wait this long.
SWITCH_SECONDS = 0.0005


class Daemon:
    def __init__(
        self,
        settings: Settings,
        autostarted: bool,
        pin_root: str,
        programs: Programs,
        store: Store,
        addresses: OwnAddresses,
        stopping: asyncio.Event,
        fd_store: FdStore,
        reserve: DescriptorReserve,
        for_kubernetes: bool,
    ) -> None:
        self._settings, self._autostarted, self._pin_root = settings, autostarted, pin_root
        self._store, self._addresses, self._stopping, self._reserve = store, addresses, stopping, reserve
        self._cgroup_root, pins = mounts.cgroup_root(), programs.folder

        self._metrics, self._background = Metrics(), Background()
        self._observers = [self._metrics.observe]
        journal = self._journal = open_journal(settings, control_gid(settings), self._observe, Unlogged(pins))
        clock = self._clock = Clock(store)
        self._end_reserve = EndReserve(os.path.join(settings.state_dir, paths.RESERVED_ENDS))
        self._outages = Outages(os.path.join(settings.state_dir, paths.HEARTBEAT), clock)
        loader = RunLoader(store, journal.folder)
        runs = self._runs = RunTable(
            store, loader, self._end_reserve, lambda: journal.log.head.seq, self._report_damage
        )
        ledger, self._tables = Ledger(pins), Tables(pins)
        self._ledger = ledger
        former = None if clock.rebooted else store.fact("signature")
        programs = replace(programs, former_signature=int(former)) if former else programs
        hooks = self._hooks = Hooks(programs, listeners.claim_steering(fd_store))

        services = self._services = SandboxServices(
            settings, pins, runs, hooks, journal, addresses, self._narrow, fd_store, self._hold
        )
        routing = ProxyRouting(settings.proxy, addresses.current) if settings.proxy else None
        self._proxy = routing and ProxyWatch(routing, settings.upstream_ca)
        options = SandboxOptions(
            addresses.current,
            settings.splice_tunnels,
            settings.grant_quota,
            routing,
            services.names.current_hosts,
        )
        enforcer = self._enforcer = Enforcer(ledger, self._tables, hooks, services, options)
        log = self._log = RunLog(journal, ledger, self._drain_kernel_events)
        families = Families(runs, store, Tasks(store, ledger, self._tables, clock), ledger)
        manager = self._manager = RunManager(runs, enforcer, log, self._background, families)
        changes = self._changes = RunChanges(runs, manager, enforcer, log, clock, node_deny(settings.deny))
        departures = self._departures = Departures(store, journal, enforcer, clock)
        self._monitor = SandboxMonitor(manager, changes, log, ledger, hooks, self._background, departures)
        self._hosts_files = HostsFiles(services.names.hosts, self._sync)
        self._ring = EventRing(pins, KernelEventHandler(runs, enforcer, ledger, journal, manager.check))

        credentials = CredentialCheck(settings.credentials_dir, services.issuer)
        self._starts = StartCalls(
            settings,
            pin_root,
            runs,
            manager,
            enforcer,
            journal,
            clock,
            self._monitor,
            departures,
            credentials,
            changes,
        )
        self._calls = RunCalls(runs, manager, changes, log, clock, settings.require)
        self._denials = RecoveryCalls(settings, runs, changes, journal)
        self._observers.append(self._denials.observe)
        dns, broker = DnsCheck(services.names.upstream, settings.proxy), services.broker
        checks = node_checks(
            settings,
            pins,
            runs,
            enforcer,
            journal,
            clock,
            broker,
            fd_store,
            self._metrics.decisions_for,
            dns,
            reserve,
            credentials,
        )
        if self._proxy:
            checks.append(self._proxy.check)
            self._observers.append(self._proxy.observe)
        self._kubernetes = KubernetesCheck()
        if for_kubernetes:
            checks.append(self._kubernetes.check)
        self._health = HealthMonitor(settings.node_name, checks, dns, reserve, store, runs, journal, broker)
        self._status = StatusCalls(runs, ledger, self._health, self._denials.holds, families)
        self._control = ControlServer(self._perform, self._inside_run, reserve)

    async def recover(self) -> None:
        """Take over the runs that the last daemon left."""
        store, rebooted = self._store, self._clock.rebooted
        if self._proxy:
            await self._proxy.learn_addresses()
        runs = self._runs.load_open()
        folder, reserved = self._journal.folder, self._end_reserve.ends
        logged = {run: recovery.catch_up(run, folder, reserved.get(run.number)) for run in runs}
        if rebooted:
            self._departures.add(run for run in runs if run.life.has_sandbox and run.life.start_logged)
        displaced = await recovery.switch_programs(runs, self._hooks, rebooted)
        if store.fact("daemon") and runs:
            self._journal.emit(DaemonRecovered(runs=len(runs), rebooted=rebooted))
        recovery.rebuild_sandboxes(
            runs, self._enforcer, self._tables, self._ledger, self._manager.families, serve=not rebooted
        )
        self._services.resume()
        for run, found in logged.items():
            found = found._replace(rebooted=rebooted, has_ledger=self._ledger.read(run.number) is not None)
            if sandbox := self._enforcer.sandbox_of(run):
                lost = sandbox.entry.narrowings > run.record.narrowings
                found = found._replace(displaced=sandbox.number in displaced, narrowing_lost=lost)
            self._manager.apply(run, found)
            kept = sandbox and sandbox.number in self._services.kept_listeners
            self._outages.daemon_is_back(run, nothing_broke=bool(kept) and self._services.broker.handed_over)
        self._manager.recovered(runs)
        await self._services.broker.resumed()
        for run in runs:
            await run.until(lambda life: life.phase is not Phase.ABANDONING)
            if run.damage:
                self._report_damage(run)
            await self._changes.apply_node_deny(run)
        for run in runs:
            if run.life.phase is Phase.ACTIVE:  # The last daemon may have died half-way through a family.
                await self._changes.narrow_children(run, [])
                await self._changes.carry_on(run)
        self._drain_kernel_events()
        self._outages.beat()
        with contextlib.suppress(StoreFailure):
            self._clock.settle()
            store.set_fact("signature", self._hooks.signature)
            store.set_fact("daemon", os.getpid())

    async def serve(self, on_ready: Callable[[], None]) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        loop.add_reader(self._ring.fd, self._ring.drain)
        duties = [self._tick(), self._addresses.follow(self._guard_addresses), self._journal.outbox.deliver()]
        duties.append(self._health.watch())
        if self._proxy:
            duties.append(self._proxy.follow_addresses(lambda: self._sync(self._enforcer.sandboxes)))
            duties.append(self._proxy.follow_health())
        if settings.metrics:
            duties.append(self._metrics.serve(settings.metrics, self._health.report, self._reserve))
        running = [asyncio.create_task(duty) for duty in duties]
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()
        gc.set_threshold(20_000)  # Events free themselves, and each collection is a pause for every run.
        with _state_dir_linked(settings):
            await self._control.open(settings.state_dir, control_gid(settings))
            on_ready()
            systemd.notify("READY=1")
            stop = asyncio.create_task(self._stopping.wait())
            done, _ = await asyncio.wait([stop, *running], return_when=asyncio.FIRST_COMPLETED)
            self._control.close()
        for duty in running:
            duty.cancel()
        await self._wind_down()
        for finished in done:
            finished.result()

    def close(self) -> None:
        """Call this after the loop. Runs stay in force, and with none, nothing stays in the kernel."""
        for run in self._runs.unsaved():
            self._manager.save(run)
        self._outages.beat()
        self._journal.close()
        with contextlib.suppress(StoreFailure):
            self._store.set_fact("daemon", 0)
        self._store.close()
        if not self._runs.open and self._journal.writable:
            mounts.remove_pins(self._pin_root)
            own = Cgroup.path_of(os.getpid(), self._cgroup_root)
            cgroup_tree.clear_away(self._settings.cgroup_parent, own)

    async def _wind_down(self) -> None:
        """Take on nothing new, and let what is under way end. Kernel events now wait for the next daemon."""
        systemd.notify("STOPPING=1")
        if self._stopping.is_set():
            self._services.store.cancel_restart()
        if self._manager.families.tasks.in_kernel and await systemd.is_shutting_down():
            await self._manager.shut_down()
        await self._services.stop_accepting()
        asyncio.get_running_loop().remove_reader(self._ring.fd)
        self._drain_kernel_events()
        await self._background.settle(STOP_SECONDS)
        await self._services.leave()

    async def _tick(self) -> None:
        journal, retention = self._journal, self._settings.retention
        busy_at = kept_at = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for run in self._runs.unsaved():
                self._manager.save(run)
                await asyncio.sleep(0)
            self._manager.families.close_idle_tasks()
            await self._monitor.look_at(
                self._enforcer.sandboxes, can_open_files=not self._reserve.exhausted()
            )
            with self._reserve.lent():  # The log must be able to record that descriptors have run out.
                journal.maintain()
                self._services.record_left()
            self._outages.tick(self._runs.open.values(), journal.writable)
            self._denials.tick()
            self._services.store.maintain()
            self._services.names.follow_resolv_conf()
            self._hosts_files.look(self._enforcer.sandboxes)
            self._services.broker.set_log_writable(journal.writable)
            systemd.notify("WATCHDOG=1")
            now = time.monotonic()
            if now - kept_at > HOUSEKEEPING_SECONDS:
                kept_at = now
                journal.save()
                with contextlib.suppress(StoreFailure):
                    self._store.forget_before(time.time() - retention if retention else 0)
            if (
                self._runs.open
                or not self._background.idle
                or self._control.callers
                or journal.outbox.pending
                or self._denials.busy
                or self._departures.recent
            ):
                busy_at = now
            elif self._autostarted and now - busy_at > IDLE_SECONDS:
                return

    def _report_damage(self, run: Run) -> None:
        self._manager.report_damage(run)

    def _drain_kernel_events(self) -> None:
        self._ring.drain(self._ring.capacity)

    def _guard_addresses(self, added: set[str]) -> None:
        self._services.broker.forget_host_addresses()
        self._monitor.guard_addresses(self._enforcer.sandboxes, added)

    def _sync(self, sandboxes: list[Sandbox]) -> None:
        self._services.broker.forget_host_addresses()
        self._monitor.sync(sandboxes)

    async def _narrow(self, run: Run, drop: list[str], rule: str | None) -> None:
        await (self._changes.drop_on_use(run, rule, drop) if rule else self._changes.narrow(run, drop, None))

    async def _hold(self, question: HoldQuestion) -> HoldAnswer:
        return await self._denials.hold(question)

    def _observe(self, event: Event) -> None:
        for observe in self._observers:
            observe(event)

    def _inside_run(self, pid: int) -> bool:
        try:
            path = Cgroup.path_of(pid, self._cgroup_root)
        except OSError:
            return True  # It has gone, or we cannot see it. Either way we cannot tell.
        return any(s.processes and s.processes.holds(path) for s in self._enforcer.sandboxes)

    async def _perform(self, caller: Caller, call: control.AnyCall) -> object:
        status = self._status.of
        match call:
            case control.LaunchCall():
                return await self._starts.launch(caller, call)
            case control.OpenCall():
                return status(await self._starts.open(caller, call))
            case control.AttachCall():
                run = await self._starts.attach(caller, call)
                await self._hosts_files.read_first(self._enforcer.sandbox_of(run))
                routing = self._enforcer.routing
                warnings = list(routing.warnings(run.policy.rules)) if routing else []
                return {**status(run), "warnings": warnings} if warnings else status(run)
            case control.NetworkCall():
                return await self._starts.network(call.pid)
            case control.TrustCall():
                return await self._starts.trust(call.within)
            case control.StatusCall():
                return await self._status.status(call)
            case control.ExamineCall():
                self._services.names.follow_resolv_conf()
                if self._proxy:
                    await self._proxy.probe_if_failing()
                return await self._health.examine()
            case control.HealthCall():
                return await self._health.report()
            case control.KubernetesReportCall():
                self._kubernetes.note(caller.pid, call.problems)
            case control.WaitCall():
                return status(await self._calls.wait(call))
            case control.FinishCall():
                return status(await self._calls.finish(call))
            case control.RevokeCall():
                return status(await self._calls.revoke(caller, call))
            case control.DetachCall():
                run = await self._calls.detach(caller, call)
                self._departures.detached(run)
                return status(run)
            case control.NarrowCall():
                return status(await self._calls.narrow(caller, call))
            case control.WidenCall():
                run, added, warnings = await self._calls.widen(caller, call)
                self._denials.holds.review()
                warnings += await self._services.reach_warnings(run, added)
                return self._status.widened(run, added, warnings)
            case control.ReauthorizeCall():
                return status(await self._calls.reauthorize(caller, call))
            case control.PendingCall():
                return self._denials.pending(call)
            case control.ApproveCall():
                run, added = await self._denials.approve(caller, call)
                return self._status.widened(run, added, [], brief=True)
            case control.RejectCall():
                return status(self._denials.reject(caller, call))
            case control.ReconcileCall():
                return await self._log.reconcile(self._runs.find(call.run))
            case control.AlertCall():
                self._journal.emit(Alert(kind=call.kind[:64], message=call.message[:4096]))
            case control.HandoverCall():
                self._hand_over(caller)
            case control.UninstallCall():
                return await self._uninstall(caller, call.force)
            case _:
                assert_never(call)
        return None

    def _hand_over(self, caller: Caller) -> None:
        if not self._autostarted or caller.uid:
            raise CannotEnforce(
                f"a daemon is already running for {self._settings.state_dir}, as pid {os.getpid()}"
            )
        self._stopping.set()

    async def _uninstall(self, caller: Caller, force: bool) -> UninstallReply:
        runs = [sandbox.run for sandbox in self._enforcer.sandboxes]
        active = [run.id for run in runs if run.active]
        if active and not force:
            shown = ", ".join(active[:10])
            raise EgressError(f"{len(active)} runs are active ({shown}); end them first, or give --force")
        for run in runs:
            run.revoked_by = run_requests.operator(caller)
            self._manager.end(run, "revoked", "uninstalled")
        await asyncio.gather(*map(self._manager.release, runs))
        self._departures.clear()
        asyncio.get_running_loop().call_later(0.05, self._stopping.set)  # This answer goes out first.
        return UninstallReply(revoked=active, detached=[run.id for run in runs], pid=os.getpid())


@contextlib.contextmanager
def _state_dir_linked(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        if settings.state_dir_link:
            with contextlib.suppress(OSError):  # Commands are only slower without it.
                os.makedirs(paths.STATE_DIR_LINKS, exist_ok=True)
                os.symlink(settings.state_dir, settings.state_dir_link)
            cleanup.enter_context(contextlib.suppress(OSError))
            cleanup.callback(os.rmdir, paths.STATE_DIR_LINKS)
            cleanup.callback(os.unlink, settings.state_dir_link)
        yield
