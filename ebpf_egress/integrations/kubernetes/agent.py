"""Runs the Kubernetes agent beside the daemon. Each duty is a loop, and none stands in a packet's way."""

import fcntl
import logging
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ebpf_egress.config import settings
from ebpf_egress.errors import EgressError
from ebpf_egress.integrations.kubernetes import chain, cni
from ebpf_egress.integrations.kubernetes.admission import Admission
from ebpf_egress.integrations.kubernetes.api import Api
from ebpf_egress.integrations.kubernetes.approvals import Approvals
from ebpf_egress.integrations.kubernetes.contracts import ContractCache
from ebpf_egress.integrations.kubernetes.journal import PodRunJournal
from ebpf_egress.integrations.kubernetes.reauthorizer import Reauthorizer
from ebpf_egress.integrations.kubernetes.reporter import Reporter
from ebpf_egress.integrations.kubernetes.runs import RunTracker
from ebpf_egress.integrations.kubernetes.sweeper import Sweeper
from ebpf_egress.text import printable

ADMISSION_THREADS = 4
LONGEST_BACKOFF = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentOptions:
    server: str
    account_dir: str
    plugin: str
    cni_bin_dir: str
    cni_conf_dir: str
    cni_chained_dir: str
    pods_dir: str
    cgroup_root: str
    status_interval: float
    sweep_interval: float


class Duty:
    """This is work that is repeated. A failure is logged once, however long it lasts."""

    def __init__(self, name: str, work: Callable[[], None], interval: float) -> None:
        self._name, self._work, self._interval = name, work, interval
        self._failures, self._complaint = 0, ""
        self.due = 0.0

    def perform(self) -> None:
        try:
            self._work()
        except (EgressError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("%s: %s", self._name, printable(error))
            self._failures, self._complaint = min(self._failures + 1, 10), str(error)
            self.due = time.monotonic() + self._pause_after_failure()
            return
        if self._complaint:
            log.info("%s: working again", self._name)
        self._failures, self._complaint = 0, ""
        self.due = time.monotonic() + self._interval

    def _pause_after_failure(self) -> float:
        return self._interval


class ApiDuty(Duty):
    """This backs off with jitter, so that a fleet does not return to a recovering API server all at once."""

    def _pause_after_failure(self) -> float:
        return min(2.0**self._failures / 2, LONGEST_BACKOFF) * random.uniform(0.5, 1)


def serve(options: AgentOptions) -> int:
    """Run until SIGTERM. Everything is on disk already, so there is nothing to finish."""
    node = settings.load()
    folder = os.path.join(node.state_dir, "kubernetes")
    os.makedirs(folder, 0o700, exist_ok=True)
    _lock(folder)
    socket_path, kept_contracts = os.path.join(folder, "cni.sock"), os.path.join(folder, "contracts")
    api, journal = Api(options.server, options.account_dir), PodRunJournal(folder)
    runs, contracts = RunTracker(api, journal), ContractCache(node.contracts_dir, kept_contracts)
    reporter = Reporter(api, journal, runs, node.audit_dir, options.status_interval)
    admission = Admission(
        api, journal, runs, node.node_name, kept_contracts, options.pods_dir, options.cgroup_root
    )

    chain.install_plugin(options.plugin, options.cni_bin_dir)
    local = [
        Duty(
            "CNI chain", lambda: chain.update(options.cni_conf_dir, options.cni_chained_dir, socket_path), 1
        ),
        Duty("contracts", contracts.update, 1),
        Duty("contract alerts", contracts.raise_alerts, 1),
        Duty("audit log", reporter.collect_ends, 0.5),
    ]
    remote = [
        ApiDuty("run states", reporter.report_changes, 0.5),
        ApiDuty("budget use", reporter.report_use, options.status_interval),
        ApiDuty("reauthorizations", Reauthorizer(api, journal, runs).poll, min(options.status_interval, 2)),
        ApiDuty("approvals", Approvals(api, journal).poll, min(options.status_interval, 1)),
        ApiDuty("pod sweep", Sweeper(api, journal, runs, node.node_name).sweep, options.sweep_interval),
    ]
    for duty in local:
        duty.perform()
    listener = cni.listen(socket_path)
    answering = [
        [Duty("CNI", lambda: cni.answer_next(listener, admission.handle), 0)]
        for _ in range(ADMISSION_THREADS)
    ]

    stop = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    for duties in (local, remote, *answering):
        threading.Thread(target=_repeat, args=[duties], daemon=True).start()
    log.info("serving node %s", node.node_name)
    cause = signal.sigwait(stop)
    os.unlink(socket_path)
    return 1 if cause == signal.SIGUSR1 else 0


def _repeat(duties: list[Duty]) -> None:
    """A bug in one thread ends the process, for the kubelet to restart: half an agent would look healthy."""
    try:
        while True:
            duty = min(duties, key=lambda duty: duty.due)
            time.sleep(max(0, duty.due - time.monotonic()))
            duty.perform()
    except Exception:
        log.exception("stopping")
        os.kill(os.getpid(), signal.SIGUSR1)


def _lock(folder: str) -> None:
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise EgressError(f"another Kubernetes agent is using {folder}") from None
