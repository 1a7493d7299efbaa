"""What can be asked of the daemon. Each public method is an operation, and its signature is checked."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from ebpf_egress.config import scalars
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.kernel.structs import RunState
from ebpf_egress.launcher import seccomp
from ebpf_egress.node import run_requests
from ebpf_egress.node.control import Caller, Operation
from ebpf_egress.node.workers import API_ADDRESS
from ebpf_egress.pki.trust import Trust, TrustFiles
from ebpf_egress.policy.load import assemble
from ebpf_egress.policy.review import lint
from ebpf_egress.runs import changes, ending, sites, starting, status
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run

TRUST_FOLDER = "/run/ebpf-egress"
UNCLAIMED_POLL_SECONDS = 0.2


class Operations:
    def __init__(self, registry: Registry, settings: Settings, pins: str, health: Callable[[], Json]) -> None:
        self._registry, self._settings, self._pins, self._health = registry, settings, pins, health
        self._trust = Trust(settings.ca_dir, settings.upstream_ca)
        self._seccomp = functools.cache(lambda: seccomp.compile_filter().hex())
        self._attaching = asyncio.Lock()
        self._trusting = asyncio.Lock()

    def table(self) -> dict[str, Operation]:
        return {name: getattr(self, name) for name in vars(Operations) if name[0] != "_" and name != "table"}

    async def launch(self, caller: Caller, flags: dict[str, Any]) -> Json:
        registry, settings = self._registry, self._settings
        order = await run_requests.order_from(caller, flags, settings, registry.clock.now())
        trust, calls = await self._trust_files(), self._seccomp()
        run = starting.prepare(registry, order, "kill")
        with sites.new_cgroup(settings.cgroup_parent, caller.pid) as site:
            await starting.start(registry, run, site, None)
        assert site.cgroup
        variables = {name: value.replace("{dir}", TRUST_FOLDER) for name, value in trust.env.items()}
        private = (
            settings.state_dir,
            self._pins,
            settings.credentials_dir,
            settings.contracts_dir,
            settings.file,
        )
        return {
            "id": run.id,
            "cgroup": site.cgroup[0],
            "env": {**variables, "EBPF_EGRESS_RUN_ID": run.id},
            "files": trust.files,
            "mounts": trust.mounts,
            "hide": [path for path in private if path],
            "seccomp": calls,
        }

    async def attach(
        self,
        caller: Caller,
        flags: dict[str, Any],
        cgroup: str | None = None,
        interface: str | None = None,
        pid: int | None = None,
        processes: str | None = None,
        sandbox: dict[str, Any] | None = None,
        reauthorize_command: str | None = None,
        authorization: dict[str, Any] | None = None,
    ) -> Json:
        """`processes` is a cgroup to kill or freeze. `authorization` is a `reauthorize` done elsewhere."""
        registry = self._registry
        order = await run_requests.order_from(caller, flags, self._settings, registry.clock.now())
        granted = None
        if authorization and order.policy:
            if not isinstance(limits := authorization.get("budget") or {}, dict):
                raise InvalidInput("attach: the authorization's budget must be a mapping")
            budget = assemble.budget_from(order.policy.budget, limits)
            order = order._replace(policy=order.policy.with_budget(budget))
            granted = run_requests.authorization(caller, authorization.get("by"), authorization.get("ticket"))
            granted["parent"] = run_requests.text(authorization, "parent")
        order = order._replace(
            label=sandbox,
            request=run_requests.digest(order),
            reauthorize_command=reauthorize_command,
            authorization=granted,
        )
        async with self._attaching:
            with await sites.existing(cgroup, interface, pid, processes) as found:
                run = sites.same_attach(registry, found.site, order)
                if run is None:
                    run = starting.prepare(registry, order, "isolate")
                    await starting.start(registry, run, found.site, found.take_namespace(), granted)
        return self._describe(run)

    async def trust(self, caller: Caller) -> Json:
        return (await self._trust_files())._asdict()

    async def status(self, caller: Caller, run: str | None = None, all: bool = False) -> Json:
        registry = self._registry
        if run is not None:
            return {"node": self._health(), "runs": [self._describe(registry.find(run))]}
        shown = {live.number: live for live in registry.runs.values()}
        for record in registry.store.latest() if all else ():
            if record.number not in shown:
                shown[record.number] = Run(record, registry.store.policy(record))
                await asyncio.sleep(0)
        return {
            "node": self._health(),
            "runs": [status.describe(shown[n], registry.ledger) for n in sorted(shown)],
        }

    async def wait(
        self, caller: Caller, run: str, follow: bool = False, timeout: float | int | None = None
    ) -> Json:
        find = self._registry.follow if follow else self._registry.find
        try:
            async with asyncio.timeout(timeout):
                while (found := find(run)).record.unclaimed:
                    await asyncio.sleep(UNCLAIMED_POLL_SECONDS)
                await found.concluded.wait()
        except TimeoutError:
            found = find(run)
        return self._describe(found)

    async def finish(
        self, caller: Caller, run: str, exit_status: int | None = None, follow: bool = False
    ) -> Json:
        registry = self._registry
        found = registry.follow(run) if follow else registry.find(run)
        ended_before = not found.active
        if exit_status is not None and found.record.exit_status is None:
            found.record.exit_status = exit_status
            registry.save(found)
        await ending.finish(registry, found)
        if exit_status is not None or ended_before:
            await self._release_launched(found)
        return self._describe(found)

    async def revoke(self, caller: Caller, run: str) -> Json:
        found = self._registry.find(run)
        if not found.active:
            await self._release_launched(found)
        else:
            found.ended_by = caller.fields()
            ending.end(self._registry, found, RunState.REVOKED, "operator")
        await found.concluded.wait()
        return self._describe(found)

    async def detach(self, caller: Caller, run: str) -> Json:
        found = self._registry.find(run)
        ending.end(self._registry, found, RunState.ACTIVE)
        if found.active:
            raise EgressError(f"run {run} is still active; `finish` or `revoke` it first")
        if (current := self._registry.follow(run)).id != run and current.sandbox:
            raise EgressError(f"the sandbox of run {run} now belongs to run {current.id}")
        if found.sandbox:
            self._registry.journal.require(found.event("detached", **caller.fields()))
            await ending.release(self._registry, found.sandbox)
        return self._describe(found)

    async def narrow(self, caller: Caller, run: str, drop: list[str]) -> Json:
        found = self._registry.find(run)
        await changes.narrow(self._registry, found, drop, {"by": "operator", **caller.fields()})
        return self._describe(found)

    async def widen(
        self,
        caller: Caller,
        run: str,
        flags: dict[str, Any],
        by: str,
        ticket: str,
        duration: str | None = None,
    ) -> Json:
        found, granted = self._registry.find(run), run_requests.authorization(caller, by, ticket)
        changes.require_active(self._registry, found, "widen")
        try:
            seconds = None if duration is None else scalars.limit(scalars.duration)(duration)
        except ValueError as error:
            raise InvalidInput(f'--for: "{duration}": {error}') from None
        now = found.now() if found.sandbox else self._registry.clock.now()
        expires_at = seconds and now + seconds
        # On the loop, so that the policy which these rules were checked against is the one that gets them.
        rules = assemble.extra_rules(
            found.policy,
            flags,
            caller.read,
            now,
            granted["by"],
            granted["ticket"],
            expires_at,
            self._settings.require,
        )
        warnings = [str(p) for p in lint.unchecked_by_tunnels(found.policy.widened(rules), rules, now)]
        await changes.widen(self._registry, found, rules, granted | {"expires_at": expires_at})
        return self._describe(found) | {"added": [rule.id for rule in rules], "warnings": warnings}

    async def reauthorize(
        self, caller: Caller, run: str, by: str, ticket: str, flags: dict[str, Any]
    ) -> Json:
        found, granted = self._registry.find(run), run_requests.authorization(caller, by, ticket)
        budget = assemble.budget_from(found.policy.budget, flags)
        return self._describe(
            await changes.reauthorize(self._registry, found, run_requests.text(flags, "id"), budget, granted)
        )

    async def reconcile(self, caller: Caller, run: str) -> Json:
        return await ending.reconcile(self._registry, self._registry.find(run))

    async def alert(self, caller: Caller, kind: str, message: str) -> None:
        self._registry.journal.emit({"event": "alert", "kind": kind[:64], "message": message[:4096]})

    async def _release_launched(self, run: Run) -> None:
        """Nothing that `run` started outlives its run. This is also the way to be rid of a frozen one."""
        if run.sandbox and run.sandbox.site.hook == "run":
            await ending.release(self._registry, run.sandbox)

    async def _trust_files(self) -> TrustFiles:
        async with self._trusting:
            files = await asyncio.to_thread(self._trust.prepare)
        return files._replace(env={**files.env, "EBPF_EGRESS_BROKER": f"http://{API_ADDRESS}"})

    def _describe(self, run: Run) -> Json:
        return status.describe(run, self._registry.ledger, detailed=True)
