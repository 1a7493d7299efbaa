"""Opens the sockets that the kernel steers a sandbox to, or takes over those of the last daemon."""

import contextlib
import errno
import ipaddress
import os
import socket

from ebpf_egress.ipc import fd_store
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.links.steering import Steering
from ebpf_egress.kernel.tables import SandboxEntry
from ebpf_egress.node.fd_store import FdStore

BACKLOG = 1024
# Linux sizes a send buffer by the peer's MSS. With ours at 64 KiB, a guest's would hide a slow link from it.
GUEST_MSS = 1400
IP_FREEBIND, IPV6_FREEBIND = 15, 78
STEERING = b"steering"


def open_listeners(namespace: int | None, hosts: tuple[str, str], entry: SandboxEntry) -> list[socket.socket]:
    """Listen for datagrams and connections at the IPv4 and the IPv6 host, on the entry's ports if free."""
    listeners = []
    with contextlib.ExitStack() as on_failure, namespaces.entered(namespace):
        for host, datagram_port, stream_port in zip(
            hosts, entry.datagram_ports, entry.stream_ports, strict=True
        ):
            try:
                listeners.append(on_failure.enter_context(listen(host, socket.SOCK_DGRAM, datagram_port)))
                listeners.append(on_failure.enter_context(listen(host, socket.SOCK_STREAM, stream_port)))
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT:  # Otherwise the kernel has no IPv6.
                    raise
        on_failure.pop_all()
    return listeners


def with_ports(entry: SandboxEntry, listeners: list[socket.socket]) -> SandboxEntry:
    """Return the entry that steers a sandbox to these listeners."""
    ports = {(listener.type, listener.family): listener.getsockname()[1] for listener in listeners}

    def of(kind: socket.SocketKind) -> tuple[int, int]:
        return ports.get((kind, socket.AF_INET), 0), ports.get((kind, socket.AF_INET6), 0)

    return entry._replace(datagram_ports=of(socket.SOCK_DGRAM), stream_ports=of(socket.SOCK_STREAM))


def store_listeners(
    store: FdStore, sandbox: int, namespace: int | None, listeners: list[socket.socket]
) -> None:
    store.put(_key(sandbox), _identity(namespace), [listener.fileno() for listener in listeners])


def drop_listeners(store: FdStore, sandbox: int) -> None:
    store.drop(_key(sandbox))


def claim_listeners(store: FdStore, sandbox: int, namespace: int | None) -> list[socket.socket]:
    """Return the listeners that the last daemon had for a sandbox, if they are in this namespace."""
    entry = store.claim(_key(sandbox))
    if entry is None or entry[0] != _identity(namespace):
        fd_store.close_entry(entry)
        return []
    listeners = [socket.socket(fileno=descriptor) for descriptor in entry[1]]
    for listener in listeners:
        listener.setblocking(False)
    return listeners


def store_steering(store: FdStore, steering: Steering) -> None:
    store.put(STEERING, b"%d" % steering.link, [steering.namespace])


def claim_steering(store: FdStore) -> Steering | None:
    entry = store.claim(STEERING)
    return Steering(namespace=entry[1][0], link=int(entry[0])) if entry else None


def listen(host: str, kind: socket.SocketKind, port: int) -> socket.socket:
    """Take `port` again if it is free, so that sockets which were steered to it before a restart carry on."""
    ipv6 = ":" in host
    listener = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, kind | socket.SOCK_NONBLOCK)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(listener)
        # A new container's loopback device may not be up yet.
        listener.setsockopt(
            *((socket.IPPROTO_IPV6, IPV6_FREEBIND) if ipv6 else (socket.IPPROTO_IP, IP_FREEBIND)), 1
        )
        if kind == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if not ipaddress.ip_address(host).is_loopback:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, GUEST_MSS)
        try:
            listener.bind((host, port))
        except OSError:
            listener.bind((host, 0))
        if kind == socket.SOCK_STREAM:
            listener.listen(BACKLOG)
        on_failure.pop_all()
    return listener


def _key(sandbox: int) -> bytes:
    return b"%b%d" % (fd_store.SANDBOX, sandbox)


def _identity(namespace: int | None) -> bytes:
    return b"%d" % os.stat(namespaces.OWN if namespace is None else namespace).st_ino
