"""Measure inspected requests and spliced tunnels, beside other proxies with one worker each.

Every proxy verifies the origin, speaks TLS on both sides, logs each request and caches nothing. The peers
are reverse proxies for the one origin, which spares them the work of interception. No two small
requests have the same path.
"""

import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Plan, Row
from benchmarks.harness.load import ROOMY, enforced_cgroup, wrk
from benchmarks.harness.processes import memory_bytes
from benchmarks.harness.servers import LARGE, SMALL, haproxy, nginx, sni_proxy, use_openssl_defaults
from ebpf_egress.lab import Lab
from ebpf_egress.lab.origins import AcceptedConnection

HOST = "origin.example.test"
PROXY = "proxy.example.test"
MITMPROXY = Path(__file__).parents[1] / ".cache/mitmproxy"
GIGABYTE = 10**9
REQUESTS = (
    ("Inspected requests, each URL new", "distinct", {"Squid": 1.5, "HAProxy": 0.6, "mitmproxy": 15}),
    ("Inspected requests, each on a new TLS connection", "closing", {"Squid": 1.5, "HAProxy": 0.8}),
)


def rows(plan: Plan) -> Iterator[Row]:
    yield from inspected(plan)
    yield from spliced(plan)
    yield from memory()


def inspected(plan: Plan) -> Iterator[Row]:
    with Lab(broker_workers=1) as lab:
        use_openssl_defaults(lab)
        origin = nginx(lab, HOST)
        lab.world.dns.set(PROXY, lab.address)
        lab.start_daemon()
        cgroup = enforced_cgroup(
            lab, "--allow", f"https://{HOST}{SMALL}", "--allow", f"https://{HOST}{LARGE}", *ROOMY
        )
        _warm(lab, cgroup)
        peers = {
            "Squid": squid(lab, origin),
            "mitmproxy": mitmproxy(lab),
            "HAProxy": inspecting_haproxy(lab, origin),
        }

        def requests(urls: str, url: str, cgroup: Path | None = None) -> float:
            return wrk(lab, url + SMALL, plan.seconds, urls=urls, cgroup=cgroup).requests_per_second

        def download(url: str, cgroup: Path | None = None) -> float:
            return wrk(lab, url + LARGE, plan.seconds, 1, cgroup=cgroup).megabytes_per_second

        ours = f"https://{HOST}", cgroup
        for work, urls, targets in REQUESTS:
            loads = {peer: partial(requests, urls, peers[peer]) for peer in targets}
            direct = partial(requests, urls, f"https://{HOST}")
            found = plan.interleave(ours=partial(requests, urls, *ours), direct=direct, **loads)
            for peer, target in targets.items():
                yield Row(work, "requests/s", found["ours"], peer, found[peer], target)
            yield Row(work, "requests/s", found["ours"], "no proxy", found["direct"])
        found = plan.interleave(ours=partial(download, *ours), Squid=partial(download, peers["Squid"]))
        yield Row("Inspected bulk download", "MB/s", found["ours"], "Squid", found["Squid"], at_least=1.5)


def spliced(plan: Plan) -> Iterator[Row]:
    with Lab(broker_workers=1, splice_tunnels=True) as lab:
        peer = sni_proxy(lab, nginx(lab, HOST))
        lab.start_daemon()
        cgroup = enforced_cgroup(lab, "--allow", HOST, *ROOMY)
        _warm(lab, cgroup)
        found = plan.interleave(
            ours=lambda: (
                wrk(lab, f"https://{HOST}{LARGE}", plan.seconds, 1, cgroup=cgroup).megabytes_per_second
            ),
            peer=lambda: wrk(lab, peer + LARGE, plan.seconds, 1).megabytes_per_second,
        )
        yield Row("Spliced tunnel, bulk", "MB/s", found["ours"], "HAProxy", found["peer"], at_least=0.8)
        found = plan.interleave(
            ours=lambda: wrk(lab, f"https://{HOST}{SMALL}", plan.seconds, cgroup=cgroup).requests_per_second,
            peer=lambda: wrk(lab, peer + SMALL, plan.seconds).requests_per_second,
        )
        yield Row(
            "Spliced tunnel, small requests", "requests/s", found["ours"], "HAProxy", found["peer"], 0.8
        )


