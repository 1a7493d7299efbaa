"""The sockets that the kernel steers a sandbox to."""

import contextlib
import socket

BACKLOG = 1024
IP_FREEBIND, IPV6_FREEBIND = 15, 78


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
        try:
            listener.bind((host, port))
        except OSError:
            listener.bind((host, 0))
        if kind == socket.SOCK_STREAM:
            listener.listen(BACKLOG)
        on_failure.pop_all()
    return listener
