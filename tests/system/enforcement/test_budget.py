"""A run gets no byte, destination or second past its budget, and its end is final."""

import math
import time

import pytest

from tests.support.agent import Refused
from tests.support.deadlines import before_deadline, let_pass

MIB = 1 << 20


def assert_exhausted(box, reason):
    ending = box.ending()
    assert (ending["state"], ending["reason"]) == ("budget_exhausted", reason)
    assert box.exit_status() == 123
    assert len(box.events(event="run_ended")) == 1


def test_sixteen_uploads_at_once_stay_within_the_byte_limit(sandbox, world):
    origins = [world.sink(f"{n}.sink.test", 9000) for n in range(4)]
    box, witness = sandbox("--allow", "tcp://*.sink.test:9000", "--max-bytes", "4MiB"), world.witness()
    endings = box.upload_at_once([(f"{n % 4}.sink.test", 9000) for n in range(16)], 8 * MIB)
    assert endings == ["stopped"] * 16
    assert_exhausted(box, "bytes_out")
    assert len(witness.payload(port=9000)) > 3 * MIB
    assert sum(origin.received for origin in origins) <= box.used("bytes_out") <= 4 * MIB
    assert max(len(packet.payload) for packet in witness.packets()) > 1500, "segmentation offload was off"


def test_the_last_byte_of_the_budget_leaves_and_the_next_does_not(sandbox, world):
    origin = world.tcp(None, 9000, address="203.0.113.9")
    box = sandbox("--allow", "tcp://203.0.113.9:9000", "--max-bytes", "5000")
    flow, idle = box.connect(origin.address, 9000), box.connect(origin.address, 9000)
    assert box.exchange(flow, "x" * 5000) == "ok"
    assert (box.status()["state"], box.used("bytes_out")) == ("active", 5000)
    with pytest.raises(Refused):
        box.exchange(flow, "y")
    with pytest.raises(Refused):
        box.await_end(idle)
    witness = world.witness()
    with pytest.raises(Refused):
        box.connect(origin.address, 9000)
    assert witness.payload() == b""
    assert (origin.received, len(origin.connections)) == (5000, 2)
    assert_exhausted(box, "bytes_out")


def test_datagrams_are_debited_and_an_empty_one_is_not_free(sandbox, world):
    origin = world.udp(None, 8125, address="203.0.113.9")
    box = sandbox("--allow", "udp://203.0.113.9:8125", "--max-bytes", "1001")
    box.datagram(origin.address, 8125, "x" * 1000)
    box.datagram(origin.address, 8125, "")
    assert box.used("bytes_out") == 1001
    box.attempt("send_datagram", origin.address, 8125, "")
    assert_exhausted(box, "bytes_out")
    assert len(origin.datagrams) == 2


def test_a_200_mb_download_fits_in_100_kb(sandbox, world):
    world.https("files.test")
    box = sandbox("--allow", "files.test", "--max-bytes", "100KB")
    curl = ("curl", "-sS", "-o", "/dev/null", "-w", "%{size_download}")
    assert box.command(*curl, "https://files.test/download/200000000") == [0, "200000000", ""]
    ending = box.finish()
    assert ending["state"] == "completed"
    assert 0 < ending["budget"]["bytes_out"]["used"] < 10_000


@pytest.mark.parametrize("scheme", ["tcp", "https"])
def test_the_destination_past_the_limit_gets_no_payload(sandbox, world, scheme):
    serve = world.tcp if scheme == "tcp" else world.tls
    *_, third = (serve(f"{name}.hosts.test", 443) for name in "abc")
    box, witness = sandbox("--allow", f"{scheme}://*.hosts.test:443", "--max-destinations=2"), world.witness()

    def echo(name):
        return box.echo(name, 443, server_name=name if scheme == "https" else None)

    assert [echo(f"{name}.hosts.test") for name in "abab"] == ["ok"] * 4
    assert box.status()["state"] == "active"
    with pytest.raises(Refused):
        echo("c.hosts.test")
    with pytest.raises(Refused):
        echo("a.hosts.test")
    assert_exhausted(box, "destinations")
    assert witness.payload(third.address) == b""


