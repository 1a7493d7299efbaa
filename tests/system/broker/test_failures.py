"""A dead broker opens nothing, outsiders get nothing from it, and one run cannot use it up."""

import contextlib
import os
import signal
import socket

import pytest

from ebpf_egress.lab import wait_for
from tests.support.internals import MAX_RUN_CONNECTIONS, broker_limits, kill_fd_store
from tests.system.broker.helpers import (
    WRITES,
    Client,
    broker_pids,
    expect_cut,
    read_answer,
    read_to_end,
    read_until,
)


def test_a_worker_that_dies_takes_its_flows_with_it_and_is_replaced(site, start, host, origin):
    agent = start({"destination": f"https://{host}/a"})
    connection = agent.http(f"https://{host}")
    assert agent.ask("GET", f"https://{host}/a", on=connection).status == 200
    [pid] = broker_pids(site)
    os.kill(pid, signal.SIGKILL)
    expect_cut(connection.sock)
    agent.decisions(1, layer="connect", reason="service-down")
    assert [agent.ask("GET", f"https://{host}/{path}").status for path in "ab"] == [200, 403]
    assert [request.path for request in origin.requests] == ["/a", "/a"]


def test_with_the_daemon_dead_inspected_flows_fail_and_never_go_direct(node, host):
    origin = node.world.http(host)
    agent = Client(node, [{"destination": f"http://{host}"}])
    kept = agent.connect(host)
    assert agent.ask("GET", f"http://{host}/").status == 200
    node.kill_daemon()
    kill_fd_store(node)
    origin.settle()
    expect_cut(kept)
    witness = node.world.witness()
    with pytest.raises(OSError):
        agent.ask("GET", f"http://{origin.address}/", None, {"Host": host})
    assert not any(b"GET" in packet.payload for packet in witness.packets(origin.address))
    assert len(origin.connections) == 1


