"""Checks that this node can enforce. Each check tries the real thing, and each problem has its remedy."""

import asyncio
import contextlib
import os
import re
import stat
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ebpf_egress import client
from ebpf_egress.client import calls
from ebpf_egress.config import settings
from ebpf_egress.config.credential_files import survey
from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import DaemonDown, EgressError, InvalidInput
from ebpf_egress.kernel import libbpf, mounts, probes, programs
from ebpf_egress.launcher import seccomp
from ebpf_egress.model.status import HealthCheck, NodeHealth
from ebpf_egress.node import upstream_proxy
from ebpf_egress.node.health import resources
from ebpf_egress.node.health.certificates import CA_OK, UPSTREAM_CA_OK, CertificateChecks
from ebpf_egress.node.health.findings import HealthFinding, summary, worst_first
from ebpf_egress.proxy.connector import ProxyConnector
from ebpf_egress.resolver import upstream
from ebpf_egress.resolver.names import NodeNames
from ebpf_egress.resolver.wire import SERVFAIL

OLDEST_KERNEL = (6, 1)
BTF = "/sys/kernel/btf/vmlinux"
PROBE_NAME = "doctor.ebpf-egress.test"  # It is reserved, so a server can answer without asking anyone.

Level = Literal["ok", "warn", "fail"]


class CheckResult(NamedTuple):
    level: Level
    detail: str
    remedy: str | None = None


def examine(config: str | None = None) -> Iterator[tuple[str, CheckResult]]:
    """Yield each check's name and result. This leaves nothing behind, and does not start the daemon."""
    yield "root", (root := _root())
    yield "kernel", kernel(os.uname().release)
    yield "btf", _btf()
    yield "cgroup2", (cgroups := _tried(_cgroup2, "mount cgroup2, or boot with systemd's default layout"))
    yield "bpffs", _bpffs()
    yield "libbpf", (library := _tried(_libbpf, "install libbpf 1.0 or later: apt-get install libbpf1"))
    yield "libseccomp", _tried(_libseccomp, "only `run` needs it: apt-get install libseccomp2", "warn")
    try:
        node = settings.load(config)
    except EgressError as error:
        yield "settings", CheckResult("fail", str(error), "mend the file; the other checks depend on it")
        return
    yield "settings", CheckResult("ok", node.file or "no file, so the defaults")
    yield "proxy", _proxy(node)
    daemon, reported = _ask_daemon(node)
    yield from reported.items()
    if not reported:
        yield "upstream-dns", asyncio.run(_upstream_dns(node))
    if root.level == "fail":
        return
    if not reported:
        yield from _certificates(node)
    yield "secret-files", _secret_files(node)
    yield "state", _tried(lambda: _state(node), "set state_dir to a folder of root's on a writable disk")
    yield "reset", _tried(_reset, "use a kernel with CONFIG_INET_DIAG_DESTROY, and load tcp_diag")
    if library.level == cgroups.level == "ok":
        yield from _programs_and_hooks(node)
    yield "daemon", daemon


def _tried(check: Callable[[], CheckResult], remedy: str, level: Level = "fail") -> CheckResult:
    try:
        return check()
    except (EgressError, OSError) as error:
        return CheckResult(level, str(error), remedy)


def _root() -> CheckResult:
    if os.geteuid():
        return CheckResult("fail", "not root, so the checks that load programs were left out", "use sudo")
    return CheckResult("ok", "running as root")


def kernel(release: str) -> CheckResult:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        return CheckResult("fail", f"Linux {release} is too old", "boot Linux 6.1 or later")
    return CheckResult("ok", f"Linux {release}")


def _btf() -> CheckResult:
    if os.path.exists(BTF):
        return CheckResult("ok", BTF)
    return CheckResult("fail", f"there is no {BTF}", "use a kernel with CONFIG_DEBUG_INFO_BTF")


def _cgroup2() -> CheckResult:
    return CheckResult("ok", mounts.cgroup_root())