def test_all_addresses_of_a_name_are_one_destination(sandbox, world):
    addresses = ["203.0.113.8", "203.0.113.9", "2001:db8::8"]
    for address in addresses:
        world.tcp("db.test", 5432, address=address)
    box = sandbox("--allow", "tcp://db.test:5432", "--max-destinations", "1")
    assert box.resolve("db.test") == sorted(addresses)
    assert [box.echo(address, 5432) for address in addresses] == ["ok"] * 3
    assert box.used("destinations") == 1


def test_passing_a_rules_share_ends_the_run(sandbox, world, contract):
    small, large = world.tcp("small.test", 9000), world.tcp("large.test", 9000)
    box = sandbox(
        *contract(
            {"id": "small", "destination": "tcp://small.test:9000", "budget": {"bytes_out": 1000}},
            {"id": "large", "destination": "tcp://large.test:9000"},
        )
    )
    box.echo("large.test", 9000, "x" * 5000)
    box.echo("small.test", 9000, "x" * 600)
    with pytest.raises(Refused):
        box.echo("small.test", 9000, "x" * 600)
    with pytest.raises(Refused):
        box.echo(large.address, 9000)
    assert box.ending()["state"] == "budget_exhausted"
    assert (small.received, large.received) == (600, 5000)


def test_the_window_ends_the_run_and_resets_its_idle_flows(sandbox, world):
    def prepare(seconds):
        origin = world.tcp(None, 5432)
        box = sandbox("--allow", f"tcp://{origin.address}:5432", "--window", seconds)
        flow = box.connect(origin.address, 5432)
        assert box.exchange(flow) == "ok"
        return origin, box, flow, seconds

    origin, box, flow, seconds = before_deadline(prepare)
    with pytest.raises(Refused):
        box.await_end(flow, seconds)
    with pytest.raises(Refused):
        box.echo(origin.address, 5432)
    assert box.ending()["state"] == "expired"
    assert box.exit_status() == 124
    assert origin.received == 5


def test_an_expired_rule_stops_its_flows_and_leaves_the_others(sandbox, world, contract):
    world.tcp("lasting.test", 22)

    def prepare(seconds):
        name, expiry = f"brief{seconds}.test", math.ceil(time.time() + seconds)
        origin, stamp = world.tcp(name, 22), time.strftime("%FT%TZ", time.gmtime(expiry))
        box = sandbox(
            *contract(
                {"id": "brief", "destination": f"tcp://{name}:22", "expires_at": stamp},
                {"id": "lasting", "destination": "tcp://lasting.test:22"},
            )
        )
        flow, other = box.connect(name, 22), box.connect("lasting.test", 22)
        assert box.exchange(flow) == "ok"
        return name, origin, box, flow, other, expiry

    name, origin, box, flow, other, expiry = before_deadline(prepare)
    let_pass(expiry + 0.05, time.time)
    with pytest.raises(Refused):
        box.exchange(flow, "late")
    for host in (origin.address, name):
        with pytest.raises(Refused):
            box.echo(host, 22)
    box.denial(reason="rule-expired")
    assert origin.received == 5
    assert box.exchange(other, "hello") == "ok"


def test_two_runs_never_share_a_budget(sandbox, world):
    world.tcp("db.test", 5432)
    spender, saver = (sandbox("--allow", "tcp://db.test:5432", "--max-bytes", "1000") for _ in range(2))
    flow = saver.connect("db.test", 5432)
    before = saver.used("bytes_out")
    spender.echo("db.test", 5432, "x" * 900)
    with pytest.raises(Refused):
        spender.echo("db.test", 5432, "x" * 900)
    assert_exhausted(spender, "bytes_out")
    assert saver.exchange(flow, "x" * 900) == "ok"
    assert (saver.status()["state"], saver.used("bytes_out")) == ("active", before + 900)


def test_a_revoked_run_is_closed_at_once(sandbox, lab, world):
    origin = world.tcp("db.test", 5432)
    box = sandbox("--allow", "tcp://db.test:5432")
    flow = box.connect("db.test", 5432)
    lab.egress("revoke", box.id, check=True)
    with pytest.raises(Refused):
        box.exchange(flow)
    with pytest.raises(Refused):
        box.echo(origin.address, 5432)
    assert box.exit_status() == 122
    assert origin.received == 0
