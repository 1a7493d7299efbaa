"""Runs the checks in the background, raises their alerts, and reports the node's health."""

import asyncio
import collections
import os
import time
from collections.abc import Sequence

from ebpf_egress import __version__
from ebpf_egress.audit.journal import Journal
from ebpf_egress.model.status import LogHealth, NodeHealth
from ebpf_egress.node.health.alerts import HealthAlerts
from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.dns import DnsCheck
from ebpf_egress.node.health.findings import HealthFinding, summary, worst_first
from ebpf_egress.node.health.poller import CheckPoller
from ebpf_egress.node.health.reserve import DescriptorReserve
from ebpf_egress.node.workers import BrokerPool
from ebpf_egress.runs.store import Store
from ebpf_egress.runs.table import RunTable

TICK_SECONDS = 1.0
# The checks that run in a thread may take this share of one core: unasked, and while reports are asked for.
IDLE_SHARE, REPORT_SHARE = 0.005, 0.1


class HealthMonitor:
    def __init__(
        self,
        node_name: str,
        checks: Sequence[NamedCheck],
        dns: DnsCheck,
        reserve: DescriptorReserve,
        store: Store,
        runs: RunTable,
        journal: Journal,
        broker: BrokerPool,
    ) -> None:
        self._name, self._version = node_name, __version__
        self._checks, self._dns, self._reserve = checks, dns, reserve
        self._runs, self._journal, self._broker = runs, journal, broker
        self._poller = CheckPoller(checks, reserve)
        self._alerts = HealthAlerts(store, time.monotonic())

    async def watch(self) -> None:
        """Run the checks and raise their alerts until cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._dns.start_due_probes()
            await self._poller.refresh(IDLE_SHARE)
            findings = self._findings()
            alerting = {check.name: findings[check.name] for check in self._checks if check.alerts}
            for alert in self._alerts.due(alerting, time.monotonic()):
                self._reserve.lend_to_notifications()
                self._journal.emit(alert)

    async def examine(self) -> NodeHealth:
        """Report after probing every upstream DNS server, which can take some seconds."""
        await self._dns.probe_all()
        return await self.report()

    async def report(self) -> NodeHealth:
        await self._poller.refresh(REPORT_SHARE)
        journal, findings = self._journal, self._findings()
        everything = [finding for found in findings.values() for finding in found]
        return NodeHealth(
            name=self._name,
            daemon="up",
            pid=os.getpid(),
            version=self._version,
            healthy=all(finding.level != "fail" for finding in everything),
            problems=[str(each) for each in sorted(everything, key=lambda each: each.level != "fail")],
            log=LogHealth(
                seq=journal.log.head.seq,
                hash=journal.log.head.hash,
                writable=journal.writable,
                export_lag=journal.export_lag,
            ),
            outbox_pending=journal.outbox.pending,
            events_lost=journal.events_lost,
            runs=collections.Counter(run.life.state for run in self._runs.open.values()),
            broker_pids=self._broker.pids,
            checks=[summary(check.name, findings[check.name], check.when_ok) for check in self._checks],
        )

    def _findings(self) -> dict[str, list[HealthFinding]]:
        return {
            check.name: worst_first(list(check.at_once())) or self._poller.findings(check.name)
            for check in self._checks
        }