def _bpffs() -> CheckResult:
    if mounts.SYSTEM_BPFFS in mounts.mount_points("bpf"):
        return CheckResult("ok", mounts.SYSTEM_BPFFS)
    return CheckResult(
        "warn",
        f"{mounts.SYSTEM_BPFFS} is not mounted, so the daemon mounts a bpffs under state_dir; "
        "in a private mount namespace that one, and the runs, would not outlive it",
        f"mount -t bpf bpf {mounts.SYSTEM_BPFFS}",
    )


def _libbpf() -> CheckResult:
    library = libbpf.library()
    return CheckResult("ok", f"{library.libbpf_major_version()}.{library.libbpf_minor_version()}")


def _libseccomp() -> CheckResult:
    seccomp.compile_filter()
    return CheckResult("ok", "the filter of `run` compiles")


def _proxy(node: Settings) -> CheckResult:
    if proxy := node.proxy:
        if findings := asyncio.run(upstream_proxy.probe(ProxyConnector(proxy, node.upstream_ca))):
            return _result(summary("proxy", findings, ""))
        secret = proxy.auth_file or (node.file if proxy.userinfo else None)
        if secret and os.stat(secret).st_mode & stat.S_IROTH:
            return CheckResult(
                "warn",
                f"{proxy} works, but every user can read its password in {secret}, and so can an agent "
                "in an attached cgroup",
                "keep USER:PASSWORD in an upstream_proxy_auth_file of mode 600",
            )
        return CheckResult("ok", f"{proxy} answers CONNECT, and refuses no login")
    if schemes := sorted(urllib.request.getproxies_environment().keys() & {"http", "https", "all"}):
        return CheckResult(
            "warn",
            f"{schemes[0]}_proxy is set, but the node does not use it and `run` does not pass it on",
            "if that proxy is the way out, set upstream_proxy in the settings",
        )
    return CheckResult("ok", "no upstream_proxy, and no proxy variable is set")


async def _upstream_dns(node: Settings) -> CheckResult:
    if node.proxy and not node.proxy.direct_domains:
        return CheckResult("ok", f"the proxy {node.proxy} resolves names")
    servers = [server.text for server in NodeNames(node.upstream_dns, None).upstream.servers]
    lookups = await asyncio.gather(*(upstream.UpstreamDns([s]).addresses(PROBE_NAME, 4) for s in servers))
    silent = [s for s, lookup in zip(servers, lookups, strict=True) if lookup.rcode == SERVFAIL]
    if not silent:
        return CheckResult("ok", f"answers from {', '.join(servers)}")
    return CheckResult(
        "fail" if silent == servers and not node.proxy else "warn",
        f"no usable answer from {', '.join(silent)}",
        "list working servers under upstream_dns in the settings, or mend /etc/resolv.conf",
    )


def _state(node: Settings) -> CheckResult:
    folder = _nearest(node.state_dir)
    tempfile.TemporaryFile(dir=folder).close()
    return _result(summary("state", list(resources.disk(folder)), f"{node.state_dir} can be written"))


def _secret_files(node: Settings) -> CheckResult:
    problems = [
        HealthFinding("warn", problem, "keep only the secret in it")
        for problem in survey(node.credentials_dir)
    ]
    return _result(
        summary("secret-files", worst_first(problems), f"none in {node.credentials_dir} is suspect")
    )


def _certificates(node: Settings) -> Iterator[tuple[str, CheckResult]]:
    checks = CertificateChecks(node.ca_dir, node.upstream_ca)
    for name, check, when_ok in (
        ("ca", checks.node_ca, CA_OK),
        ("upstream-ca", checks.upstream_ca, UPSTREAM_CA_OK),
    ):
        yield name, _result(summary(name, worst_first(list(check())), when_ok))


def _result(check: HealthCheck) -> CheckResult:
    return CheckResult(check["level"], check["detail"], check["remedy"])


def _reset() -> CheckResult:
    probes.destroy_a_socket()
    return CheckResult("ok", "the kernel can reset a stopped flow")


