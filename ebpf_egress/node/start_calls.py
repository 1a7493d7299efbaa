"""Answers the control calls that start a run, and those that say what a new sandbox will need."""

import asyncio
import functools

from ebpf_egress.audit.journal import Journal
from ebpf_egress.audit.log.writer import LogUnwritable
from ebpf_egress.config.paths import SANDBOX_FILES
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import InvalidInput
from ebpf_egress.kernel.links import attachment, devices
from ebpf_egress.launcher import seccomp
from ebpf_egress.model.control import AttachCall, LaunchCall, OpenCall
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.replies import LaunchReply, NetworkReply, TrustReply
from ebpf_egress.model.status import OnTerminal
from ebpf_egress.model.worker import API_ADDRESS
from ebpf_egress.node import run_requests
from ebpf_egress.node.control import Caller
from ebpf_egress.node.health.credentials import CredentialCheck
from ebpf_egress.pki.trust import Trust
from ebpf_egress.policy.load.assemble import budget_from
from ebpf_egress.resolver.system import parse_hosts
from ebpf_egress.runs import admission, discovery, placement
from ebpf_egress.runs.admission import RunRequest
from ebpf_egress.runs.attach_points import NoSandbox, hooked_links, process_cgroup, same_place
from ebpf_egress.runs.changes import RunChanges
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.departures import Departures
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.manager import RunManager
from ebpf_egress.runs.monitor import SandboxMonitor
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.table import RunTable


