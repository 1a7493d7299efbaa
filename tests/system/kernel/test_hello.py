"""The kernel's ClientHello reader agrees with the broker's, however a hello is made, cut or spoilt."""

from collections import Counter
from itertools import pairwise
from random import Random

import pytest

from ebpf_egress.broker.downstream.client_hello import RECORD_BYTES, HelloState, read_hello
from ebpf_egress.lab import Lab
from tests.support.client_hellos import extension, message, openssl_hello, records, server_name, vector
from tests.support.internals import broker_limits
from tests.support.sandboxes import InCgroup

CASES = 400
LONGEST = ".".join(["n" * 63] * 3 + ["n" * 56, "test"])
LISTED = ["a.test", "b.a.test", LONGEST]
OTHERS = [
    "c.test",
    "a.tes",
    "a.test.test",
    "a.test..",
    ".",
    "a.test\0",
    "\xe4.test",
    f"{LONGEST}n",
    "n" * 300,
]
# Whatever a spoilt length promises, the stream ends with enough to settle it.
TRAILER = bytes(RECORD_BYTES + 5)


@pytest.fixture(scope="module")
def judge():
    """Give a function that sends streams down a tunnel, and says of each whether it was let through.

    A stream is a list of writes together with an MSS.
    """
    with Lab() as lab:
        lab.start_daemon()
        origin = lab.world.tcp(LISTED[0], 443)
        for name in [*LISTED, "c.test"]:
            lab.world.place(name, origin.address)
        agent = InCgroup(lab)

        def send(streams):
            origin.connections.clear()
            passed = [agent.reaches(origin.address, 443, writes, mss=mss) for writes, mss in streams]
            heard = [read_hello(bytes(connection.data)) for connection in origin.connections]
            assert {hello.name for hello in heard if hello.state is HelloState.PARSED} <= set(LISTED)
            return passed

        with agent.under(allow=LISTED):
            assert [agent.resolve(name) for name in LISTED] == [[origin.address]] * len(LISTED)
            yield send


def brokers_verdict(stream):
    hello = read_hello(stream)
    assert hello.state is not HelloState.INCOMPLETE
    if hello.state is HelloState.INVALID:
        return "invalid"
    return "listed" if hello.name in LISTED else "unlisted"


def some_handshake(random):
    name = random.choice(LISTED if random.random() < 0.75 else OTHERS)
    name = random.choice([name, name, name.upper(), f"{name}."]).encode("latin-1")
    sizes = random.choices([0, 1, 2, 30, 200, 1216], k=random.randint(0, 5))
    extensions = [extension(random.choice([1, 21, 51, 256, 0xFE0D]), random.randbytes(n)) for n in sizes]
    named = random.choices(
        [[server_name(name)], [], [server_name(name)] * 2, [server_name(name, name)]], [20, 1, 1, 1]
    )
    extensions += named[0]
    random.shuffle(extensions)
    body = b"\x03\x03" + random.randbytes(32) + vector(random.randbytes(random.choice([0, 32])), 1)
    body += vector(random.randbytes(random.choice([2, 62])), 2) + vector(b"\0", 1)
    return b"\x01" + vector(body + vector(b"".join(extensions), 2), 3)


def spoilt(random, data):
    """Small numbers are mostly lengths and types, so the change is most often to one of those."""
    small = [at for at, byte in enumerate(data) if byte < 4]
    at = min(random.choice(small) + random.randint(0, 1), len(data) - 1)
    byte = data[at]
    changes = [[], [byte, 0], [0], [(byte + 1) % 256], [(byte - 1) % 256], [random.randrange(256)]]
    return data[:at] + bytes(random.choice(changes)) + data[at + 1 :]


def cut(random, data, most):
    cuts = sorted(random.sample(range(1, len(data)), random.randint(0, min(most, len(data) - 1))))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def some_stream(random, spoil):
    handshake = some_handshake(random)
    if spoil == "message":
        handshake = spoilt(random, handshake)
    if random.random() < 0.1:
        stream = records(handshake, random.randint(1, 3))
    else:
        stream = b"".join(records(part) for part in cut(random, handshake, 4))
    if spoil == "records":
        stream = spoilt(random, stream)
    # The kernel holds back only the first two segments, so with small ones it reads a hello in parts.
    return [*cut(random, stream, 6), TRAILER], random.choice([0, 88, 88, 536, 1220])


@pytest.mark.parametrize("spoil", ["nothing", "message", "records"])
def test_seeded_hellos(judge, spoil):
    streams = [some_stream(Random(f"{spoil} {seed}"), spoil) for seed in range(CASES)]
    verdicts = [brokers_verdict(b"".join(writes)) for writes, _ in streams]
    passed = judge(streams)
    assert [seed for seed in range(CASES) if passed[seed] != (verdicts[seed] == "listed")] == []
    assert min(Counter(verdicts)[verdict] for verdict in ("listed", "unlisted", "invalid")) >= 10


@pytest.mark.parametrize(("name", "passes"), [("b.a.test", True), ("c.test", False)])
def test_a_real_hello_cut_at_every_byte(judge, name, passes):
    """Each cut is made once between two writes, and once between two records."""
    hello = openssl_hello(name)
    handshake = hello[5:]
    cuts = range(1, hello.index(name.encode()) + len(name) + 8)
    streams = [([hello[:at], hello[at:]], 88) for at in cuts]
    streams += [([records(handshake[:at]) + records(handshake[at:])], 0) for at in cuts]
    assert judge(streams) == [passes] * len(streams)


@pytest.mark.parametrize("record", [1, RECORD_BYTES])
def test_both_take_a_hello_up_to_the_same_size(judge, record):
    name = server_name(b"a.test")
    room = broker_limits.HELLO_BYTES - len(message(extension(21, b""), name))
    streams = [records(message(extension(21, bytes(room + over)), name), record) for over in (0, 1)]
    assert [brokers_verdict(stream) for stream in streams] == ["listed", "invalid"]
    assert judge([([stream], 0) for stream in streams]) == [True, False]
