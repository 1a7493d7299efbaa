"""This impairs the link between the lab's node and its world, for IPv4 and IPv6 alike.

    with impaired(lab, rtt=0.1, loss=0.01):
        lab.egress("run", ...)

Each end's `eth0` keeps its addresses, routes and witnesses. What it would send is redirected to a tap device,
and `relay.py` passes that to the other end's tap, from where it enters the other `eth0`.
"""

import contextlib
import fcntl
import json
import os
import struct
import sys
from collections.abc import Iterator

from ebpf_egress.lab import relay
from ebpf_egress.lab.host import Host
from ebpf_egress.lab.node import Lab

LINK, TAP = "eth0", "impaired"
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
LEAST_IPV6_MTU = 1280
TAP_QUEUE_FRAMES = 30_000  # Frames wait here until the relay reads them, so its speed causes no loss.


@contextlib.contextmanager
def impaired(
    lab: Lab,
    *,
    rtt: float = 0,
    loss: float = 0,
    reorder: float = 0,
    rate: float = 0,
    queue: int = 256 * 1024,
    mtu: int = 1500,
    seed: int = 0,
) -> Iterator[None]:
    """Impair the link until the block ends. `relay.Impairment` gives the meaning of each figure.

    Guests keep their own MTU, so with a smaller `mtu` they depend on path MTU discovery.
    """
    if mtu < LEAST_IPV6_MTU:
        raise ValueError(f"an MTU under {LEAST_IPV6_MTU} would take away the link's IPv6 addresses")
    impairment = relay.Impairment(rtt, loss, reorder, rate, queue, seed)
    with contextlib.ExitStack() as undo:
        taps = [undo.enter_context(_tap(host, mtu)) for host in (lab, lab.world)]
        script = (sys.executable, "-I", "-S", relay.__file__)
        process = lab.popen(*script, *taps, json.dumps(impairment), pass_fds=taps)
        undo.callback(process.communicate)
        assert process.stdout and process.stderr
        if process.stdout.readline() != "ready\n":
            raise RuntimeError(f"the relay did not start: {process.stderr.read()}")
        for host in (lab, lab.world):
            undo.enter_context(_redirected(host, TAP, "ingress", LINK))
        for host in (lab, lab.world):
            undo.enter_context(_redirected(host, LINK, "egress", TAP))
        yield
        if process.poll() is not None:
            raise RuntimeError(f"the relay exited {process.returncode}: {process.stderr.read()}")


@contextlib.contextmanager
def _tap(host: Host, mtu: int) -> Iterator[int]:
    """Make a tap with the link's MAC, and give both this MTU. The tap goes when its descriptor closes."""
    with host.entered():
        tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    with open(tap, "rb", buffering=0):
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", TAP.encode(), IFF_TAP | IFF_NO_PI))
        host.sysctl(f"net.ipv6.conf.{TAP}.disable_ipv6", 1)
        with host.netlink() as ip:
            link = ip.link("get", ifname=LINK)[0]
            like_link = {"address": link.get("IFLA_ADDRESS"), "mtu": mtu}
            ip.link("set", ifname=TAP, txqlen=TAP_QUEUE_FRAMES, state="up", **like_link)
            ip.link("set", ifname=LINK, mtu=mtu)
        try:
            yield tap
        finally:
            with host.netlink() as ip:
                ip.link("set", ifname=LINK, mtu=link.get("IFLA_MTU"))


@contextlib.contextmanager
def _redirected(host: Host, source: str, direction: str, target: str) -> Iterator[None]:
    """Make every frame that enters or leaves one device enter or leave another instead."""
    commands = f"""qdisc add dev {source} clsact
        filter add dev {source} {direction} u32 match u32 0 0 action mirred {direction} redirect dev {target}
    """
    host.run("tc", "-batch", "-", input=commands.strip(), check=True)
    try:
        yield
    finally:
        host.run("tc", "qdisc", "del", "dev", source, "clsact", check=True)
