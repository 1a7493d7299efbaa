"""Lists the daemon's checks. `status`, `doctor`, the metrics and alerts all use these names."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ebpf_egress.audit.journal import Journal
from ebpf_egress.config.settings import Settings
from ebpf_egress.model.reasons import Reason
from ebpf_egress.node.fd_store import FdStore
from ebpf_egress.node.health import resources
from ebpf_egress.node.health.certificates import CA_OK, UPSTREAM_CA_OK, CertificateChecks
from ebpf_egress.node.health.credentials import CredentialCheck
from ebpf_egress.node.health.dns import DnsCheck
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.node.health.reserve import DescriptorReserve
from ebpf_egress.node.health.tables import TableCheck
from ebpf_egress.node.workers import BrokerPool
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.table import RunTable

Findings = Callable[[], Iterable[HealthFinding]]


class NamedCheck(NamedTuple):
    """`at_once` runs on the loop for every report, and must only read what the daemon already knows.

    `in_thread` may read files or visit every run. Its latest result counts if `at_once` finds nothing.
    """

    name: str
    when_ok: str | Callable[[], str]
    at_once: Findings = tuple
    in_thread: Findings = tuple
    alerts: bool = True


def node_checks(
    settings: Settings,
    pins: str,
    runs: RunTable,
    enforcer: Enforcer,
    journal: Journal,
    clock: Clock,
    broker: BrokerPool,
    fd_store: FdStore,
    decisions_for: Callable[[Reason], int],
    dns: DnsCheck,
    reserve: DescriptorReserve,
    credentials: CredentialCheck,
) -> list[NamedCheck]:
    """`decisions_for` counts the logged decisions that had a reason."""
    certificates = CertificateChecks(settings.ca_dir, settings.upstream_ca)
    tables = TableCheck(pins)
    mend_disk = "mend that, and the daemon carries on by itself"
    return [
        NamedCheck("log", "the audit log can be written", lambda: _failure(journal.log.problem, mend_disk)),
        NamedCheck("records", "the run records can be written", lambda: _failure(runs.problem, mend_disk)),
        NamedCheck("upstream-dns", lambda: dns.when_ok, dns.findings),
        NamedCheck(
            "workers",
            "no broker worker is failing",
            lambda: _failure(
                broker.problem, "inspected requests fail until one stays up; see the daemon's output"
            ),
        ),
        NamedCheck(
            "descriptor-store",
            "listeners would be kept through a restart",
            lambda: _warnings([fd_store.problem], "until it starts, a restart refuses lookups for a moment"),
        ),
        NamedCheck(
            "credentials",
            "each one that an active run needs can be read",
            in_thread=lambda: credentials.findings(list(runs.open.values())),
        ),
        NamedCheck("ca", CA_OK, in_thread=certificates.node_ca),
        NamedCheck("upstream-ca", UPSTREAM_CA_OK, in_thread=certificates.upstream_ca),
        NamedCheck(
            "descriptors",
            "the daemon and its workers are well within their limits",
            lambda: [resources.no_descriptors()] if reserve.exhausted() else [],
            lambda: resources.descriptors(broker.pids),
        ),
        NamedCheck("disk", "state_dir has room", in_thread=lambda: resources.disk(settings.state_dir)),
        NamedCheck(
            "tables",
            "the kernel's maps and the table of runs have room",
            in_thread=lambda: tables.findings(
                len(runs.open), enforcer.sandboxes, decisions_for(Reason.TABLE_FULL)
            ),
        ),
        NamedCheck(
            "notifications",
            "no target is failing",
            lambda: _warnings(journal.outbox.problems, "see `notify` in the settings"),
            alerts=False,  # The alert would join the queue that it is about.
        ),
        NamedCheck(
            "signing",
            "no checkpoint has failed",
            lambda: _warnings([journal.log.signing_problem], "until then the log is unsigned"),
        ),
        NamedCheck(
            "export",
            "no collector is failing",
            lambda: _warnings((export.problem for export in journal.exports), "see `export` in the settings"),
        ),
        NamedCheck(
            "clock",
            "the wall clock has not been set back",
            lambda: _warnings([clock.problem], "set it right; if it is right, a reboot clears this"),
        ),
    ]


def _failure(problem: str | None, remedy: str) -> list[HealthFinding]:
    return [HealthFinding("fail", problem, remedy)] if problem else []


def _warnings(problems: Iterable[str | None], remedy: str) -> list[HealthFinding]:
    return [HealthFinding("warn", problem, remedy) for problem in problems if problem]