def test_a_process_outside_the_run_cannot_use_its_broker(site, start, host):
    origin = site.world.http(host)
    agent = start({"destination": f"http://{host}"})
    assert agent.ask("GET", f"http://{host}/inside").status == 200
    listening = site.run("ss", "-Hltn", check=True).stdout.splitlines()
    assert listening
    for line in listening:
        address, _, port = line.split()[3].rpartition(":")
        address = {"*": "::1", "[::]": "::1", "0.0.0.0": "127.0.0.1"}.get(address, address.strip("[]"))
        with contextlib.suppress(ConnectionError), site.connect(address, int(port)) as sock:
            sock.sendall(f"GET /outside HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            assert read_to_end(sock) == b""
    assert [request.path for request in origin.requests] == ["/inside"]


def test_requests_are_refused_while_the_log_cannot_be_written(make_lab, start, host):
    lab = make_lab()
    audit = lab.state_dir / "audit"
    audit.mkdir(parents=True)
    lab.run("mount", "-t", "tmpfs", "-o", "size=1m", "none", audit, check=True)
    lab.start_daemon()
    origin = lab.world.https(host)
    agent = start({"destination": f"https://{host}/a"}, lab=lab)
    connection = agent.http(f"https://{host}")
    assert agent.ask("GET", f"https://{host}/a", on=connection).status == 200
    lab.run("dd", "if=/dev/zero", f"of={audit}/filler", "bs=4k", "count=300")
    wait_for(lambda: agent.ask("GET", f"https://{host}/a", on=connection).status != 200, "a refusal")
    seen = len(origin.requests)
    assert agent.denial(agent.ask("GET", f"https://{host}/a", on=connection)) == "log-unwritable"
    assert len(origin.requests) == seen
    lab.run("rm", audit / "filler", check=True)
    wait_for(lambda: agent.ask("GET", f"https://{host}/a", on=connection).status == 200, "recovery")


def test_a_run_at_its_limit_of_connections_leaves_room_for_another(start, host, origin):
    greedy, quiet = (start({"destination": f"https://{host}/a"}) for _ in range(2))
    socks = [greedy.connect(host, 443) for _ in range(MAX_RUN_CONNECTIONS)]
    with contextlib.suppress(ConnectionError):
        expect_cut(greedy.connect(host, 443))
    assert quiet.ask("GET", f"https://{host}/a").status == 200
    assert greedy.decisions(1, layer="connect", reason="rate-limited")[0]["count"] == 1
    for sock in socks:
        sock.close()

    def served():
        with contextlib.suppress(OSError):
            return greedy.ask("GET", f"https://{host}/a").status == 200

    wait_for(served, "room for a connection")


def test_a_run_holds_only_so_many_body_bytes(site, start, host):
    site.world.http(host)
    rule = {"destination": f"http://{host}", "payload_class": "clean", **WRITES}
    greedy, quiet = (start(rule, payload_classes={"clean": {"forbid": ["secrets"]}}) for _ in range(2))
    size = broker_limits.HELD_BODY_BYTES
    for _ in range(broker_limits.HELD_BYTES // size + 1):
        head = f"PUT / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n"
        greedy.connect(host).sendall(head.encode() + bytes(size - 1))
    greedy.decisions(1, reason="rate-limited")
    assert quiet.ask("PUT", f"http://{host}/", b"a " * 50000).status == 200
    assert quiet.denial(quiet.ask("PUT", f"http://{host}/", bytes(size + 1))) == "payload-too-large"


def test_a_flood_of_denials_is_counted_in_full_but_logged_in_brief(site, start, host):
    site.world.place(host)
    agent = start({"destination": f"http://{host}/a"})
    socks, each = [agent.connect(host) for _ in range(100)], 20
    for sock in socks:
        sock.sendall(f"GET /b HTTP/1.1\r\nHost: {host}\r\n\r\n".encode() * each)
        sock.shutdown(socket.SHUT_WR)
    assert sum(read_to_end(sock).count(b" 403 ") for sock in socks) == 2000
    agent.close()
    events = agent.decisions(1)
    assert sum(event.get("count", 1) for event in events) == site.status(agent.id)["denials"] == 2000
    assert broker_limits.DENIAL_BURST <= len(events) < 2000


def test_runs_spread_over_the_workers(make_lab, start, host):
    lab = make_lab(broker_workers=2)
    lab.world.https(host)
    for _ in range(3):
        assert (
            start({"destination": f"https://{host}/a"}, lab=lab).ask("GET", f"https://{host}/a").status == 200
        )
    assert len(broker_pids(lab)) == 2


def test_minutes_pass_for_slow_clients_but_not_for_idle_ones(make_lab, start, host):
    """The node's own code runs, but its workers count time twenty-five times as fast."""
    lab = make_lab()
    lab.write("fast/sitecustomize.py", "from ebpf_egress.broker import limits\nlimits.TICK_SECONDS = 0.04\n")
    lab.start_daemon(env={"PYTHONPATH": f"{lab.dir}/fast:{lab.env.get('PYTHONPATH', '')}"})
    listener = lab.world.listen(lab.world.place(host), 80)
    held = {"destination": f"http://{host}/held", "payload_class": "clean", **WRITES}
    agent = start(
        held, {"destination": f"http://{host}/a"}, payload_classes={"clean": {"forbid": ["secrets"]}}, lab=lab
    )
    request = f"GET /a HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
    idle = agent.connect(host)
    idle.sendall(request.replace(b"/a", b"/b"))
    assert read_answer(idle).status == 403
    stream = agent.connect(host)
    stream.sendall(request)
    with listener.accept()[0] as origin:
        origin.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
        for _ in range(2):
            slow_head, slow_body = agent.connect(host), agent.connect(host)
            slow_head.sendall(request[:-2])
            slow_body.sendall(f"PUT /held HTTP/1.1\r\nHost: {host}\r\nContent-Length: 2\r\n\r\na".encode())
            assert agent.denial(read_answer(slow_body)) == "rate-limited"
            expect_cut(slow_head)
        origin.sendall(b"late")
        read_until(stream, b"late")
    idle.sendall(request.replace(b"/a", b"/b"))
    assert read_answer(idle).status == 403
