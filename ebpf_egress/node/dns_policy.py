"""Stands between one sandbox's lookups and their answers: judges, debits, guards, grants and logs."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Collection

from ebpf_egress.audit import guard_advice
from ebpf_egress.audit.decisions import FREE, decision_event
from ebpf_egress.audit.journal import Journal
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.orig_dst import OrigDstTable
from ebpf_egress.kernel.tables import GrantTarget
from ebpf_egress.model.events import Charge, DecisionEvent, EventDestination, Process
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.decide.synthetic import UNKNOWN
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.names import is_address
from ebpf_egress.resolver.names import HOSTS_TTL, NodeNames
from ebpf_egress.resolver.replies import is_host_name
from ebpf_egress.resolver.service import NameVerdict
from ebpf_egress.resolver.wire import NXDOMAIN, SERVFAIL
from ebpf_egress.runs import unlisted
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.failures import count_failure
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.sandbox import Sandbox

SEARCHED_LABELS = 8
ADDRESS_TTL = 3600.0  # for a host that is itself an address
WARNING_SECONDS = 2.0
WARNED_HOSTS = 32
_SERVICE = re.compile(r"_[a-z0-9-]{1,15}\._(?:tcp|udp|tls)\.(.+)")  # RFC 6335 limits a service name's length.
_OUT_OF_REACH = (Reason.HOST_NOT_ALLOWED, Reason.HOST_DENIED, Reason.RULE_EXPIRED, Reason.RULE_DROPPED)
_NO_SUCH_HOST = refused(Reason.HOST_NOT_ALLOWED)


class SandboxDnsPolicy:
    """It serves the resolver as its `DnsPolicy`, and looks up the hosts that the broker dials."""

    def __init__(
        self,
        sandbox: Sandbox,
        orig_dst: OrigDstTable,
        ledger: Ledger,
        journal: Journal,
        own_addresses: Collection[str],
        names: NodeNames,
    ) -> None:
        self.verify_source = orig_dst.verify_datagram
        self._sandbox, self._orig_dst, self._ledger = sandbox, orig_dst, ledger
        self._journal, self._own_addresses, self._names = journal, own_addresses, names
        self._failed: set[str] = set()

    @property
    def epoch(self) -> int:
        return self._sandbox.reach.grants.epoch

    def last_sender(self) -> Process | None:
        return self._orig_dst.last().process

    def ask(self, name: str, sender: Process | None) -> NameVerdict:
        if self._is_explained(name):
            event = _event(_NO_SUCH_HOST, name, None, sender)
            event.answered = True
            self._count(event)
            return NameVerdict.UNLISTED
        return _verdict(self._judge_and_debit(name, sender, self._sandbox.run.policy))

    def ask_service(self, name: str, sender: Process | None) -> NameVerdict:
        """`_service._tcp.HOST` is judged as HOST is, and debited as a name of its own."""
        run, service = self._sandbox.run, _SERVICE.fullmatch(name)
        no_rule = reach.name_decision(run.policy, name, run.now()).reason is Reason.HOST_NOT_ALLOWED
        host = service[1] if service and no_rule else None
        return _verdict(self._judge_and_debit(name, sender, run.policy, host))

    def failed(self, name: str, sender: Process | None) -> None:
        run, reason = self._sandbox.run, Reason.LOOKUP_FAILED
        decision = reach.name_decision(run.policy, name, run.now())
        event = _event(decision if decision.allowed else Decision(True, Reason.ALLOWED), name, None, sender)
        event.error, event.cause, event.remedy = (
            reason.slug,
            self._lookup_failure(name, SERVFAIL),
            REMEDIES[reason],
        )
        if run.active:
            count_failure(run, event)
            if name not in self._failed:  # The quota of names bounds this set.
                self._failed.add(name)
                self._log(event)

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

    async def _guard_warning(self, host: str) -> str | None:
        sandbox, lookups = self._sandbox, await self._names.both(host)
        found = [a for lookup in lookups.values() for a in lookup.addresses if a not in UNKNOWN.values()]
        if not found or any(sandbox.reach.may_reach(sandbox.run, host, address) for address in found):
            return None
        if self._why_not(host, found[0]).reason is not Reason.ADDRESS_GUARD:
            return None
        cause = f"{guard_advice.cause(host, found[0])}, so it is still denied"
        return "; ".join(filter(None, (cause, guard_advice.remedy(host, found[0]))))

    def admit_unlisted(self, name: str, family: int) -> str | None:
        with contextlib.suppress(QuotaFull):
            return self._sandbox.reach.admit_unlisted(self._sandbox.run, name, family, uptime())
        return None

    def _is_explained(self, name: str) -> bool:
        """Say whether this name is merely unlisted, in a run that leads such names to the broker."""
        run = self._sandbox.run
        return (
            run.record.recovery.explains
            and run.active
            and is_host_name(name)
            and not is_address(name)
            and reach.name_decision(run.policy, name, run.now()).reason is Reason.HOST_NOT_ALLOWED
            and not self._search_domain(name)
            and not unlisted.is_search_attempt(name)
        )

    def admit(self, name: str, addresses: list[str], ttl: float, sender: Process | None) -> list[str] | None:
        sandbox, now = self._sandbox, uptime()
        if not (sandbox.run.active and sandbox.run.life.keeps_sandbox and self._journal.writable):
            return None
        admitted: list[str] = []
        withheld: list[str] = []
        try:
            if (routing := sandbox.reach.routing) and routing.proxy.carries(name, addresses):
                return self._admit_proxied(name, addresses, ttl, sender)
            for address in addresses:
                if sandbox.reach.must_withhold(sandbox.run, name, address):
                    withheld.append(address)
                elif sandbox.reach.admit(sandbox.run, name, address, now, ttl):
                    admitted.append(address)
                    self._admit_short_names(name, address, ttl)
                else:
                    self._deny(self._why_not(name, address), name, sender, address)
            if withheld and not admitted:
                return [sandbox.reach.admit_synthetic(sandbox.run, name, withheld[0], now, ttl)]
        except QuotaFull:
            self._deny(refused(Reason.TABLE_FULL), name, sender)
            return admitted or None
        return admitted

    def reset_shared_tunnels(self) -> None:
        """Reset and log the kernel's connections to addresses that an inspected name has come to share.

        Their clients could reuse them for that name. The broker resets the tunnels that it splices.
        """
        sandbox = self._sandbox
        for address, port in sandbox.reset_flows_to(sandbox.reach.coalescing.shared):
            hosts = sandbox.reach.grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP))
            tunnels = (
                h for h in hosts if not reach.is_inspected(sandbox.run.policy, h, port, sandbox.run.now())
            )
            to = EventDestination(next(tunnels, None), address, port)
            self._count(
                decision_event(refused(Reason.ADDRESS_SHARED), layer="tls", protocol="tcp", destination=to)
            )

    async def locate(self, host: str, port: int, sender: Process | None) -> HostAddresses:
        """Give the addresses that the broker may dial for a host."""
        sandbox, routing = self._sandbox, self._sandbox.reach.routing

        def may_dial(address: str) -> bool:
            return sandbox.reach.may_dial(sandbox.run, host, address, port)

        if is_address(host):
            number, found, ttl = 0, [host], ADDRESS_TTL
        elif reason := self._judge_and_debit(host, sender, self._sandbox.run.dialling_policy):
            return HostAddresses(reason)
        elif listed := sandbox.reach.hosts.own_addresses(sandbox.run.policy, host, sandbox.run.now()):
            number, found, ttl = sandbox.reach.grants.number(host), listed, HOSTS_TTL
        else:
            number = sandbox.reach.grants.number(host)
            lookups = await self._names.both(host, lambda a: may_dial(a) and bool(routing or _has_route(a)))
            found = [address for lookup in lookups.values() for address in lookup.addresses]
            if not found:
                cause = self._lookup_failure(host, lookups[4].rcode)
                return HostAddresses(Reason.ORIGIN_UNREACHABLE, cause=cause)
            ttl = min(lookup.ttl for lookup in lookups.values() if lookup.addresses)
        if routing and any(routing.is_proxy(host, address, port) for address in found):
            return HostAddresses(Reason.DESTINATION_IS_PROXY)
        if routing and routing.proxy.carries(host, found):
            # A run that began before the node had its proxy, or its `deny`, was not checked as it started.
            if not is_address(host) and (
                why := routing.objection(sandbox.run.policy, sandbox.run.record.observe)
            ):
                return HostAddresses(Reason.ADDRESS_UNCHECKED, cause=why)
            # The proxy may pick any of the addresses, so all of them must pass.
            refusals = [a for a in found if a not in UNKNOWN.values() and not may_dial(a)]
            passed = () if refusals else tuple(found)
        else:
            passed, refusals = tuple(filter(may_dial, found)), found
        if not passed:
            reason, advice = self._why_not(host, refusals[0]).reason, None
            if reason is Reason.ADDRESS_GUARD and not is_address(host):
                said = guard_advice.cause(host, refusals[0]), guard_advice.remedy(host, refusals[0])
                advice = "; ".join(filter(None, said))
            return HostAddresses(reason, cause=advice)
        own = tuple(a for a in passed if any(str(form) in self._own_addresses for form in guard.readings(a)))
        return HostAddresses(Reason.ALLOWED, number, passed, own, ttl)

    def _admit_proxied(
        self, name: str, addresses: list[str], ttl: float, sender: Process | None
    ) -> list[str]:
        """Give the name a synthetic address, unless one of the real ones that we know must not be reached."""
        sandbox = self._sandbox
        for address in addresses:
            if address not in UNKNOWN.values() and not sandbox.reach.may_reach(sandbox.run, name, address):
                self._deny(self._why_not(name, address), name, sender, address)
                return []
        return [sandbox.reach.admit_synthetic(sandbox.run, name, addresses[0], uptime(), ttl)]

    def _admit_short_names(self, name: str, address: str, ttl: float) -> None:
        """A client that added a search domain still sends the name without it as its SNI."""
        run, kernel = self._sandbox.run, self._sandbox.reach
        for short in self._names.before_search_domains(name):
            rule = reach.name_decision(run.policy, name, run.now()).rule
            same_rule = rule and reach.name_decision(run.policy, short, run.now()).rule is rule
            if same_rule and not is_address(short) and not kernel.must_withhold(run, short, address):
                kernel.admit(run, short, address, uptime(), ttl)

    def _lookup_failure(self, name: str, rcode: int) -> str:
        servers = ", ".join(server.text for server in self._names.upstream.servers)
        if rcode == SERVFAIL:
            return f"the node's DNS ({servers}) failed or gave no answer for {name}"
        found = "does not exist" if rcode == NXDOMAIN else "has no address"
        return f"the node's DNS ({servers}) says that {name} {found}"

    def _judge_and_debit(
        self, name: str, sender: Process | None, policy: Policy, judged_as: str | None = None
    ) -> Reason:
        run = self._sandbox.run
        well_formed = is_host_name(name) and not is_address(name)
        decision = reach.name_decision(policy, judged_as or name, run.now()) if well_formed else _NO_SUCH_HOST
        observed = run.record.observe and well_formed and decision.reason is not Reason.HOST_DENIED
        if not decision.allowed and not observed:
            domain = self._search_domain(name) if decision.reason is Reason.HOST_NOT_ALLOWED else None
            self._deny(
                refused(Reason.SEARCH_DOMAIN_MISS) if domain else decision, name, sender, domain=domain
            )
            return decision.reason
        if not self._journal.writable:
            return self._deny(refused(Reason.LOG_UNWRITABLE), name, sender)
        try:
            number = self._sandbox.reach.grants.number(name)
        except QuotaFull:
            return self._deny(refused(Reason.TABLE_FULL), name, sender)

        debit = self._ledger.debit_lookup(run.number, number, len(name))
        if debit.reason:
            return self._deny(refused(debit.reason, decision.rule), name, sender)
        if debit.bytes_out:
            self._log(_event(decision, name, None, sender, Charge(debit.bytes_out), not decision.allowed))
        return Reason.ALLOWED

    def _search_domain(self, name: str) -> str | None:
        """Give what follows a name in reach, as when libc tries that name with each search domain first."""
        run, labels = self._sandbox.run, name.split(".")
        for count in range(1, min(len(labels), SEARCHED_LABELS)):
            if reach.name_decision(run.policy, ".".join(labels[:count]), run.now()).allowed:
                return ".".join(labels[count:])
        return None

    def _why_not(self, host: str, address: str) -> Decision:
        run = self._sandbox.run
        decision = reach.address_decision(run.dialling_policy, host, address, run.now(), self._own_addresses)
        if reach.is_denied(run.policy, address) and decision.reason is not Reason.HOST_DENIED:
            return refused(Reason.HOST_DENIED)
        if decision.allowed or (run.record.observe and decision.reason is not Reason.HOST_DENIED):
            return refused(Reason.ADDRESS_GUARD, decision.rule or decision.nearest_rule)
        return decision

    def _deny(
        self,
        decision: Decision,
        name: str,
        sender: Process | None,
        address: str | None = None,
        domain: str | None = None,
    ) -> Reason:
        event = _event(decision, name, address, sender)
        event.search_domain = domain
        guard_advice.advise(event)
        self._count(event)
        return decision.reason

    def _count(self, denial: DecisionEvent) -> None:
        run = self._sandbox.run
        run.unsaved = True
        count_failure(run, denial)
        if run.denials.count(denial):
            self._log(denial)

    def _log(self, event: DecisionEvent) -> None:
        run = self._sandbox.run
        event.remaining = self._ledger.remaining(run.number)
        self._journal.emit_decisions([run.own(event)])


def _verdict(reason: Reason) -> NameVerdict:
    if reason is Reason.ALLOWED:
        return NameVerdict.ANSWER
    return NameVerdict.NXDOMAIN if reason in _OUT_OF_REACH else NameVerdict.SERVFAIL


def _has_route(address: str) -> bool:
    """Connecting a UDP socket consults the routing table, and sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.connect((address, 9))
    except OSError:
        return False
    return True


def _event(
    decision: Decision,
    name: str,
    address: str | None,
    sender: Process | None,
    debit: Charge = FREE,
    observed: bool = False,
) -> DecisionEvent:
    return decision_event(
        decision,
        layer="dns",
        protocol=None,
        destination=EventDestination(name, address),
        process=sender,
        debit=debit,
        allowed_in_observe_mode=observed,
    )
