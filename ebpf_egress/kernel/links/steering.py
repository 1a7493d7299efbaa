"""This makes the namespace that holds the listeners of interface runs, and the veth that leads to it.

Only the daemon and its descriptor store hold it. Once they have gone, steered packets are refused.
"""

import ctypes
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.netlink import netlink

# These are as in bpf/tc/steering.h.
HOSTS = ("192.0.0.8", "fd00::8")
LISTENER_MAC = "02:00:00:00:00:08"

MTU = 65535  # Whatever a guest's link carries must fit.
IFF_UP, IFF_NOARP = 0x1, 0x80
IFA_F_NODAD = 2
INNER_INDEX = 0x7000_0000  # With the same index at both ends, the kernel is slow to notice the carrier.


class Steering(NamedTuple):
    namespace: int
    link: int  # This is the index of the node's end.


def create() -> Steering:
    """Make the namespace and the veth. Call this in a thread of its own."""
    with ThreadPoolExecutor(1) as spare:
        namespace = spare.submit(_new_namespace).result()
    name = f"egress{secrets.token_hex(4)}"
    try:
        with netlink() as route:
            inner = {"ifname": "node", "net_ns_fd": namespace, "address": LISTENER_MAC, "mtu": MTU}
            route.link("add", ifname=name, kind="veth", mtu=MTU, index=0, peer=inner | {"index": INNER_INDEX})
            link = socket.if_nametoindex(name)
            route.link("set", index=link, flags=IFF_UP | IFF_NOARP, change=IFF_UP | IFF_NOARP)
        with netlink(namespace) as route:
            index = route.link_lookup(ifname="node")[0]
            route.link("set", index=1, state="up")
            route.link("set", index=index, flags=IFF_UP | IFF_NOARP, change=IFF_UP | IFF_NOARP)
            route.addr("add", index=index, address=HOSTS[0], prefixlen=32)
            route.route("add", dst="0.0.0.0/0", oif=index, scope="link")
            if os.path.exists("/proc/sys/net/ipv6") and _has_ipv6():
                route.addr("add", index=index, address=HOSTS[1], prefixlen=64, flags=IFA_F_NODAD)
    except BaseException:
        os.close(namespace)
        raise
    return Steering(namespace, link)


def _has_ipv6() -> bool:
    """Say whether the veth has IPv6, in the namespace that this thread is in."""
    with open("/proc/sys/net/ipv6/conf/node/disable_ipv6") as switch:
        return switch.read().strip() == "0"


def _new_namespace() -> int:
    """Make and open a network namespace. This leaves the calling thread inside it."""
    if ctypes.CDLL(None, use_errno=True).unshare(namespaces.CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.open(namespaces.OWN, os.O_RDONLY)
