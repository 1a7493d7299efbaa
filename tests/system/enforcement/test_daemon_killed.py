"""The kernel needs no daemon to say no.

An attached sandbox has no process of ours but the daemon, so killing that is killing all our user space.
"""

import time

import pytest

from ebpf_egress.lab import wait_for
from tests.support.agent import Refused
from tests.support.deadlines import before_deadline, let_pass


def test_denials_hold(sandbox, world):
    db = world.tcp("db.test", 5432)
    unlisted = [world.tcp(None, 5432, address="203.0.113.7"), world.tcp("db.test", 22)]
    world.place("portal.test")
    box = sandbox("--allow", "tcp://db.test:5432")
    flow = box.connect("db.test", 5432)
    box.lab.kill_daemon()
    witness = world.witness()
    for origin in unlisted:
        with pytest.raises(Refused):
            box.echo(origin.address, origin.port)
    assert box.command("dig", "+tries=1", "+time=1", "portal.test")[0] == 9
    box.attempt("ping", db.address)
    assert witness.packets() == []
    assert box.exchange(flow) == box.echo(db.address, 5432) == "ok"
    assert witness.packets(db.address)


def test_the_server_name_check_holds(sandbox, world):
    cdn = world.tcp("listed.test", 443)
    box = sandbox("--allow", "listed.test")
    box.resolve("listed.test")
    box.lab.kill_daemon()
    witness = world.witness()
    curl = ("curl", "-sS", "--resolve", f"other.test:443:{cdn.address}", "https://other.test/")
    # With no daemon to reset it, the refused flow stalls, so curl has to give up by itself.
    assert box.command(*curl, "--max-time", "2")[0] != 0
    assert witness.payload() == b""
    box.unenforced().command(*curl)
    assert b"other.test" in witness.payload()


def test_the_byte_limit_holds(sandbox, world):
    origin = world.sink("sink.test", 9000)
    box = sandbox("--allow", "tcp://sink.test:9000", "--max-bytes", "1MiB")
    flow = box.connect("sink.test", 9000)
    box.lab.kill_daemon()

    def closed():
        box.push(flow, 8 << 20)
        try:
            box.connect(origin.address, 9000)
        except Refused:
            return True
        return False

    wait_for(closed, "the kernel to end the run")
    wait_for(lambda: origin.received > 1 << 19, "what was within the budget")
    box.lab.start_daemon()
    ending = box.ending()
    assert ending["state"] == "budget_exhausted"
    assert origin.received <= ending["budget"]["bytes_out"]["used"] <= 1 << 20


def test_the_deadline_holds(sandbox, lab, world):
    def prepare(seconds):
        if not lab.daemon_pid():
            lab.start_daemon()
        origin = world.tcp(None, 5432)
        box = sandbox("--allow", f"tcp://{origin.address}:5432", "--window", seconds)
        over = time.monotonic() + seconds
        flow = box.connect(origin.address, 5432)
        lab.kill_daemon()
        assert box.exchange(flow) == "ok"
        return origin, box, flow, over

    origin, box, flow, over = before_deadline(prepare)
    let_pass(over)
    witness = world.witness()
    box.attempt("send", flow, bytes(100))
    with pytest.raises(Refused):
        box.connect(origin.address, 5432)
    assert (witness.payload(), origin.received) == (b"", 5)
    assert lab.daemon_pid() is None
