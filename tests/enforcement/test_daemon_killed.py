"""The kernel needs no daemon to say no.

An attached sandbox has no process of ours but the daemon, so killing that is killing all our user space.
"""

import time

import pytest

from tests.enforcement.sandboxes import Refused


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
            box.say(origin.address, origin.port)
    assert box.command("dig", "+tries=1", "+time=1", "portal.test")[0] == 9
    box.attempt("ping", db.address)
    assert witness.packets() == []
    assert box.exchange(flow, "hello") == box.say(db.address, 5432) == "hello"
    assert witness.packets(db.address)


def test_the_server_name_check_holds(sandbox, world):
    cdn = world.tcp("listed.test", 443)
    box = sandbox("--allow", "listed.test")
    box.resolve("listed.test")
    box.lab.kill_daemon()
    witness = world.witness()
    # With nobody to reset it, the refused flow stalls.
    curl = ("curl", "-sS", "-m", "1", "--resolve", f"other.test:443:{cdn.address}", "https://other.test/")
    assert box.command(*curl)[0] != 0
    assert witness.payload() == b""
    box.unenforced().command(*curl)
    assert b"other.test" in witness.payload()


def test_the_byte_limit_holds(sandbox, world):
    origin = world.sink("sink.test", 9000)
    box = sandbox("--allow", "tcp://sink.test:9000", "--max-bytes", "1MiB")
    flow = box.connect("sink.test", 9000)
    box.lab.kill_daemon()
    assert not box.push(flow, 64 << 20)
    with pytest.raises(Refused):
        box.connect(origin.address, 9000)
    assert 1 << 19 < origin.received <= 1 << 20

    box.lab.start_daemon()
    assert box.ending()["state"] == "budget_exhausted"
    assert origin.received <= 1 << 20


def test_the_deadline_holds(sandbox, world):
    origin = world.tcp("db.test", 5432)
    box = sandbox("--allow", "tcp://db.test:5432", "--window", "4s")
    over = time.monotonic() + 4
    flow = box.connect("db.test", 5432)
    box.lab.kill_daemon()
    assert box.exchange(flow, "hello") == "hello"
    time.sleep(max(0, over - time.monotonic()))
    witness = world.witness()
    box.attempt("send", flow, 100)
    with pytest.raises(Refused):
        box.connect(origin.address, 5432)
    assert (witness.payload(), origin.received) == (b"", 5)
