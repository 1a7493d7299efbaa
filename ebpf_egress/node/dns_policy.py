"""What stands between one sandbox's lookups and their answers: reach, debit, guard, grant and log."""

import asyncio
from typing import Any

from ebpf_egress.kernel.orig_dst import OrigDstTable
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.workers import Located
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.verdict import Decision, refused
from ebpf_egress.policy.names import is_address
from ebpf_egress.resolver.replies import is_host_name
from ebpf_egress.resolver.service import Outcome
from ebpf_egress.resolver.upstream import Upstream
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.decisions import decision_event
from ebpf_egress.runs.grants import QuotaFull
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.sandbox import Sandbox

SEARCHED_LABELS = 8
_OUT_OF_REACH = (Reason.HOST_NOT_ALLOWED, Reason.HOST_DENIED, Reason.RULE_EXPIRED, Reason.RULE_DROPPED)


class DnsPolicy:
    def __init__(self, registry: Registry, sandbox: Sandbox, desk: OrigDstTable) -> None:
        self.desk = desk
        self._registry, self._sandbox = registry, sandbox
        self._check = desk.check_datagram

    @property
    def epoch(self) -> int:
        return self._sandbox.reach.grants.epoch

    def verify_source(self, peer: tuple[Any, ...], query: bytes) -> bool:
        return self._check(peer, query)

    def ask(self, name: str) -> Outcome:
        reason = self._pay_for(name)
        if reason is Reason.ALLOWED:
            return Outcome.ANSWER
        return Outcome.NXDOMAIN if reason in _OUT_OF_REACH else Outcome.SERVFAIL

    def admit(self, name: str, addresses: list[str], ttl: float) -> list[str] | None:
        sandbox, now, admitted = self._sandbox, uptime(), []
        if sandbox.leaving or not sandbox.run.active or not self._registry.journal.writable:
            return None
        for address in addresses:
            try:
                if sandbox.reach.admit(sandbox.run, name, address, now, ttl):
                    admitted.append(address)
                else:
                    self._refuse_address(name, address)
            except QuotaFull:
                self._deny(refused(Reason.TABLE_FULL), name)
                return admitted or None
        return admitted

    async def locate(self, upstream: Upstream, host: str, port: int) -> Located:
        """The addresses that the broker may dial for a host."""
        if is_address(host):
            number, found, ttl = 0, [host], 3600.0
        elif reason := self._pay_for(host):
            return Located(reason, 0, [], 0)
        else:
            number = self._sandbox.reach.grants.number(host)
            lookups = await asyncio.gather(upstream.addresses(host, 4), upstream.addresses(host, 6))
            found = [address for lookup in lookups for address in lookup.addresses]
            ttl = min((lookup.ttl for lookup in lookups if lookup.addresses), default=0)
        run = self._sandbox.run
        passed = [address for address in found if self._sandbox.reach.may_dial(run, host, address, port)]
        if passed:
            return Located(Reason.ALLOWED, number, passed, ttl)
        return Located(self._why_not(host, found[0]).reason if found else Reason.ORIGIN_UNREACHABLE, 0, [], 0)

    def _pay_for(self, name: str) -> Reason:
        run, registry = self._sandbox.run, self._registry
        well_formed = is_host_name(name) and not is_address(name)
        decision = reach.name_decision(run.policy, name, run.now()) if well_formed else _NO_SUCH_HOST
        domain = self._search_domain(name) if decision.reason is Reason.HOST_NOT_ALLOWED else None
        overlooked = run.record.observe and well_formed and decision.reason is not Reason.HOST_DENIED
        if domain and not overlooked:
            self._deny(refused(Reason.SEARCH_DOMAIN_MISS), name, search_domain=domain)
            return decision.reason
        if not decision.allowed and not overlooked:
            return self._deny(decision, name)
        if not registry.journal.writable:
            return self._deny(refused(Reason.LOG_UNWRITABLE), name)
        try:
            number = self._sandbox.reach.grants.number(name)
        except QuotaFull:
            return self._deny(refused(Reason.TABLE_FULL), name)

        debit = registry.ledger.debit_lookup(run.number, number, len(name))
        if debit.reason:
            return self._deny(refused(debit.reason, decision.rule), name)
        if debit.bytes_out:
            event = self._event(decision, name, None, debit.bytes_out, overlooked=not decision.allowed)
            registry.journal.emit_decisions([event])
        return Reason.ALLOWED

    def _search_domain(self, name: str) -> str | None:
        """What follows a name in reach, as when libc tries it with each search domain first."""
        run, labels = self._sandbox.run, name.split(".")
        for count in range(1, min(len(labels), SEARCHED_LABELS)):
            if reach.name_decision(run.policy, ".".join(labels[:count]), run.now()).allowed:
                return ".".join(labels[count:])
        return None

    def _why_not(self, host: str, address: str) -> Decision:
        run = self._sandbox.run
        decision = reach.address_decision(run.policy, host, address, run.now(), self._registry.own_addresses)
        if reach.is_denied(run.policy, address) and decision.reason is not Reason.HOST_DENIED:
            return refused(Reason.HOST_DENIED)
        if decision.allowed or (run.record.observe and decision.reason is not Reason.HOST_DENIED):
            return refused(Reason.ADDRESS_GUARD, decision.rule or decision.nearest_rule)
        return decision

    def _refuse_address(self, name: str, address: str) -> None:
        self._deny(self._why_not(name, address), name, address)

    def _deny(self, decision: Decision, name: str, address: str | None = None, **more: str) -> Reason:
        run = self._sandbox.run
        row = {"host": name, "ip": address, "port": None, "protocol": None, "layer": "dns"}
        run.unsaved = True
        if run.denials.count({**row, "reason": decision.reason.slug, **more}):
            self._registry.journal.emit_decisions([self._event(decision, name, address) | more])
        return decision.reason

    def _event(
        self, decision: Decision, name: str, address: str | None, paid: int = 0, overlooked: bool = False
    ) -> Json:
        run = self._sandbox.run
        return decision_event(
            run,
            decision,
            layer="dns",
            protocol=None,
            destination={"host": name, "ip": address, "port": None},
            process=self.desk.last.process,
            debit=(paid, 0),
            remaining=self._registry.ledger.remaining(run.number),
            overlooked=overlooked,
        )


_NO_SUCH_HOST = refused(Reason.HOST_NOT_ALLOWED)
