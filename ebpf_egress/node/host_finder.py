"""Finds the addresses at which the broker may reach a host for one sandbox, or says why there are none."""

import asyncio
import socket
from collections.abc import Collection

from ebpf_egress.audit import guard_advice
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.decide.synthetic import UNKNOWN
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.names import is_address
from ebpf_egress.resolver.names import HOSTS_TTL, NodeNames
from ebpf_egress.resolver.replies import is_host_name
from ebpf_egress.runs.sandbox import Sandbox

ADDRESS_TTL = 3600.0  # for a host that is itself an address
WARNING_SECONDS = 2.0
WARNED_HOSTS = 32


class HostFinder:
    def __init__(self, sandbox: Sandbox, names: NodeNames, own_addresses: Collection[str]) -> None:
        self._sandbox, self._names, self._own_addresses = sandbox, names, own_addresses

    async def find(self, host: str, port: int) -> HostAddresses:
        """A name must have been judged and debited first."""
        sandbox, routing = self._sandbox, self._sandbox.reach.routing

        def is_usable(address: str) -> bool:
            may_dial = sandbox.reach.may_dial(sandbox.run, host, address, port)
            return may_dial and bool(routing or _has_route(address))

        if is_address(host):
            return self._guarded(host, port, [host], ADDRESS_TTL)
        if listed := sandbox.reach.hosts.own_addresses(sandbox.run.policy, host, sandbox.run.now()):
            return self._guarded(host, port, listed, HOSTS_TTL)
        lookups = await self._names.both(host, is_usable)
        if answered := [lookup for lookup in lookups.values() if lookup.addresses]:
            found = [address for lookup in answered for address in lookup.addresses]
            return self._guarded(host, port, found, min(lookup.ttl for lookup in answered))
        return HostAddresses(Reason.ORIGIN_UNREACHABLE, cause=self._names.failure(host, lookups[4].rcode))

    async def warnings(self, rule_ids: list[str]) -> list[str]:
        """Say which hosts of these rules will not work, because of their addresses or the node's proxy."""
        run, routing = self._sandbox.run, self._sandbox.reach.routing
        rules = list(filter(None, map(run.policy.rule, rule_ids)))
        hosts = {to.host: None for rule in rules for to in rule.destinations if is_host_name(to.host)}
        named = [host for host in hosts if not is_address(host) and not reach.is_denied(run.policy, host)]
        checks = [asyncio.create_task(self._guard_warning(host)) for host in named[:WARNED_HOSTS]]
        if checks:
            await asyncio.wait(checks, timeout=WARNING_SECONDS)
        found = [check.result() for check in checks if not check.cancel()]
        return [*filter(None, found), *(routing.warnings(rules) if routing else ())]

    def why_not(self, host: str, address: str) -> Decision:
        """Give the grounds on which a host may not be reached at one of its addresses."""
        run = self._sandbox.run
        decision = reach.address_decision(run.dialling_policy, host, address, run.now(), self._own_addresses)
        if reach.is_denied(run.policy, address) and decision.reason is not Reason.HOST_DENIED:
            return refused(Reason.HOST_DENIED)
        if decision.allowed or (run.record.observe and decision.reason is not Reason.HOST_DENIED):
            return refused(Reason.ADDRESS_GUARD, decision.rule or decision.nearest_rule)
        return decision

    def _guarded(self, host: str, port: int, found: list[str], ttl: float) -> HostAddresses:
        run, kernel = self._sandbox.run, self._sandbox.reach
        routing = kernel.routing
        if routing and any(routing.is_proxy(host, address, port) for address in found):
            return HostAddresses(Reason.DESTINATION_IS_PROXY)
        refusals = [address for address in found if not kernel.may_dial(run, host, address, port)]
        if routing and routing.proxy.carries(host, found):
            # A run that began before the node had its proxy was not checked as it started.
            if not is_address(host) and (why := routing.objection(run.policy, run.record.observe)):
                return HostAddresses(Reason.ADDRESS_UNCHECKED, cause=why)
            # The proxy may pick any of the addresses, so all that are known must pass.
            refusals = [
                address for address in refusals if is_address(host) or address not in UNKNOWN.values()
            ]
            passed = () if refusals else tuple(found)
        else:
            passed = tuple(address for address in found if address not in refusals)
        if not passed:
            reason = self.why_not(host, refusals[0]).reason
            explained = reason is Reason.ADDRESS_GUARD and not is_address(host)
            return HostAddresses(
                reason, cause=guard_advice.sentence(host, refusals[0]) if explained else None
            )
        own = tuple(a for a in passed if any(str(form) in self._own_addresses for form in guard.readings(a)))
        return HostAddresses(
            Reason.ALLOWED, 0 if is_address(host) else kernel.grants.number(host), passed, own, ttl
        )

    async def _guard_warning(self, host: str) -> str | None:
        sandbox, lookups = self._sandbox, await self._names.both(host)
        found = [a for lookup in lookups.values() for a in lookup.addresses if a not in UNKNOWN.values()]
        if not found or any(sandbox.reach.may_reach(sandbox.run, host, address) for address in found):
            return None
        guarded = self.why_not(host, found[0]).reason is Reason.ADDRESS_GUARD
        return f"still denied: {guard_advice.sentence(host, found[0])}" if guarded else None


def _has_route(address: str) -> bool:
    """Connecting a UDP socket consults the routing table, and sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.connect((address, 9))
    except OSError:
        return False
    return True
