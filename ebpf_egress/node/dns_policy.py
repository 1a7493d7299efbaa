"""Stands between one sandbox's lookups and their answers: judges, debits, guards, grants and logs."""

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
from ebpf_egress.model.dimensions import TERMINAL_REASONS
from ebpf_egress.model.events import Charge, DecisionEvent, EventDestination, Process
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.remedies import REMEDIES
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.node.host_finder import HostFinder
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.synthetic import UNKNOWN
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.names import is_address
from ebpf_egress.resolver.names import NodeNames
from ebpf_egress.resolver.replies import is_host_name
from ebpf_egress.resolver.service import NameVerdict
from ebpf_egress.resolver.wire import SERVFAIL
from ebpf_egress.runs import unlisted
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.failures import count_failure
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.sandbox import Sandbox

SEARCHED_LABELS = 8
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
        self._journal, self._names = journal, names
        self.finder = HostFinder(sandbox, names, own_addresses)
        self._failed: set[str] = set()

    @property
    def epoch(self) -> int:
        return self._sandbox.reach.grants.epoch

    @property
    def stalled(self) -> bool:
        return self._sandbox.run.keeps_connections

    async def await_next_run(self) -> None:
        run = self._sandbox.run
        await run.until(lambda _: not run.stalls)

    def last_sender(self) -> Process | None:
        return self._orig_dst.last().process

    def ask(self, name: str, sender: Process | None) -> NameVerdict:
        if self.stalled:
            return NameVerdict.STALLED
        if self._is_explained(name):
            event = _event(_NO_SUCH_HOST, name, None, sender)
            event.answered = True
            self._count(event)
            return NameVerdict.UNLISTED
        return self._verdict(self._judge_and_debit(name, sender, self._sandbox.run.policy))

    def ask_service(self, name: str, sender: Process | None) -> NameVerdict:
        """`_service._tcp.HOST` is judged as HOST is, and debited as a name of its own."""
        run, service = self._sandbox.run, _SERVICE.fullmatch(name)
        no_rule = reach.name_decision(run.policy, name, run.now()).reason is Reason.HOST_NOT_ALLOWED
        host = service[1] if service and no_rule else None
        return self._verdict(self._judge_and_debit(name, sender, run.policy, host))

    def _verdict(self, reason: Reason) -> NameVerdict:
        if reason is Reason.ALLOWED:
            return NameVerdict.ANSWER
        if reason in TERMINAL_REASONS and self._sandbox.run.stalls:
            return NameVerdict.STALLED
        return NameVerdict.NXDOMAIN if reason in _OUT_OF_REACH else NameVerdict.SERVFAIL

    def failed(self, name: str, sender: Process | None) -> None:
        run, reason = self._sandbox.run, Reason.LOOKUP_FAILED
        decision = reach.name_decision(run.policy, name, run.now())
        event = _event(decision if decision.allowed else Decision(True, Reason.ALLOWED), name, None, sender)
        event.error, event.remedy = reason.slug, REMEDIES[reason]
        event.cause = self._names.failure(name, SERVFAIL)
        if run.active:
            count_failure(run, event)
            if name not in self._failed:  # The quota of names bounds this set.
                self._failed.add(name)
                self._log(event)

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
                    continue
                self._admit_short_names(name, address, ttl)  # The name admitted last is the one in the log.
                if sandbox.reach.admit(sandbox.run, name, address, now, ttl):
                    admitted.append(address)
                else:
                    self._deny(self.finder.why_not(name, address), name, sender, address)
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
        policy = self._sandbox.run.dialling_policy
        if not is_address(host) and (reason := self._judge_and_debit(host, sender, policy)):
            return HostAddresses(reason)
        return await self.finder.find(host, port)

    def _admit_proxied(
        self, name: str, addresses: list[str], ttl: float, sender: Process | None
    ) -> list[str]:
        """Give the name a synthetic address, unless one of the real ones that we know must not be reached."""
        sandbox = self._sandbox
        for address in addresses:
            if address not in UNKNOWN.values() and not sandbox.reach.may_reach(sandbox.run, name, address):
                self._deny(self.finder.why_not(name, address), name, sender, address)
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
