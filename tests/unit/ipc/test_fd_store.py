import fcntl
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebpf_egress.ipc import fd_store


@pytest.fixture
def lock(tmp_path):
    with open(tmp_path / "lock", "w") as file:
        yield file


@pytest.fixture
def outlive(lock, tmp_path):
    """Give a function that serves as the store of a daemon which sent these messages and exited."""

    def serve(*messages):
        daemon, link = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with link, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(tmp_path / "s"))
            with daemon:
                for message in messages:
                    daemon.send(message)
            with ThreadPoolExecutor(1) as thread:
                thread.submit(fd_store.FdStoreProcess(link, listener, lock.name).serve).result(20)

    return serve


def test_it_exits_with_its_daemon_if_no_sandbox_is_left(outlive):
    outlive(b"sandbox 1\n", b"steering\n7", b"sandbox 1")


def test_it_exits_when_a_daemon_that_did_not_call_holds_the_lock(outlive, lock, monkeypatch):
    monkeypatch.setattr(fd_store, "REPLY_SECONDS", 0)
    fcntl.flock(lock, fcntl.LOCK_EX)
    outlive(b"sandbox 1\n")


def test_it_tries_to_start_a_daemon_until_its_time_is_up(outlive, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(fd_store, "HOLD_SECONDS", 1)
    monkeypatch.setattr(fd_store, "RESTART_SECONDS", 3600)
    monkeypatch.setattr(os, "posix_spawn", lambda path, words, env: started.append(words))
    outlive(b"sandbox 1\n", b"restart\n%b\0-V" % os.fsencode(sys.executable))
    assert started == [[os.fsencode(sys.executable), b"-V"]]


def test_an_entry_that_is_replaced_or_dropped_is_closed():
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    entries, readers = {}, []
    with sender, receiver:
        for value in (b"old", b"new\nline"):
            reader, writer = os.pipe2(os.O_NONBLOCK)
            readers.append(reader)
            fd_store.send_entry(sender, b"key", (value, [writer]))
            os.close(writer)
            assert fd_store.receive_entry(receiver, entries) == b"key"
        assert (entries[b"key"][0], os.read(readers[0], 1)) == (b"new\nline", b"")
        with pytest.raises(BlockingIOError):
            os.read(readers[1], 1)
        sender.send(b"key")
        fd_store.receive_entry(receiver, entries)
    assert (entries, os.read(readers[1], 1)) == ({}, b"")
    fd_store.close_entry((b"", readers))
