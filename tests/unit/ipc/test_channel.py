import asyncio
import socket

import msgspec
import pytest
import uvloop

from ebpf_egress.ipc.channel import Channel
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import (
    CallDone,
    HostAddresses,
    LocateAnswer,
    MessageFromWorker,
    MessageToWorker,
    NarrowAnswer,
    NarrowQuestion,
    OriginalDestination,
    ServeConnection,
)

DECODE = msgspec.json.Decoder(MessageFromWorker | MessageToWorker).decode


def test_the_last_messages_and_the_end_are_seen_when_the_other_side_dies_with_a_message_unread():
    async def listen():
        ours, theirs = socket.socketpair()
        heard, closed = [], asyncio.Event()
        Channel(ours, DECODE, heard.append, closed.set).send(CallDone(1))
        theirs.sendall(msgspec.json.encode(CallDone(2)) + b"\n")
        theirs.close()
        await asyncio.wait_for(closed.wait(), 20)
        return heard

    assert uvloop.run(listen()) == [CallDone(2)]


def deliver(message, attached=None):
    """Send one message through a pair of channels, and return what arrives with its socket."""

    async def send():
        ours, theirs = socket.socketpair()
        arrived = asyncio.Queue()
        sender = Channel(ours, DECODE, None, lambda: None)
        receiver = Channel(
            theirs, DECODE, lambda m: arrived.put_nowait((m, receiver.take_socket())), lambda: None
        )
        try:
            sender.send(message, attached)
            return await asyncio.wait_for(arrived.get(), 20)
        finally:
            sender.close()
            receiver.close()

    return uvloop.run(send())


@pytest.mark.parametrize(
    "message",
    [
        LocateAnswer(1, HostAddresses(Reason.ALLOWED, 7, ("192.0.2.1", "192.0.2.2"), ("192.0.2.2",), 1.5)),
        NarrowQuestion(1, 2, ["a line\nand another", "é"]),
        NarrowAnswer(1, "longer than a socket's buffer" * 100_000),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(message):
    assert deliver(message) == (message, None)


def test_a_lone_surrogate_is_spelled_out():
    sent = NarrowQuestion(1, 2, ["a\udc80é", "\\\ud800"])
    assert deliver(sent)[0] == NarrowQuestion(1, 2, ["a\\udc80é", "\\\\ud800"])


def test_an_attached_socket_changes_hands():
    near, far = socket.socketpair()
    _, received = deliver(ServeConnection(1, OriginalDestination("192.0.2.1", 443)), far)
    with near, received:
        assert far.fileno() == -1
        received.sendall(b"x")
        assert near.recv(1) == b"x"