def memory() -> Iterator[Row]:
    """Measure the worker's peak memory while a gigabyte passes, over what it held before."""
    with Lab(broker_workers=1) as lab:
        lab.world.https(HOST)
        sink = lab.world.tls("sink.example.test", handler=_swallow)
        with lab.write("gigabyte", "").open("wb") as file:
            file.truncate(GIGABYTE)
        rule = f"{{id: a, destination: [{HOST}, sink.example.test], methods: [GET, PUT], justification: b}}"
        contract = lab.write("contract.yaml", f"{{version: 1, agent: bench, rules: [{rule}]}}")
        lab.start_daemon()
        cgroup = enforced_cgroup(lab, "-c", contract, *ROOMY)

        def curl(*words: str) -> str:
            flags = (
                "-fsS",
                "-o",
                "/dev/null",
                "--cacert",
                lab.state_dir / "ca/ca.pem",
                "-w",
                "%{size_download}",
            )
            return str(lab.run("curl", *flags, *words, cgroup=cgroup, check=True, timeout=300).stdout)

        def added(*words: str) -> float:
            Path(f"/proc/{worker}/clear_refs").write_text("5")  # Forget the peak so far.
            before = memory_bytes(worker)
            if int(curl(*words)) != GIGABYTE and sink.connections[-1].received < GIGABYTE:
                raise RuntimeError("the gigabyte did not arrive")
            return (memory_bytes(worker, "VmHWM") - before) / 1e6

        lab.egress("ca", check=True)
        curl(f"https://{HOST}/")
        [worker] = lab.status()["node"]["broker_pids"]
        transfers = {
            "download": [f"https://{HOST}/download/{GIGABYTE}"],
            "upload": ["-T", "gigabyte", "https://sink.example.test/"],
        }
        for way, words in transfers.items():
            worst = max(added(version, *words) for version in ("--http1.1", "--http2"))
            yield Row(f"Broker memory added by a 1 GB {way}", "MB", [worst], at_most=32)


def squid(lab: Lab, origin: str, port: int = 8441) -> str:
    config = lab.write(
        "squid.conf",
        f"""
        https_port {lab.address}:{port} accel defaultsite={HOST} tls-cert={lab.ca.issue(PROXY).both}
        cache_peer {origin} parent 443 0 no-query no-digest no-netdb-exchange originserver tls \\
            tls-cafile={lab.ca.path} ssldomain={HOST}
        http_access allow all
        cache deny all
        access_log stdio:{lab.scratch}/squid-access.log
        cache_log {lab.scratch}/squid.log
        pid_filename none
        pinger_enable off
        visible_hostname {PROXY}
        """,
    )
    lab.serve("squid", "-N", "-n", lab.dir.name.replace("-", "").replace("_", ""), "-f", config, port=port)
    return f"https://{PROXY}:{port}"


def mitmproxy(lab: Lab, port: int = 8442) -> str:
    if not (MITMPROXY / "bin/mitmdump").exists():
        subprocess.run([sys.executable, "-m", "venv", MITMPROXY], check=True)
        subprocess.run(
            [MITMPROXY / "bin/python", "-I", "-m", "pip", "install", "-q", "mitmproxy"], check=True
        )
    mode = f"reverse:https://{HOST}@{lab.address}:{port}"
    options = (
        "--set",
        f"ssl_verify_upstream_trusted_ca={lab.ca.path}",
        "--set",
        f"confdir={lab.scratch}/mitm",
    )
    lab.serve(MITMPROXY / "bin/mitmdump", "--mode", mode, *options, port=port)
    return f"https://{PROXY}:{port}"


def inspecting_haproxy(lab: Lab, origin: str, port: int = 8444) -> str:
    sections = f"""
        listen inspect
            mode http
            log stdout format raw local0
            option httplog
            http-reuse always
            bind {lab.address}:{port} ssl crt {lab.ca.issue(PROXY).both}
            http-request deny unless METH_GET {{ path_beg {SMALL} {LARGE} }}
            server origin {origin}:443 ssl verify required ca-file {lab.ca.path} verifyhost {HOST}
    """
    haproxy(lab, sections, port)
    return f"https://{PROXY}:{port}"


def _warm(lab: Lab, cgroup: Path) -> None:
    """The worker starts with its first connection."""
    lab.run("curl", "-fsSk", f"https://{HOST}{SMALL}", cgroup=cgroup, check=True)


def _swallow(sock: socket.socket, connection: AcceptedConnection) -> None:
    head = sock.recv(4096)
    if b"100-continue" in head:
        sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    connection.note(head.partition(b"\r\n\r\n")[2])
    while connection.received < GIGABYTE and (piece := sock.recv(1 << 18)):
        connection.note(piece)
    sock.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
