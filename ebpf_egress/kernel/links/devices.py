"""These functions find a sandbox's links. Call them in a thread of their own: pyroute2 runs an event loop."""

import errno
import os
import socket
from typing import Any, NamedTuple

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import namespaces
from ebpf_egress.kernel.links.structs import MOST_GUEST_ADDRESSES
from ebpf_egress.kernel.netlink import dump, netlink

IFF_UP, IFF_LOOPBACK = 1, 8
ARPHRD_ETHER = 1
# Where their modules are loaded, the kernel puts one of each in every new namespace.
_FALLBACK_TUNNELS = ("ipip", "sit", "gre", "gretap", "erspan", "ip6tnl", "ip6gre", "vti", "vti6")


class Link(NamedTuple):
    """This is the node's side of a veth or tap. The kernel reuses a name, but not an index."""

    name: str
    index_: int

    def exists(self) -> bool:
        try:
            socket.if_indextoname(self.index_)
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENODEV)  # Asking takes a descriptor, and can fail.
        return True


def find(name: str) -> Link:
    try:
        index = socket.if_nametoindex(name)
    except (OSError, ValueError):
        raise CannotEnforce(f'there is no interface "{name}" on this node') from None
    with netlink() as route:
        device = route.get_links(index)[0]
    if _kind(device) not in ("veth", "tun") or device["ifi_type"] != ARPHRD_ETHER:
        raise CannotEnforce(f"{name} is not a veth or a tap; name the node's side of the sandbox's own link")
    return Link(name, index)


class Routing(NamedTuple):
    master: int  # This is the bridge or switch that the link is a port of, or 0.
    device: int  # The node routes to the guest by this. It is 0 if the node does not route to the guest.
    router: bytes | None  # This is the MAC of that device, if it is a bridge.


def route_to(link: Link) -> Routing:
    with netlink() as route:
        device = route.get_links(link.index_)[0]
    if device.get(("IFLA_XDP", "IFLA_XDP_ATTACHED")):
        raise OSError(errno.EBUSY, "it has an XDP program, which would run before ours")
    master = device.get("IFLA_MASTER")
    return route_through(master) if master else Routing(0, link.index_, None)


def route_through(master: int) -> Routing:
    with netlink() as route:
        bridge = route.get_links(master)[0]
        routes = bridge.get(("IFLA_AF_SPEC", "AF_INET"), {}).get("forwarding")
        if _kind(bridge) != "bridge" or not routes or not dump(route.get_addr, index=master, scope=0):
            return Routing(master, 0, None)
    return Routing(master, master, bytes.fromhex(bridge.get("IFLA_ADDRESS").replace(":", "")))


def take_down(link: Link) -> None:
    with netlink() as route:
        route.link("set", index=link.index_, state="down")


def peers_of(namespace: int, remedy: str = "use a bridge network") -> list[Link]:
    """Return the node's side of each link that leads out of a network namespace."""
    home = os.open(namespaces.OWN, os.O_RDONLY)
    try:
        with netlink(namespace) as route:
            devices = dump(route.get_links)  # This gives each peer's namespace an id, if it has none.
            ours = route.get_netnsid(fd=home)["nsid"]
    finally:
        os.close(home)

    links = []
    for device in devices:
        name, kind, leads_to = device.get("IFLA_IFNAME"), _kind(device), device.get("IFLA_LINK_NETNSID")
        if kind == "veth" and leads_to == ours:
            index = device.get("IFLA_LINK")
            links.append(Link(socket.if_indextoname(index), index))
        elif not device["flags"] & IFF_LOOPBACK and not _stays_inside(device, kind, leads_to):
            raise CannotEnforce(
                f"the container's interface {name} ({kind or 'a physical one'}) is not a veth to this node, "
                f"so it cannot be enforced; {remedy}"
            )
    return links


def addresses_in(namespace: int) -> list[str]:
    """Return the addresses from which a network namespace can send beyond its own links."""
    with netlink(namespace) as route:
        entries = dump(route.get_addr, scope=0)
    found = list(dict.fromkeys(entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS") for entry in entries))
    if len(found) > MOST_GUEST_ADDRESSES:
        raise CannotEnforce(f"the sandbox has {len(found)} addresses; the limit is {MOST_GUEST_ADDRESSES}")
    return found


def unrouted_switch(links: list[Link]) -> str | None:
    """Name a bridge or switch that delivers these links' frames by MAC, without the node routing them."""
    for link in links:
        try:
            routing = route_to(link)
        except OSError as error:
            raise CannotEnforce(f"cannot be first on {link.name}: {error.strerror}") from None
        if not routing.device:
            return socket.if_indextoname(routing.master)
    return None


def _stays_inside(device: Any, kind: str | None, leads_to: int | None) -> bool:
    if kind in _FALLBACK_TUNNELS:
        return leads_to is None and not device["flags"] & IFF_UP
    return kind in ("veth", "bridge", "dummy") and leads_to is None


def _kind(device: Any) -> str | None:
    kind: str | None = device.get(("linkinfo", "kind"))
    return kind
