"""The `kubernetes agent` command runs as the DaemonSet's second container."""

import argparse
import logging
import math
import os
import sys

from ebpf_egress.errors import InvalidInput

_PATHS = {
    "--account-dir": ("/var/run/secrets/kubernetes.io/serviceaccount", "holds `token` and `ca.crt`"),
    "--plugin": (os.path.join(sys.prefix, "bin", "ebpf-egress-cni"), "the CNI plugin to put on the node"),
    "--cni-bin-dir": ("/opt/cni/bin", "where the runtime looks for CNI plugins"),
    "--cni-conf-dir": ("/etc/cni/net.d", "where the pod network writes its configuration"),
    "--cni-chained-dir": ("/etc/cni/chained.d", "where the runtime reads the configuration"),
    "--pods-dir": ("/var/lib/kubelet/pods", "the kubelet's folder of pods"),
    "--cgroup-root": ("/sys/fs/cgroup", "the cgroup2 folder that holds `kubepods`"),
}
_INTERVALS = {
    "--status-interval": (5, "between two writes of budget use by this node; six times that for one run"),
    "--sweep-interval": (300, "between two checks for unenforced and deleted pods"),
}


def configure_kubernetes(parser: argparse.ArgumentParser) -> None:
    summary = "make each annotated pod on this node a run, and report it to the cluster"
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    agent = commands.add_parser("agent", help=summary, description=summary, allow_abbrev=False)
    agent.add_argument(
        "--server", metavar="URL", help="the API server (default: the one that a pod is given)"
    )
    for flag, (path, meaning) in _PATHS.items():
        agent.add_argument(flag, metavar="PATH", default=path, help=f"{meaning} (default: %(default)s)")
    for flag, (default, meaning) in _INTERVALS.items():
        agent.add_argument(
            flag, type=seconds, default=default, metavar="SECONDS", help=f"{meaning} (default: {default})"
        )


def kubernetes_command(args: argparse.Namespace) -> int:
    from ebpf_egress.integrations.kubernetes import agent

    logging.basicConfig(format="%(message)s")
    logging.getLogger("ebpf_egress").setLevel(logging.INFO)
    args.server = args.server or _own_cluster()
    return agent.serve(agent.AgentOptions(**vars(args)))


def seconds(word: str) -> float:
    if not 0 < float(word) < math.inf:
        raise ValueError(word)
    return float(word)


def _own_cluster() -> str:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise InvalidInput("this is not a pod (KUBERNETES_SERVICE_HOST is unset); give --server")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
