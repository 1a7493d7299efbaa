import asyncio
import socket

import uvloop

from ebpf_egress.ipc.channel import Channel


def test_the_last_messages_and_the_end_are_seen_when_the_other_side_dies_with_mail_unread():
    async def listen():
        ours, theirs = socket.socketpair()
        heard, closed = [], asyncio.Event()
        Channel(ours, heard.append, closed.set).send(["unread"])
        theirs.sendall(b'["last"]\n')
        theirs.close()
        await asyncio.wait_for(closed.wait(), 20)
        return heard

    assert uvloop.run(listen()) == [["last"]]
