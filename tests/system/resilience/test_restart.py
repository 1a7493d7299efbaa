"""Killing the daemon opens nothing, and the next one takes up where it stopped."""

import json
import os
import signal
import socket
import time

import pytest
from dnslib import DNSRecord

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links.attachment import TCX_INGRESS
from ebpf_egress.lab import wait_for
from tests.support.deadlines import before_deadline, let_pass
from tests.support.internals import fd_store_pid, forbid_restarts, kill_fd_store
from tests.support.processes import has_exited
from tests.support.sandboxes import BehindVeth, InCgroup, Launched
from tests.system.resilience.helpers import (
    all_paths_work,
    chain_verifies,
    listening_ports,
    restart,
    three_paths,
)

QUERY = bytes(DNSRecord.question("db.test").pack())


def test_kernel_paths_carry_on_steered_ones_are_refused_and_all_resume(node, world, origins):
    forbid_restarts(node)
    agent = Launched(node, *three_paths(node))
    assert all_paths_work(agent)
    flow = agent.connect("db.test", 7)
    node.kill_daemon()
    kill_fd_store(node)
    witness = world.witness()

    assert agent.exchange(flow) == agent.echo(origins.db.address, 7) == "ok"
    assert agent.echo(origins.tunnel.address, 443, server_name="tunnel.test") == "ok"
    assert agent.attempt("echo", origins.portal.address, 7) == "EPERM"
    assert agent.attempt("get", "api.test", "/", origins.api.address) == "EPERM"
    assert agent.attempt("resolve", "db.test") == agent.attempt("resolve", "portal.test") == "SERVFAIL"
    # The dying broker may still close its idle connection to the origin, which carries nothing.
    arrived = {p.address for p in witness.packets() if p.payload or p.address != origins.api.address}
    assert arrived == {origins.db.address, origins.tunnel.address}
    assert len(origins.api.connections) == 1

    node.start_daemon()
    assert agent.exchange(flow) == "ok"
    assert agent.get("api.test", "/", origins.api.address) == 200
    assert all_paths_work(agent)
    assert agent.exit() == 0
    assert node.wait_event(event="reconciled")["ok"]
    assert chain_verifies(node)