class StartCalls:
    def __init__(
        self,
        settings: Settings,
        pin_root: str,
        runs: RunTable,
        manager: RunManager,
        enforcer: Enforcer,
        journal: Journal,
        clock: Clock,
        monitor: SandboxMonitor,
        departures: Departures,
        credentials: CredentialCheck,
        changes: RunChanges,
    ) -> None:
        self._credentials = credentials
        self._monitor, self._departures, self._changes = monitor, departures, changes
        self._settings, self._runs, self._manager = settings, runs, manager
        self._enforcer, self._journal, self._clock = enforcer, journal, clock
        private = (
            settings.state_dir,
            pin_root,
            settings.credentials_dir,
            settings.contracts_dir,
            settings.file,
            *(source.secret_file for source in settings.credentials),
            settings.proxy.auth_file if settings.proxy else None,
        )
        self._hidden = [path for path in private if path]
        self._trust = Trust(settings.ca_dir, settings.upstream_ca)
        self._seccomp = functools.cache(lambda: seccomp.compile_filter().hex())
        self._attaching, self._trusting = asyncio.Lock(), asyncio.Lock()

    async def launch(self, caller: Caller, call: LaunchCall) -> LaunchReply:
        request = await self._request(caller, call.flags)
        trust, calls = await self.trust(), self._seccomp()
        run = self._launched_before(caller)
        if run is None:
            run = self._admit(request, "kill")
            with placement.new_cgroup(self._settings.cgroup_parent, caller.pid) as point:
                await self._manager.start(run, point, None, None)
            await self._changes.carry_on(run)
        sandbox = self._enforcer.sandbox_of(run)
        assert sandbox and sandbox.cgroup
        routing = self._enforcer.routing
        variables = {name: value.replace("{dir}", SANDBOX_FILES) for name, value in trust["env"].items()}
        return LaunchReply(
            id=run.id,
            cgroup=sandbox.cgroup.path,
            env={**run.policy.placeholders, **variables, "EBPF_EGRESS_RUN_ID": run.id},
            files=trust["files"],
            mounts=trust["mounts"],
            hide=self._hidden,
            seccomp=calls,
            behind_proxy=routing is not None,
            warnings=[
                *self._credentials.warnings(run.policy, run.now()),
                *(routing.warnings(run.policy.rules) if routing else ()),
            ],
        )

    async def open(self, caller: Caller, call: OpenCall) -> Run:
        request = await self._request(caller, call.flags)
        if request.on_terminal:
            raise InvalidInput("an open run has no processes, so --on-terminal belongs on its children")
        run = self._launched_before(caller)
        if run is None:
            run = self._admit(request, "isolate")
            await self._manager.start(run, NoSandbox(), None, None)
            await self._changes.carry_on(run)
        return run

    async def attach(self, caller: Caller, call: AttachCall) -> Run:
        request = await self._request(caller, call.flags)
        approval = None
        if (remote := call.authorization) and (policy := request.policy):
            approval = run_requests.approval(caller, remote.by, remote.ticket)
            request = request._replace(
                policy=policy.with_budget(budget_from(policy.budget, remote.budget or {})),
                parent=run_requests.optional_text("parent", remote.parent),
                unauthorized_budget=policy.budget,
            )
        request = request._replace(
            labels=call.sandbox,
            cluster_task=call.cluster_task,
            digest=run_requests.digest(request),
            reauthorize_command=call.reauthorize_command,
            approve_command=call.approve_command,
        )
        async with self._attaching:
            with await _find(call) as found:
                self._monitor.release_predecessors(self._enforcer.sandboxes, found.point)
                if run := admission.repeated_attach(self._enforcer.sandboxes, found.point, request):
                    return run
                if request.on_terminal not in (None, "isolate") and not process_cgroup(found.point):
                    raise InvalidInput(
                        f"an interface has no processes to {request.on_terminal}: use --on-terminal isolate"
                    )
                if request.recovery.kill_after and not process_cgroup(found.point):
                    raise InvalidInput("an interface has no processes to kill: leave out --kill-after")
                run = self._admit(request, "isolate")
                run.record.hosts = parse_hosts(call.hosts)
                await self._manager.start(run, found.point, found.take_namespace(), approval)
                self._departures.attached(run)
        await self._changes.carry_on(run)
        return run

    async def network(self, pid: int) -> NetworkReply:
        async with self._attaching:
            point = (await discovery.network_of(pid, None)).point
            links = hooked_links(point)
            runs = (sandbox.run for sandbox in self._enforcer.sandboxes if same_place(point, sandbox.point))
            run = next((run.id for run in runs if run.life.start_logged and run.life.keeps_sandbox), None)
        switch = await asyncio.to_thread(devices.unrouted_switch, links)
        return NetworkReply(
            links=[link.name for link in links], run=run, switch=switch, tcx=attachment.has_tcx()
        )

    async def trust(self, within: str | None = None) -> TrustReply:
        async with self._trusting:
            files = await asyncio.to_thread(self._trust.prepare)
        variables = {**files.env, "EBPF_EGRESS_BROKER": f"http://{API_ADDRESS}"}
        if within:
            variables = {**self._manager.families.current(within).policy.placeholders, **variables}
        return TrustReply(env=variables, files=files.files, mounts=files.mounts)

    async def _request(self, caller: Caller, flags: PolicyFlags) -> RunRequest:
        within = run_requests.optional_text("within", flags.get("within"))
        parent = self._manager.families.current(within) if within else None
        return await run_requests.run_request(caller, flags, self._settings, self._clock.now(), parent)

    def _admit(self, request: RunRequest, default_action: OnTerminal) -> Run:
        if not self._journal.writable:
            raise LogUnwritable(f"{self._journal.log.problem}; no run starts until it can be written")
        if request.policy:
            self._credentials.refuse_near_miss(request.policy)
        if request.policy and (routing := self._enforcer.routing):
            routing.require_enforceable(request.policy, request.observe)
        run = admission.admit(self._runs, request, default_action)
        self._manager.families.admit(run, request.cluster_task, request.unauthorized_budget)
        run.start_clock(self._clock)
        return run

    def _launched_before(self, caller: Caller) -> Run | None:
        """Find the run that an earlier attempt of this call started, before its daemon died."""
        runs = (run for run in self._runs.open.values() if caller.call_id in run.record.calls)
        return next((run for run in runs if run.life.start_logged and run.life.keeps_sandbox), None)


async def _find(call: AttachCall) -> discovery.FoundSandbox:
    if call.network_of is not None:
        return await discovery.network_of(call.network_of, call.processes)
    return await discovery.existing(call.cgroup, call.interface, call.pid, call.processes)
