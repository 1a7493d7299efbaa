"""The `kubernetes` commands: the DaemonSet's second container, its probe, and two tools for its users."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.text import printable

# While one of the daemon's checks of these names fails, no pod's run starts.
READINESS_CHECKS = ("kubernetes", "log", "records")
MAX_MANIFEST = 16 << 20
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
    commands = parser.add_subparsers(metavar="COMMAND", required=True, dest="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _configure_agent(
        command("agent", "make each annotated pod on this node a run, and report it to the cluster")
    )
    command("ready", "exit 0 if this node can enforce on a new pod, or say why it cannot")
    patch = command("patch", "print manifests with the gate and the CA added to each pod that has a contract")
    patch.add_argument("files", nargs="*", default=["-"], metavar="FILE", help="(default: standard input)")
    patch.add_argument("--image", required=True, help="the node agent's image, as its DaemonSet names it")
    collect = command(
        "collect", "sort the lines that node agents printed into a log for each node, for --dir"
    )
    collect.add_argument("files", nargs="*", default=["-"], metavar="FILE", help="(default: standard input)")
    collect.add_argument("-o", "--output", required=True, metavar="FOLDER", help="a new or empty folder")
    collect.add_argument("--json", action="store_true", help="print JSON")


def _configure_agent(agent: argparse.ArgumentParser) -> None:
    agent.add_argument(
        "--server", metavar="URL", help="the API server (default: the one that a pod is given)"
    )
    agent.add_argument(
        "--cni-plugin",
        choices=("install", "retire", "none"),
        default="install",
        help="chain the CNI plugin, remove it once no pod needs it, or do neither (default: install)",
    )
    agent.add_argument(
        "--cilium-namespace",
        metavar="NAME",
        default="kube-system",
        help="holds cilium-config, if the cluster has Cilium (default: %(default)s)",
    )
    agent.add_argument("--pod-uid", metavar="UID", help="the agent's own pod, which --pods-dir must hold")
    for flag, (path, meaning) in _PATHS.items():
        agent.add_argument(flag, metavar="PATH", default=path, help=f"{meaning} (default: %(default)s)")
    for flag, (default, meaning) in _INTERVALS.items():
        agent.add_argument(
            flag, type=seconds, default=default, metavar="SECONDS", help=f"{meaning} (default: {default})"
        )


def kubernetes_command(args: argparse.Namespace) -> int:
    command = {"agent": _agent, "ready": _ready, "patch": _patch, "collect": _collect}[
        vars(args).pop("command")
    ]
    return command(args)


def _agent(args: argparse.Namespace) -> int:
    import logging

    from ebpf_egress.integrations.kubernetes import agent

    logging.basicConfig(format="%(message)s")
    logging.getLogger("ebpf_egress").setLevel(logging.INFO)
    args.server = args.server or _own_cluster()
    return agent.serve(agent.AgentOptions(**vars(args)))


def _ready(_: argparse.Namespace) -> int:
    from ebpf_egress.client import calls

    checks = [check for check in calls.health()["checks"] if check["name"] in READINESS_CHECKS]
    if len(checks) < len(READINESS_CHECKS):
        raise EgressError("the daemon does not watch the Kubernetes agent; start it with --kubernetes")
    if failing := [f"{check['detail']}; {check['remedy']}" for check in checks if check["level"] == "fail"]:
        raise EgressError("\n".join(failing))
    print("this node can enforce")
    return 0


def _patch(args: argparse.Namespace) -> int:
    from ebpf_egress.integrations.kubernetes import manifests

    if not args.image.strip():
        raise InvalidInput("--image is empty; give the node agent's image")
    patched = []
    for name, stream in _opened(args.files):
        if len(data := stream.read(MAX_MANIFEST + 1)) > MAX_MANIFEST:
            raise InvalidInput(f"{name}: it is larger than {MAX_MANIFEST >> 20} MiB")
        patched.append(manifests.patch(name, data, args.image.strip()))
    sys.stdout.write("".join(text for text, _ in patched))
    if not any(count for _, count in patched):
        print("no pod here has the annotation ebpf-egress/contract, so none was changed", file=sys.stderr)
    return 0


def _collect(args: argparse.Namespace) -> int:
    from ebpf_egress.audit.log.collect import collect

    try:
        found = collect(_opened(args.files), args.output)
    except OSError as error:
        raise EgressError(f"{error.filename or args.output}: {error.strerror}") from error
    if args.json:
        print(json.dumps(vars(found)))
    else:
        for folder, count in found.logs.items():
            print(printable(f"{folder}: {count:,} records"))
        print(f"{found.skipped:,} lines held no record")
    if found.damaged:
        raise EgressError(
            "\n".join([*found.damage, f"{found.damaged:,} damaged records were left out in all"])
        )
    if not found.logs:
        raise EgressError(
            "no line is an audit record; give the container `daemon`'s lines as it printed them"
        )
    return 0


def _opened(names: list[str]) -> Iterator[tuple[str, BinaryIO]]:
    for name in names:
        with contextlib.ExitStack() as opened:
            try:
                stream = sys.stdin.buffer if name == "-" else opened.enter_context(open(name, "rb"))
            except OSError as error:
                raise InvalidInput(f"{name}: {error.strerror}") from error
            yield "standard input" if name == "-" else name, stream


def seconds(word: str) -> float:
    if not 0 < float(word) < math.inf:
        raise ValueError(word)
    return float(word)


def _own_cluster() -> str:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise InvalidInput("this is not a pod (KUBERNETES_SERVICE_HOST is unset); give --server")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
