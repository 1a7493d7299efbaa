"""This makes the lab's links. All its addresses are documentation addresses, but for one private host."""

import itertools

from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD

from ebpf_egress.lab.host import Host, LabResources, wait_for

GATEWAY, GATEWAY6 = "198.51.100.1", "2001:db8:f000::1"
NODE, NODE6 = "198.51.100.2", "2001:db8:f000::2"
NODE_SIDE = ("198.51.100.0/24", "2001:db8:f000::/36")
PRIVATE = "10.20.0.5"
WORLD = ("203.0.113.0/24", "192.0.2.0/24", f"{PRIVATE}/32", "2001:db8::/48")
BRIDGE, BRIDGE_ADDRESS, BRIDGE_ADDRESS6 = "br0", "198.51.100.129", "2001:db8:f100::1"
GUEST_SLOTS = range(1, 32)

# These interface indexes are far above the kernel's own, because with the same index at both ends of a veth
# the kernel takes up to a second to notice the carrier. Like the kernel's, they are never used twice.
_indexes = itertools.count(100_000)


def join(near: Host, near_name: str, far: Host, far_name: str) -> None:
    """Make a veth pair, and wait until it carries packets."""
    with near.netlink() as ip:
        index = next(_indexes)
        peer = {"ifname": far_name, "net_ns_fd": far.netns_fd}
        ip.link("add", ifname=near_name, index=index, kind="veth", peer=peer)
        ip.link("set", index=index, state="up")
    with far.netlink() as ip:
        ip.link("set", ifname=far_name, state="up")
    _await_carrier(near, near_name)
    _await_carrier(far, far_name)


def configure(host: Host, name: str, addresses: list[str], routes: dict[str, str] | None = None) -> None:
    """Give a link its addresses (with prefix lengths) and routes (network to gateway)."""
    with host.netlink() as ip:
        index = ip.link("get", ifname=name)[0]["index"]
        for address in addresses:
            bare, length = address.split("/")
            # Without the flag, an IPv6 address cannot be used until a kernel worker has run.
            ip.addr("add", index=index, address=bare, prefixlen=int(length), flags=IFA_F_NODAD)
        for network, gateway in (routes or {}).items():
            ip.route("add", dst=network, gateway=gateway, oif=index)


def default_routes(gateway: str, gateway6: str | None) -> dict[str, str]:
    return {"0.0.0.0/0": gateway} | ({"::/0": gateway6} if gateway6 else {})


def _await_carrier(host: Host, name: str) -> None:
    with host.netlink() as ip:
        wait_for(lambda: ip.link("get", ifname=name)[0].get("IFLA_OPERSTATE") == "UP", f"carrier on {name}")


class Guest(Host):
    """A guest is a network namespace behind a veth of the node, as a container or microVM is.

    `interface` is the node's end and `eth0` the guest's. It has `address` and `gateway`, and on a lab with
    IPv6 `address6` and `gateway6`.
    """

    def __init__(self, site: LabResources, node: Host, slot: int, *, bridged: bool, ipv6: bool) -> None:
        super().__init__(site)
        self._node = node
        self.interface = f"guest{slot}"
        if bridged:
            self.gateway, self.address, length = BRIDGE_ADDRESS, f"198.51.100.{129 + slot}", 25
            self.gateway6, self.address6 = BRIDGE_ADDRESS6, f"2001:db8:f100::{slot + 1:x}"
        else:
            self.gateway, self.address = (f"198.51.100.{4 * slot + end}" for end in (1, 2))
            self.gateway6, self.address6 = (f"2001:db8:{0xF000 + slot:x}::{end}" for end in (1, 2))
            length = 30
        families = 2 if ipv6 else 1
        join(node, self.interface, self, "eth0")
        if bridged:
            self._join_bridge(families)
        else:
            configure(node, self.interface, [f"{self.gateway}/30", f"{self.gateway6}/64"][:families])
        own = [f"{self.address}/{length}", f"{self.address6}/64"][:families]
        configure(self, "eth0", own, default_routes(self.gateway, self.gateway6 if ipv6 else None))

    def _join_bridge(self, families: int) -> None:
        with self._node.netlink() as ip:
            if not ip.link_lookup(ifname=BRIDGE):
                # Without a fixed MAC, the bridge would take on that of each lower-numbered port.
                ip.link("add", ifname=BRIDGE, kind="bridge", address="02:00:00:00:00:01", state="up")
                configure(self._node, BRIDGE, [f"{BRIDGE_ADDRESS}/25", f"{BRIDGE_ADDRESS6}/64"][:families])
            ip.link("set", ifname=self.interface, master=ip.link_lookup(ifname=BRIDGE)[0])
        _await_carrier(self._node, BRIDGE)

    @property
    def closed(self) -> bool:
        return self.netns_fd < 0

    def close(self) -> None:
        """Delete the veth and let go of the namespace, as when a sandbox disappears."""
        if not self.closed:
            with self._node.netlink() as ip:
                for index in ip.link_lookup(ifname=self.interface):
                    ip.link("del", index=index)
            self._release()
