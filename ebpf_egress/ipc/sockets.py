"""Ends a TCP connection with a reset, or in order."""

import socket
import struct


def reset_on_close(sock: socket.socket) -> None:
    """Make closing the socket discard its unsent data and send RST instead of FIN."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def finish_on_close(sock: socket.socket) -> None:
    """Undo `reset_on_close`, so that closing the socket delivers its unsent data and then FIN."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))


def finish(sock: socket.socket) -> None:
    """Close the socket in order, even if it was set to reset."""
    finish_on_close(sock)
    sock.close()


def reset(sock: socket.socket) -> None:
    """Close the socket with RST, so that the peer cannot take the end for an orderly one."""
    reset_on_close(sock)
    sock.close()
