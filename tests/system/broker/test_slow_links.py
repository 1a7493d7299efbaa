"""Allowed work over a slow, long or lossy link ends as it would unenforced. No test here is timed."""

import hashlib
import os
import select
import signal
import socket
import sys

import pytest

from benchmarks import slow_links
from ebpf_egress.lab import wait_for
from ebpf_egress.lab.impairment import impaired
from tests.support.contracts import allow, contract_flags
from tests.support.sandboxes import KINDS
from tests.system.broker.helpers import WRITES

WRITE_AND_EXIT = """
import socket, ssl, sys
host, port, head, size = sys.argv[1:]
sock = socket.create_connection((host, int(port)))
with ssl.create_default_context().wrap_socket(sock, server_hostname=host) if port == "443" else sock as sock:
    sock.sendall(head.encode() + bytes(int(size)))
"""


def write_and_exit(lab, flags, host, port, head, size):
    return lab.egress("run", *flags, "--", sys.executable, "-c", WRITE_AND_EXIT, host, port, head, size)


def run_id(done):
    return next(word for word in done.stderr.split() if word.startswith("r-"))


def test_stalled_streams_stay_within_the_limits(make_lab):
    lab = make_lab(broker_workers=1)
    slow_links.serve(lab)
    lab.start_daemon()
    with impaired(lab, rtt=0.1):
        assert 10 < slow_links.memory_of_stalled_streams(lab) < slow_links.STALLED_MEGABYTES


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_bodies_cross_a_lossy_link_whole(make_lab, version):
    lab = make_lab()
    slow_links.serve(lab)
    data, url = os.urandom(3_000_000), f"https://{slow_links.HOST}/put/data"
    script = (
        f"curl -fsS {version} -T {lab.write('data', data)} {url} && curl -fsS {version} {url} | sha256sum"
    )
    flags = contract_flags(lab, {"destination": f"https://{slow_links.HOST}", **WRITES})
    lab.run("sh", "-c", script, check=True)
    with impaired(lab, rtt=0.02, loss=0.005, reorder=0.01, mtu=1280):
        done = lab.egress(
            "run", *flags, "--max-bytes", "4MB", "--", "sh", "-c", script, check=True, timeout=150
        )
    assert done.stdout.split()[0] == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("kind", ["run", "veth"])
def test_back_pressure_reaches_the_client(site, host, kind):
    """What a client has written beyond what the origin has read is what it must wait out for its response."""
    size, ahead = 3_000_000, []
    origin = site.world.sink(host, 80)
    flags = contract_flags(site, {"destination": f"http://{host}", **WRITES})
    agent = KINDS[kind](site, *flags, "--max-bytes", "4MB")
    if kind == "veth":  # Linux's usual algorithm. A guest with BBR keeps a larger send buffer of its own.
        agent.host.run(
            "ip", "route", "change", "default", "via", agent.host.gateway, "congctl", "cubic", check=True
        )
    with impaired(site, rtt=0.02, rate=8e6, queue=30_000), agent.take_socket(host, 80) as sock:
        sock.settimeout(60)
        sock.sendall(f"POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n".encode())
        for sent in range(0, size, 10_000):
            sock.sendall(bytes(10_000))
            ahead.append(sent - origin.received)
    assert max(ahead) < size / 2  # Left to grow, the buffers on the way would take all of it.
    agent.exit()


def test_a_socket_that_polls_writable_takes_the_whole_of_a_write_by_libcurl(site, host):
    """By HTTP/2, libcurl 7.88 sends bytes twice if one of these TLS records, after the first, would block."""
    records, writes = [16406, 31] * 4, 400
    site.world.sink(host, 80)
    flags = contract_flags(site, {"destination": f"http://{host}", **WRITES})
    agent = KINDS["run"](site, *flags, "--max-bytes", "40MB")
    head = f"POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {sum(records) * writes}\r\n\r\n"
    with impaired(site, rtt=0.02, rate=200e6, queue=300_000), agent.take_socket(host, 80) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(head.encode())
        sock.setblocking(False)
        for _ in range(writes):
            assert select.select([], [sock], [], 60)[1]
            assert [sock.send(bytes(size)) for size in records] == records
    agent.exit()


@pytest.mark.parametrize("scheme", ["tcp", "http"])
def test_what_was_written_drains_after_the_command_has_gone(site, host, scheme):
    size = 120_000  # This takes nearly 4 s.
    origin = site.world.sink(host, 80) if scheme == "tcp" else site.world.http(host)
    head = f"PUT / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n" if scheme == "http" else ""
    rule = {"destination": f"{scheme}://{host}:80"} | (WRITES if scheme == "http" else {})
    with impaired(site, rate=256e3):
        done = write_and_exit(site, contract_flags(site, rule), host, 80, head, size)
        wait_for(lambda: origin.received == size, "the last byte")
    assert (done.returncode, site.status(run_id(done))["failed"]) == (0, [])


def test_a_spliced_connection_drains_too(make_lab, host):
    lab = make_lab(splice_tunnels=True)
    context = lab.ca.server_context(host)
    context.num_tickets = 0  # A ticket that the client left unread would make its close a reset.
    origin = lab.world.https(host, context=context)
    head = "PUT / HTTP/1.1\r\nContent-Length: 100000\r\n\r\n"
    with impaired(lab, rate=256e3):
        assert write_and_exit(lab, allow(host), host, 443, head, 100_000).returncode == 0
        wait_for(lambda: origin.received == 100_000, "the last byte")


def test_a_cut_is_reported(site, host):
    listener = site.world.listen(site.world.place(host), 9)  # It never reads.
    done = write_and_exit(site, allow(f"tcp://{host}:9"), host, 9, "", 400_000)
    listener.close()
    assert done.returncode == 0 and "before all that the command wrote had been delivered" in done.stderr
    [row] = site.status(run_id(done))["failed"]
    assert row["reason"] == "send-cut-short" and "had not been delivered" in row["cause"]
    assert row["remedy"] in site.wait_event(run_id=run_id(done), kind="send-cut-short")["message"]


def test_a_signal_cuts_the_draining_short(site, host):
    origin, size = site.world.sink(host, 9), 200_000  # This would take 50 s.
    script = WRITE_AND_EXIT.replace("with ssl", f"sock.setsockopt(1, socket.SO_SNDBUF, {2 * size})\nwith ssl")
    flags = (*allow(f"tcp://{host}:9"), "--id", "interrupted")
    with impaired(site, rate=32e3, queue=5000):
        run = site.egress_popen("run", *flags, "--", sys.executable, "-c", script, host, 9, "", size)
        wait_for(lambda: origin.received and site.status("interrupted")["exit_status"] == 0, "the exit", 60)
        run.send_signal(signal.SIGTERM)
        assert "had been delivered" in run.communicate(timeout=60)[1]
        assert (run.returncode, origin.received < size) == (0, True)