def _programs_and_hooks(node: Settings) -> Iterator[tuple[str, CheckResult]]:
    with contextlib.ExitStack() as trial:
        try:
            pins = mounts.pin_root(trial.enter_context(tempfile.TemporaryDirectory()))
            trial.callback(mounts.remove_pins, pins)
            loaded = programs.load(pins, node.programs or programs.OBJECT)
        except (EgressError, OSError) as error:
            remedy = "use a kernel with cgroup and tc BPF, without lockdown=confidentiality"
            yield "programs", CheckResult("fail", str(error), remedy)
            return
        for program in loaded.by_name.values():
            trial.callback(os.close, program.fd)
        yield "programs", CheckResult("ok", f"all {len(loaded.by_name)} pass the verifier")
        remedy = f"set cgroup_parent to a folder under {mounts.cgroup_root()}"
        yield "cgroup-hooks", _tried(lambda: _cgroup_hooks(node, loaded), remedy)
        remedy = "only containers and microVMs need them: use a kernel with clsact and cls_bpf"
        yield "link-hooks", _tried(lambda: _link_hooks(loaded), remedy, "warn")


def _cgroup_hooks(node: Settings, loaded: programs.Programs) -> CheckResult:
    parent = _nearest(node.cgroup_parent or mounts.cgroup_root())
    if not os.path.exists(f"{parent}/cgroup.controllers"):
        raise EgressError(f"cgroup_parent {node.cgroup_parent} is not in cgroup2")
    others = list(probes.neighbours(parent, loaded))
    if exclusive := [other for other in others if other.exclusive]:
        return CheckResult(
            "fail",
            f"{exclusive[0]} holds that hook for itself, so we cannot attach beneath it",
            "have its owner attach with BPF_F_ALLOW_MULTI, or put sandboxes in another cgroup",
        )
    if others:
        return CheckResult(
            "warn",
            f"other programs run after ours: {', '.join(map(str, others))}",
            "they cannot allow what we deny; if one rewrites addresses, check that listed hosts still work",
        )
    return CheckResult("ok", f"no other program is on them at or above {parent}")


def _link_hooks(loaded: programs.Programs) -> CheckResult:
    occupied = probes.occupied_links(loaded)
    if occupied is None:
        return CheckResult("ok", "tcx, which puts us before any other program")
    if occupied:
        return CheckResult(
            "warn",
            f"a filter or an ingress qdisc is first on {', '.join(occupied)}, so we cannot attach there",
            "move that filter to clsact at priority 2 or more, or boot Linux 6.6 or later",
        )
    return CheckResult("ok", "clsact, with priority 1 free on every veth and tap")


def _ask_daemon(node: Settings) -> tuple[CheckResult, dict[str, CheckResult]]:
    """Give the daemon's state, and its own checks if it is up. It may have other settings than the file."""
    try:
        try:
            health = calls.examine(config=node.file)
        except (DaemonDown, InvalidInput):  # A daemon of the first release does not know that call.
            health = client.status(config=node.file)["node"]
    except (EgressError, OSError) as error:
        return CheckResult("fail", str(error), "see the daemon's output: journalctl -u ebpf-egress"), {}
    return _daemon(health), {check["name"]: _result(check) for check in health.get("checks", [])}


def _daemon(health: NodeHealth) -> CheckResult:
    if health["daemon"] == "down":
        detail = "; ".join(health["problems"]) or "down; `run` and `attach` start it, but containers do not"
        return CheckResult("ok" if health["healthy"] else "fail", detail, "systemctl start ebpf-egress")
    if health["problems"]:
        remedy = "mend that cause; the daemon recovers by itself"
        named = ", ".join(check["name"] for check in health.get("checks", []) if check["level"] != "ok")
        detail = f"up, as pid {health['pid']}, but see {named}" if named else "; ".join(health["problems"])
        return CheckResult("warn" if health["healthy"] else "fail", detail, remedy)
    return CheckResult("ok", f"up, as pid {health['pid']}")


def _nearest(path: str) -> str:
    """Give the path or, if it is yet to be made, the folder that it would be made under."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
