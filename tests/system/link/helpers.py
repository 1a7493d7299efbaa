"""These helpers put a guest or container under a run. The test itself opens sockets in its namespace."""

import contextlib
import ctypes
import fcntl
import socket
import struct

import dnslib
import pytest

from ebpf_egress import client
from ebpf_egress.lab import wait_for
from ebpf_egress.lab.host import family_of
from ebpf_egress.lab.network import BRIDGE
from ebpf_egress.lab.world import DNS
from tests.system.link import frames

TIMEOUT = 30
SIOCETHTOOL, ETHTOOL_STXCSUM = 0x8946, 0x17
ECHO, ECHO6, PORT = "203.0.113.9", "2001:db8::9", 9000  # echoes TCP and UDP
UNLISTED, UNLISTED6 = "203.0.113.7", "2001:db8::7"
ECHOES = [f"{scheme}://{host}:{PORT}" for scheme in ("tcp", "udp") for host in (ECHO, f"[{ECHO6}]")]
# This runs the daemon as it would on a kernel that has no tcx.
BY_CLSACT = """
import runpy
from ebpf_egress.kernel.links import attachment
attachment.has_tcx = lambda: False
runpy.run_module("ebpf_egress", run_name="__main__")
"""


class Run:
    """This is a run on a link, which the test controls through the public client."""

    def __init__(self, lab, run_id):
        self.lab, self.id = lab, run_id

    @classmethod
    def on(cls, lab, interface, allow=ECHOES, **flags):
        return cls(
            lab, client.attach(interface=interface, allow=allow, config=str(lab.config), **flags)["id"]
        )

    @classmethod
    def on_container(cls, container, *flags):
        words = ["--container", container.reference, *(f"--allow={to}" for to in ECHOES), *flags]
        return cls(container.lab, container.lab.egress("attach", *words, check=True).stdout.strip())

    def call(self, operation, *arguments, **options):
        return getattr(client, operation)(self.id, *arguments, config=str(self.lab.config), **options)

    def status(self):
        return self.call("status")["runs"][0]

    @property
    def used(self):
        return self.status()["budget"]["bytes_out"]["used"]

    def denial(self, reason, **fields):
        return self.lab.wait_event(run_id=self.id, decision="deny", reason=reason, **fields)

    def ending(self):
        event = self.lab.wait_event(run_id=self.id, event="run_ended")
        return event["state"], event["reason"]


class Framer:
    """Calling this puts a guest's packets into frames for its gateway."""

    def __init__(self, lab, guest):
        self.mac = frames.mac_of(guest)
        with lab.netlink() as ip:
            bridged = ip.link("get", ifname=guest.interface)[0].get("IFLA_MASTER")
        self.gateway = frames.mac_of(lab, BRIDGE if bridged else guest.interface)

    def __call__(self, packet, to=None, mac=None):
        kind = frames.IPV6 if packet[0] >> 4 == 6 else frames.IPV4
        return frames.ethernet(mac or self.mac, to or self.gateway, kind, packet)


@contextlib.contextmanager
def checksums_in_software(host, interface):
    """Turn off a link's checksum offload, so that what it sends is summed and then verified."""

    def offload(on):
        command = (ctypes.c_uint32 * 2)(ETHTOOL_STXCSUM, on)
        with host.socket(kind=socket.SOCK_DGRAM) as sock:
            fcntl.ioctl(
                sock, SIOCETHTOOL, struct.pack("16sP16x", interface.encode(), ctypes.addressof(command))
            )

    offload(False)
    try:
        yield
    finally:
        offload(True)


def exchange(sock, data=b"hello"):
    sock.sendall(data)
    return sock.recv(len(data))


def echo(host, address=ECHO, port=PORT):
    with host.connect(address, port, TIMEOUT) as sock:
        return exchange(sock)


def datagram(host, address=ECHO, port=PORT, data=b"hello"):
    with host.socket(family_of(address), socket.SOCK_DGRAM) as sock:
        sock.settimeout(TIMEOUT)
        sock.connect((address, port))
        sock.send(data)
        return sock.recv(65535)


def resolve(host, name, server=DNS):
    answer = datagram(host, server, 53, dnslib.DNSRecord.question(name).pack())
    return [str(record.rdata) for record in dnslib.DNSRecord.parse(answer).rr]


def assert_refused(host, address=UNLISTED, port=PORT):
    with pytest.raises(ConnectionRefusedError):
        host.connect(address, port, TIMEOUT)


def assert_reset(sock):
    """Read what is on its way, up to the reset."""
    with pytest.raises(ConnectionResetError):
        while sock.recv(1 << 20):
            pass


def assert_far_end_reset(connection):
    wait_for(lambda: connection.closed, "the far end to let go")
    assert isinstance(connection.error, ConnectionError)