@pytest.mark.parametrize("kind", [InCgroup, BehindVeth])
def test_lookups_and_connections_wait_for_the_next_daemon_even_with_a_new_store(node, world, origins, kind):
    agent = kind(node, *three_paths(node))
    assert all_paths_work(agent)
    kill_fd_store(node)
    store = wait_for(lambda: fd_store_pid(node), "another store")
    node.status()  # The daemon answers this only after it has filled the new store.
    node.kill_daemon()
    dns, web = agent.connect(world.dns.address, 53, "udp"), agent.connect(origins.api.address, 80)
    agent.send(dns, QUERY)
    agent.send(web, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    assert len(origins.api.requests) == 1

    node.start_daemon()
    assert (agent.receive(dns, 2), agent.receive(web, 12)) == (QUERY[:2], b"HTTP/1.1 200")
    wait_for(lambda: has_exited(store), "the old store to exit")
    store = wait_for(lambda: fd_store_pid(node), "the new daemon's store")
    node.egress("uninstall", "--force", check=True)
    assert has_exited(store)


def test_an_autostarted_daemon_that_is_killed_comes_back_with_no_command_waiting(lab, origins):
    agent = InCgroup(lab, *three_paths(lab))
    for _ in range(2):
        lab.kill_daemon()
        wait_for(lab.daemon_pid, "another daemon")
        assert all_paths_work(agent)


def test_an_interface_is_adopted_too(node, origins):
    agent = BehindVeth(node, *three_paths(node))
    flow = agent.connect("db.test", 7)
    node.kill_daemon()
    assert agent.exchange(flow) == agent.echo(origins.db.address, 7) == "ok"
    assert agent.attempt("echo", origins.portal.address, 7) != "ok"
    node.start_daemon()
    assert agent.exchange(flow) == "ok"
    assert all_paths_work(agent)
    assert origins.portal.connections == []


def test_restarts_leave_one_program_on_the_link_to_the_listeners(node, origins):
    """A hook takes only 64 programs, so one more for each restart would in time stop every daemon."""
    agent = BehindVeth(node, *three_paths(node))
    for _ in range(2):
        restart(node)
    with node.entered():
        (link,) = (index for index, name in socket.if_nameindex() if name.startswith("egress"))
        assert len(libbpf.attached(link, TCX_INGRESS)) == 1
    assert all_paths_work(agent)


def test_counters_are_adopted_and_nothing_is_debited_twice(node, origins):
    agent = InCgroup(node, *three_paths(node))
    assert agent.echo("db.test", 7, "x" * 1000) == "ok"
    assert agent.attempt("resolve", "portal.test") == "unresolved"
    # The resolver's and the broker's counts of denials, unlike budgets, are saved only at each tick.
    wait_for(lambda: b"portal.test" in (node.state_dir / "runs.db-wal").read_bytes(), "a tick")
    node.kill_daemon()
    assert agent.echo(origins.db.address, 7, "x" * 500) == "ok"
    node.start_daemon()
    assert agent.echo("db.test", 7, "x" * 200) == "ok"
    status = agent.status()
    used = [status["budget"][dimension]["used"] for dimension in ("bytes_out", "destinations", "names")]
    assert used == [1700 + len("db.test"), 1, 1]
    assert len(node.events(event="run_started")) == len(node.events(decision="allow", layer="dns")) == 1
    assert "portal.test" in [row["host"] for row in status["denied"]]


def test_narrowing_and_widening_are_adopted(node, world, origins):
    extra, web = world.tcp("extra.test", 7), world.http("web.test")
    agent = InCgroup(node, *three_paths(node))
    assert all_paths_work(agent)
    node.egress("narrow", agent.id, "--drop", "db", "--drop", "api", check=True)
    more = ("--allow", "tcp://extra.test:7", "--allow", "http://web.test")
    node.egress("widen", agent.id, *more, "--by", "operator", "--ticket", "OPS-1", check=True)
    assert agent.echo("extra.test", 7) == "ok"
    restart(node)

    witness = world.witness()
    assert agent.attempt("resolve", "db.test") == agent.attempt("resolve", "api.test") == "unresolved"
    assert agent.attempt("echo", origins.db.address, 7) == "EPERM"
    assert agent.attempt("get", "api.test", "/", origins.api.address) != 200
    assert witness.packets(origins.db.address) == witness.packets(origins.api.address) == []
    assert (agent.echo(extra.address, 7), agent.get("web.test"), len(web.requests)) == ("ok", 200, 1)


def test_events_that_queued_up_are_logged_once(node, origins):
    agent = InCgroup(node, *three_paths(node))
    agent.resolve("db.test")
    node.kill_daemon()
    assert agent.each("echo", [(origins.portal.address, port) for port in range(100, 150)]) == {"EPERM": 50}
    assert agent.echo(origins.db.address, 7) == "ok"
    node.start_daemon()
    restart(node)
    assert [event["destination"]["port"] for event in node.events(decision="deny")] == list(range(100, 150))
    assert [event["rule"] for event in node.events(decision="allow", layer="connect")] == ["db"]


@pytest.mark.parametrize(("limit", "state"), [("bytes_out", "budget_exhausted"), ("window", "expired")])
def test_a_run_that_ended_meanwhile_is_reported_exactly_once(lab, world, origins, limit, state):
    pager = world.http("pager.test")
    lab.configure(notify=[{"webhook": "http://pager.test/"}])

    def prepare(seconds):
        if not lab.daemon_pid():
            lab.start_daemon()
        agent = InCgroup(lab, *three_paths(lab, budget={limit: 1000 if limit == "bytes_out" else seconds}))
        over = time.monotonic() + seconds
        agent.resolve("db.test")
        lab.kill_daemon()
        # That this works shows that the run was still active when the daemon died.
        return agent, agent.connect(origins.db.address, 7), over

    agent, flow, over = before_deadline(prepare)
    if limit == "window":
        let_pass(over)
    # With no daemon to reset the flow, the send can only time out.
    assert agent.attempt("exchange", flow, "x" * 2000, timeout=0.2) != "ok"
    assert agent.attempt("echo", origins.db.address, 7) != "ok"
    assert origins.db.received <= (1000 if limit == "bytes_out" else 0)

    def pages():
        bodies = [json.loads(request.body) for request in pager.requests]
        return [page["run_id"] for page in bodies if page["event"] == "run_ended"]

    lab.start_daemon()
    wait_for(lambda: agent.id in pages() and not lab.status()["node"]["outbox_pending"], "the notification")
    restart(lab)
    wait_for(lambda: not lab.status()["node"]["outbox_pending"], "an empty outbox")
    assert [(end["state"], end["reason"]) for end in lab.events(event="run_ended", run_id=agent.id)] == [
        (state, limit)
    ]
    assert pages().count(agent.id) == 1
    assert set(pages()) == {end["run_id"] for end in lab.events(event="run_ended")}


def test_a_command_that_exits_while_the_daemon_is_down_completes_its_run(node, origins):
    forbid_restarts(node)
    agent = Launched(node, *three_paths(node))
    node.kill_daemon()
    assert agent.exit() == 0
    assert [event["state"] for event in node.events(event="run_ended")] == ["completed"]
    assert list(node.cgroup_parent.glob("run-*")) == []


def test_a_port_that_we_no_longer_hold_gets_nothing(node, world, origins):
    agent = InCgroup(node, *three_paths(node))
    assert all_paths_work(agent)
    dns = agent.connect(world.dns.address, 53, "udp")
    [datagram_port], [stream_port] = listening_ports(node, "udp"), listening_ports(node, "tcp")
    node.kill_daemon()
    kill_fd_store(node)
    datagrams = node.listen("127.0.0.1", datagram_port, socket.SOCK_DGRAM)
    streams = node.listen("127.0.0.1", stream_port)

    def other_listeners_hear_nothing():
        agent.attempt("send", dns, "a secret")
        agent.attempt("send_datagram", world.dns.address, 53, QUERY)
        agent.attempt("connect", world.dns.address, 53)
        agent.attempt("connect", origins.api.address, 80)
        for take in (lambda: datagrams.recv(512), streams.accept):
            with pytest.raises(TimeoutError):
                take()

    for listener in (datagrams, streams):
        listener.settimeout(0.1)  # That nothing arrives can only be shown by waiting.
    other_listeners_hear_nothing()
    node.start_daemon()
    other_listeners_hear_nothing()
    assert all_paths_work(agent)
    assert InCgroup(node).send_datagram("127.0.0.1", datagram_port) == "ok"
    datagrams.settimeout(30)
    assert datagrams.recv(512) == b"hello"


def test_an_outsider_gets_nothing_from_a_runs_listeners(node, world, origins):
    agent, outsider = InCgroup(node, *three_paths(node)), InCgroup(node)
    assert agent.datagram(world.dns.address, 53, QUERY).startswith(QUERY[:2])
    [datagram_port], [stream_port] = listening_ports(node, "udp"), listening_ports(node, "tcp")
    # That no answer comes can only be shown by waiting.
    assert outsider.attempt("datagram", "127.0.0.1", datagram_port, QUERY, timeout=0.3) == "TimeoutError"
    assert outsider.attempt("get", "api.test", "/", f"127.0.0.1:{stream_port}") != 200
    assert (origins.api.requests, agent.used("bytes_out")) == ([], len("db.test"))


def test_a_killed_broker_worker_is_replaced_and_keeps_the_narrowing(node, world, origins):
    web = world.http("web.test")
    agent = InCgroup(node, *three_paths(node))
    more = ("--allow", "http://web.test", "--by", "operator", "--ticket", "OPS-1")
    node.egress("widen", agent.id, *more, check=True)
    assert agent.get("api.test") == agent.get("web.test") == 200
    node.egress("narrow", agent.id, "--drop", "api", check=True)
    for pid in node.status()["node"]["broker_pids"]:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: agent.attempt("get", "web.test") == 200, "a new worker")
    assert agent.attempt("get", "api.test", "/", web.address) != 200
    assert (len(origins.api.requests), len(web.requests)) == (1, 2)
