"""An unprivileged process sends in unusual ways. Run it as: senders.py WAY HOST PORT COUNT.

Each sends COUNT bytes of `x`, and the exit message is the name of the error that stopped it, if any.
"""

import ctypes
import errno
import mmap
import os
import socket
import struct
import sys

IPPROTO_MPTCP, TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_NO_COOKIE = 262, 30, 34
SO_ZEROCOPY, MSG_ZEROCOPY, UDP_SEGMENT = 60, 0x4000000, 103
CLONE_NEWUSER = 0x10000000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def new_socket(peer, kind=socket.SOCK_STREAM, protocol=0):
    sock = socket.socket(socket.AF_INET6 if ":" in peer[0] else socket.AF_INET, kind, protocol)
    # The kernel's own time limits: with Python's, the socket would not block.
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 5, 0))
    return sock


def connected(peer, **options):
    sock = new_socket(peer, **options)
    sock.connect(peer)
    return sock


def finish(sock):
    """Wait until the far side has read everything."""
    sock.shutdown(socket.SHUT_WR)
    sock.recv(1)


def mptcp(peer, data):
    sock = connected(peer, protocol=IPPROTO_MPTCP)
    sock.sendall(data)
    finish(sock)


def fast_open(peer, data):
    sock = new_socket(peer)
    sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1)  # so that the very first SYN has data
    sock.sendall(data[sock.sendto(data, socket.MSG_FASTOPEN, peer) :])
    finish(sock)


def fast_open_connect(peer, data):
    sock = new_socket(peer)
    sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)
    sock.connect(peer)
    sock.sendall(data)
    finish(sock)


def zero_copy(peer, data):
    sock = connected(peer)
    sock.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    sock.sendall(data, MSG_ZEROCOPY)
    finish(sock)


def sendfile(peer, data):
    with open(os.memfd_create("data"), "w+b", buffering=0) as file:
        file.write(data)
        file.seek(0)
        sock = connected(peer)
        sock.sendfile(file)
        finish(sock)


def user_namespace(peer, data):
    checked(libc.unshare(CLONE_NEWUSER))
    sock = connected(peer)
    sock.sendall(data)
    finish(sock)


def udp_segments(peer, data):
    sock = new_socket(peer, socket.SOCK_DGRAM)
    sock.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, 1000)
    for start in range(0, len(data), 4000):
        sock.sendto(data[start : start + 4000], peer)


class Ring:
    """This minimal io_uring runs one operation at a time, each done by a kernel worker thread."""

    SOCKET, CONNECT, SEND_ZC = 45, 16, 47
    ASYNC, MORE = 1 << 4, 1 << 1

    def __init__(self):
        parameters = ctypes.create_string_buffer(120)
        self.descriptor = checked(libc.syscall(425, 1, parameters))
        fields = struct.unpack("30I", parameters)
        self.submitted_at, self.reaped_at, self.results_at = fields[11], fields[20], fields[25]
        self.rings = mmap.mmap(self.descriptor, 4096)
        self.entry = mmap.mmap(self.descriptor, 64, offset=0x10000000)
        self.submitted = self.reaped = 0

    def do(self, operation, descriptor, offset=0, buffer=None, length=0):
        address = ctypes.cast(buffer, ctypes.c_void_p).value or 0
        self.entry[:] = struct.pack(
            "BBHiQQI36x", operation, self.ASYNC, 0, descriptor, offset, address, length
        )
        self.submitted += 1
        struct.pack_into("I", self.rings, self.submitted_at, self.submitted)
        result, flags = self._reap(submit=1)
        if flags & self.MORE:
            self._reap(submit=0)
        if result < 0:
            raise OSError(-result, "")
        return result

    def _reap(self, submit):
        checked(libc.syscall(426, self.descriptor, submit, 1, 1, None, None))
        outcome = struct.unpack_from("8xiI", self.rings, self.results_at + self.reaped % 2 * 16)
        self.reaped += 1
        struct.pack_into("I", self.rings, self.reaped_at, self.reaped)
        return outcome


def io_uring(peer, data):
    ring = Ring()
    descriptor = ring.do(Ring.SOCKET, socket.AF_INET, socket.SOCK_STREAM)
    address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", peer[1], socket.inet_aton(peer[0]))
    ring.do(Ring.CONNECT, descriptor, len(address), address)
    while data:
        data = data[ring.do(Ring.SEND_ZC, descriptor, 0, data, len(data)) :]
    finish(socket.socket(fileno=descriptor))


def with_header(peer, data, level, option, value):
    """Try it on a datagram, on a SYN, and on a connection that is already open."""
    datagrams, fresh, established = new_socket(peer, socket.SOCK_DGRAM), new_socket(peer), connected(peer)
    fresh.setblocking(False)
    sends = (
        lambda: datagrams.sendto(data, peer),
        lambda: fresh.connect(peer),
        lambda: established.send(data),
    )
    for sock, send in zip((datagrams, fresh, established), sends, strict=True):
        try:
            sock.setsockopt(level, option, value)
            send()
        except OSError as error:
            print(errno.errorcode[error.errno])


def ip_option(peer, data):
    with_header(
        peer, data, socket.IPPROTO_IP, socket.IP_OPTIONS, b"\x07\x0b\x0csmuggled\0"
    )  # a full route record


def detour(address):
    """Return another address in the world. Each origin has its own, so late packets confuse no test."""
    return address.replace("203.0.113.", "192.0.2.").replace("::", "::77:")


def source_route(peer, data):
    hops = socket.inet_aton(detour(peer[0])) + socket.inet_aton(peer[0])
    with_header(peer, data, socket.IPPROTO_IP, socket.IP_OPTIONS, b"\x83\x0b\x04" + hops + b"\0")


def routing_header(peer, data):
    segments = b"".join(socket.inet_pton(socket.AF_INET6, hop) for hop in (peer[0], detour(peer[0])))
    with_header(
        peer, data, socket.IPPROTO_IPV6, socket.IPV6_RTHDR, bytes([0, 4, 4, 1, 1, 0, 0, 0]) + segments
    )


if __name__ == "__main__":
    way, host, port, count = sys.argv[1:]
    try:
        globals()[way]((socket.getaddrinfo(host, None)[0][4][0], int(port)), b"x" * int(count))
    except OSError as error:
        sys.exit(errno.errorcode.get(error.errno, str(error)))
