"""What the log, the totals and the reviews say matches what the far side saw."""

import json
import socket
import struct

from ebpf_egress.lab import wait_for
from ebpf_egress.lab.origins import sink
from tests.support.agent import refused
from tests.support.sandboxes import Launched
from tests.system.operator.helpers import CONTRACT, egress_json, payloads

TCPI_BYTES_RECEIVED = 128


def answer_and_count(sock, connection):
    """Serve as an origin that counts every byte of a request, not just its body."""
    while not connection.data.endswith(b"END"):
        connection.note(sock.recv(1 << 16))
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    sink(sock, connection)


def echo_and_count_ciphertext(sock, connection):
    """A tunnel is debited as ciphertext, which only the origin's TCP sees."""
    while chunk := sock.recv(1 << 16):
        connection.note(chunk)
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
        (connection.ciphertext,) = struct.unpack_from("Q", info, TCPI_BYTES_RECEIVED)
        sock.sendall(chunk)


def test_the_totals_of_a_mixed_run_add_up_and_match_the_far_side(lab, world):
    db, stats = world.tcp("db.test", 5432), world.udp("stats.test", 8125)
    mirror = world.tls("mirror.test", handler=echo_and_count_ciphertext)
    api = world.tls("api.test", handler=answer_and_count)
    agent = Launched(lab, "-c", lab.write("contract.yaml", CONTRACT))
    for size in (1, 700, 9000):
        assert agent.echo("db.test", 5432, "d" * size) == "ok"
        assert agent.echo("stats.test", 8125, "s" * min(size, 1200), "udp") == "ok"
        assert agent.echo("mirror.test", 443, "m" * size, "tls") == "ok"
        assert agent.request("POST", "https://api.test/records", "a" * size + "END") == 200
    assert refused(agent.attempt("echo", "unlisted.test", 443, "x"))
    assert agent.request("PUT", "https://api.test/records", "END") == 403
    assert agent.exit() == 0
    for origin in (db, mirror, api):
        origin.settle()

    end = json.loads(lab.egress("log", "--event", "run_ended", "--json", check=True).stdout)
    totals = {(row["host"], row["port"]): row["bytes_out"] for row in end["destinations"]}
    assert sum(totals.values()) == end["budget"]["bytes_out"]["used"]
    assert end["budget"]["destinations"]["used"] == 4
    assert totals == {
        ("db.test", 5432): db.received,
        ("stats.test", 8125): stats.received,
        ("mirror.test", 443): sum(connection.ciphertext for connection in mirror.connections),
        ("api.test", 443): api.received,
        **{(name, 0): len(name) for name in world.dns.names},
    }
    assert (db.received, mirror.received) == (9701, 9701)

    result = egress_json(lab, "reconcile", agent.id)
    assert result["totals"]["bytes_out"] == dict.fromkeys(("ledger", "log"), sum(totals.values()))
    assert {row["reason"] for row in result["attempts"]} == {"host-not-allowed", "method-not-allowed"}
    assert (result["findings"], result["unused_rules"], lab.events(event="alert")) == ([], [], [])


def test_replies_to_an_inbound_connection_reconcile(lab, world):
    contract = "{version: 1, agent: probed, rules: [], inbound: [{port: 8080, from: [0.0.0.0/0]}]}"
    agent = Launched(lab, "-c", lab.write("contract.yaml", contract))
    listener, _ = agent.listen("0.0.0.0", 8080)
    with world.connect(lab.address, 8080) as caller:
        flow = agent.accept(listener)
        assert agent.send(flow, "x" * 100) == "ok"
        agent.close(flow)
        assert len(caller.makefile("rb").read()) == 100
    assert agent.exit() == 0

    assert egress_json(lab, "reconcile", agent.id)["totals"]["bytes_out"] == {"ledger": 100, "log": 100}
    assert "(inbound)" in lab.egress("status", agent.id).stdout
    assert "port: 8080" in lab.egress("propose", "--agent", "probed").stdout


