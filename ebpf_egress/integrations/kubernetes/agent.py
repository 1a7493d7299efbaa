"""Runs the Kubernetes agent beside the daemon. Each duty is a loop, and none stands in a packet's way."""

import fcntl
import logging
import os
import signal
import threading
from dataclasses import dataclass
from typing import Literal

from ebpf_egress.client import calls
from ebpf_egress.config import settings
from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.integrations.kubernetes import chain, cni
from ebpf_egress.integrations.kubernetes.admission import Admission
from ebpf_egress.integrations.kubernetes.api import Api
from ebpf_egress.integrations.kubernetes.approvals import Approvals
from ebpf_egress.integrations.kubernetes.cluster import Cluster
from ebpf_egress.integrations.kubernetes.contracts import ContractCache
from ebpf_egress.integrations.kubernetes.duties import ApiDuty, Duty, repeat
from ebpf_egress.integrations.kubernetes.gates import Gates
from ebpf_egress.integrations.kubernetes.journal import PodRunJournal
from ebpf_egress.integrations.kubernetes.reauthorizer import Reauthorizer
from ebpf_egress.integrations.kubernetes.reporter import Reporter
from ebpf_egress.integrations.kubernetes.runs import RunTracker
from ebpf_egress.integrations.kubernetes.sweeper import Sweeper

ADMISSION_THREADS = 4
GATE_SECONDS = 0.2
STATUS_INTERVALS_PER_CHECK = 12  # The cluster's configuration is read a twelfth as often as use is written.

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
    cni_plugin: Literal["install", "retire", "none"] = "install"
    cilium_namespace: str = "kube-system"
    pod_uid: str | None = None


def serve(options: AgentOptions) -> int:
    """Run until SIGTERM. Everything is on disk already, so there is nothing to finish."""
    node = settings.load()
    name, folder = node.node_name, os.path.join(node.state_dir, "kubernetes")
    os.makedirs(folder, 0o700, exist_ok=True)
    _lock(folder)
    socket_path, kept_contracts = os.path.join(folder, "cni.sock"), os.path.join(folder, "contracts")
    api, journal = Api(options.server, options.account_dir), PodRunJournal(folder)
    runs, contracts = RunTracker(api, journal), ContractCache(node.contracts_dir, kept_contracts)
    reporter = Reporter(api, journal, runs, node.audit_dir, options.status_interval)
    check_interval = STATUS_INTERVALS_PER_CHECK * options.status_interval
    cluster = Cluster(api, name, options.cilium_namespace, check_interval / 2)
    admission = Admission(
        api, journal, runs, cluster, name, kept_contracts, options.pods_dir, options.cgroup_root
    )
    gates, sweeper = (
        Gates(api, name, options.pods_dir, admission.admit_gate),
        Sweeper(api, journal, runs, name),
    )
    plugin = chain.Chain(
        options.plugin, options.cni_bin_dir, options.cni_conf_dir, options.cni_chained_dir, socket_path
    )

    def check_gate() -> None:
        cluster.check_admission()
        cluster.datapath().check_node()

    def retire_plugin() -> None:
        if plugin.is_installed():
            plugin.update()
            cluster.check_admission()
            plugin.retire(sweeper.pods_without_gate())

    # The node is ready while all of these work.
    vital = [
        Duty("contracts", contracts.update, 1),
        Duty("pods' folder", lambda: _check_pods_dir(options.pods_dir, options.pod_uid), 5),
    ]
    if options.cni_plugin == "install":
        vital.append(Duty("CNI chain", plugin.update, 1))
        vital_remote = ApiDuty("API server", cluster.check_api, check_interval)
    else:
        vital_remote = ApiDuty("cluster", check_gate, check_interval)
    local = [
        *vital,
        Duty("contract alerts", contracts.raise_alerts, 1),
        Duty("audit log", reporter.collect_ends, 0.5),
    ]
    remote = [
        vital_remote,
        ApiDuty("run states", reporter.report_changes, 0.5),
        ApiDuty("budget use", reporter.report_use, options.status_interval),
        ApiDuty("reauthorizations", Reauthorizer(api, journal, runs).poll, min(options.status_interval, 2)),
        ApiDuty("approvals", Approvals(api, journal).poll, min(options.status_interval, 1)),
        ApiDuty("pod sweep", sweeper.sweep, options.sweep_interval),
    ]
    if options.cni_plugin == "retire":
        remote.append(ApiDuty("retiring the CNI plugin", retire_plugin, check_interval))
    for duty in local:
        duty.perform()

    def report_readiness() -> None:
        calls.report_kubernetes([problem for duty in (*vital, vital_remote) if (problem := duty.problem)])

    local.append(Duty("readiness", report_readiness, min(options.status_interval, 2)))
    listener = cni.listen(socket_path)
    threads: list[list[Duty]] = [local, [*remote], [Duty("gates", gates.find, GATE_SECONDS)]]
    for _ in range(ADMISSION_THREADS):
        threads.append([Duty("CNI", lambda: cni.answer_next(listener, admission.handle), 0)])
        threads.append([Duty("gates", gates.answer_next, 0)])

    stop = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    for duties in threads:
        threading.Thread(target=repeat, args=[duties], daemon=True).start()
    log.info("serving node %s", name)
    cause = signal.sigwait(stop)
    os.unlink(socket_path)
    return 1 if cause == signal.SIGUSR1 else 0


def _check_pods_dir(folder: str, own_uid: str | None) -> None:
    if own_uid not in (None, *os.listdir(folder)):
        raise CannotEnforce(
            f"{folder} lacks the node agent's own pod, so it is not the kubelet's; "
            "point the volume `pods` at the folder `pods` of the kubelet's --root-dir"
        )


def _lock(folder: str) -> None:
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise EgressError(f"another Kubernetes agent is using {folder}") from None