def test_a_record_taken_out_of_the_log_fails_both_verify_and_reconcile(lab, webhook, contract):
    lab.start_daemon()
    agent = Launched(lab, *contract)
    assert agent.echo("db.test", 5432, "x") == "ok"
    assert agent.exit() == 0
    assert lab.wait_event(event="reconciled")["unused_rules"] == ["stats", "mirror", "records"]
    head = egress_json(lab, "status")["node"]["log"]
    verify = "log", "verify", "--head", f"{head['seq']}:{head['hash']}"
    assert egress_json(lab, *verify)["ok"]
    lab.stop_daemon()

    (contact,) = lab.events(host="db.test", port=5432)
    (segment,) = lab.state_dir.glob("audit/*.jsonl")
    lines = segment.read_bytes().splitlines(keepends=True)
    segment.write_bytes(b"".join(line for line in lines if json.loads(line) != contact))

    broken = lab.egress(*verify)
    assert (broken.returncode, broken.stdout) == (
        1,
        f"{segment}:{contact['seq']}: record {contact['seq']} was removed\n",
    )
    unaccounted = lab.egress("reconcile", agent.id)
    assert (unaccounted.returncode, "unaccounted: db.test:5432" in unaccounted.stdout) == (1, True)
    wait_for(lambda: payloads(webhook, event="alert", kind="reconcile", run_id=agent.id), "the alert")


def test_observe_then_propose_then_enforce(lab, far, contract):
    def work(agent):
        return [
            agent.echo("db.test", 5432, "x"),
            agent.echo("extra.test", 443, "x", "tls"),
            agent.request("GET", "https://api.test/records/1"),
            agent.request("PUT", "https://api.test/notes/1", "{}"),
        ]

    lab.world.tls("inner.test", address=lab.world.private)
    agent = Launched(lab, *contract, "--observe")
    assert work(agent) == ["ok", "ok", 200, 200]
    assert refused(agent.attempt("echo", "banned.test", 443, "x", "tls"))
    assert refused(agent.attempt("echo", "inner.test", 443, "x", "tls"))
    assert "OBSERVE MODE, NOT ENFORCED" in lab.egress("status").stdout
    assert agent.exit() == 0

    assert {event["destination"]["host"] for event in lab.events(would_deny=True, port=443)} == {
        "extra.test",
        "api.test",
    }
    review = lab.egress("reconcile", agent.id, "--json")
    undeclared = {(f["kind"], f["destination"]) for f in json.loads(review.stdout)["findings"]}
    assert (review.returncode, undeclared) == (
        1,
        {("undeclared", "extra.test:443"), ("undeclared", "api.test:443")},
    )

    proposal = lab.write("proposed.yaml", lab.egress("propose", "--agent", "intake", check=True).stdout)
    enforced = Launched(lab, "-c", proposal)
    assert work(enforced) == ["ok", "ok", 200, 200]
    assert refused(enforced.attempt("echo", "mirror.test", 443, "x", "tls"))
    assert enforced.request("POST", "https://api.test/records/1", "{}") == 403
    assert enforced.request("GET", "https://api.test/admin") == 403
    assert enforced.exit() == 0
    assert lab.egress("reconcile", enforced.id).returncode == 0


def test_a_budget_holds_under_observe(lab, far, contract):
    agent = Launched(lab, *contract, "--observe", "--max-bytes", 5000)
    agent.begin("echo", "extra.test", 443, "x" * 20_000, "tls")
    assert agent.exit() == 123
    assert far.extra.received <= 5000


def test_a_steady_agent_raises_no_alert_and_a_drifting_one_does(lab, webhook, contract):
    def run(*hosts):
        script = 'for host in db.test "$@"; do getent hosts "$host"; done; true'
        lab.egress("run", *contract, "--", "sh", "-c", script, "-", *hosts, check=True)

    lab.start_daemon()
    for _ in range(5):
        run("telemetry.test", "updates.test")
    assert lab.events(event="alert") == []
    lab.stop_daemon()

    run(*(f"drop-{n}.test" for n in range(20)))

    wait_for(lambda: len(payloads(webhook, event="alert")) == 2, "both alerts")
    assert {alert["kind"] for alert in payloads(webhook)} == {"denial-rate", "new-denied-destinations"}
