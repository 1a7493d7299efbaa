"""Each function sets up a pod's network as a CNI's source does, and gives the result that the CNI reports.

None of these CNIs installs here. Flannel needs no function, since it only calls the real `bridge` plugin.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links.attachment import Side
from ebpf_egress.lab import network

PODS, GATEWAY = "198.51.100.128/25", "198.51.100.129"
PODS6, GATEWAY6 = "2001:db8:f100::/64", "2001:db8:f100::1"
NEXT_HOP = "169.254.1.1"  # No host has this address.


def ip(host, *commands):
    """A command that starts with -6 is for IPv6, which matters only to rules."""
    for flags in ([], ["-6"]):
        chosen = [line.removeprefix("-6 ") for line in commands if line.startswith("-6 ") == bool(flags)]
        if chosen:
            host.run("ip", *flags, "-batch", "-", input="\n".join(chosen), check=True)


def add_address(address, link):
    """Give the command. Without `nodad`, an IPv6 address cannot be used until a kernel worker has run."""
    return f"address add {address} dev {link}" + (" nodad" if ":" in address else "")


class PodNetwork:
    """`number` is the last byte of the pod's addresses."""

    def __init__(self, lab, pod, number):
        self.lab, self.pod, self.number = lab, pod, number
        self.v4, self.v6 = f"198.51.100.{number}", f"2001:db8:f100::{number:x}"
        self.links = []

    def mac(self, end):
        """End 1 is the node's, and end 2 the pod's."""
        return f"02:00:00:00:{end:02x}:{self.number:02x}"

    def veth(self, prefix, mac=None, inside="eth0", index=None):
        name = f"{prefix}{self.number}"
        peer = {"ifname": inside, "net_ns_fd": self.pod.netns_fd, "address": self.mac(2)}
        with self.lab.netlink() as route:
            index = index or 6000 + 256 * len(self.links) + self.number
            route.link(
                "add",
                ifname=name,
                kind="veth",
                index=index,
                address=mac or self.mac(1),
                peer=peer,
                state="up",
            )
        ip(self.pod, f"link set {inside} up")
        self.links.append(name)
        return name

    def route_by(self, address, next_hop, mac=None):
        """Give the pod one address, and a default route through a next hop that is on its link."""
        neighbour = [f"neigh replace {next_hop} lladdr {mac} dev eth0 nud permanent"] if mac else []
        routes = [f"route replace {next_hop} dev eth0", f"route add default via {next_hop} dev eth0"]
        ip(self.pod, add_address(address, "eth0"), *routes, *neighbour)

    def result(self, *addresses, interfaces=None):
        interfaces = interfaces or [{"name": self.links[0]}, {"name": "eth0", "sandbox": self.pod.netns}]
        return {"cniVersion": "1.0.0", "interfaces": interfaces, "ips": [{"address": a} for a in addresses]}

    def delete(self):
        if self.links:
            ip(self.lab, *(f"link delete {name}" for name in self.links))
        self.links = []


def calico(net):
    """The node's end has a fixed MAC, and answers for a next hop that does not exist by proxy ARP."""
    link = net.veth("cali", "ee:ee:ee:ee:ee:ee")
    net.route_by(net.v4, NEXT_HOP)
    net.route_by(net.v6, "fe80::ecee:eeff:feee:eeee")
    for setting in ("ipv4.conf.{}.route_localnet", "ipv4.conf.{}.proxy_arp", "ipv6.conf.{}.proxy_ndp"):
        net.lab.sysctl("net." + setting.format(link), 1)
    net.lab.sysctl(f"net.ipv4.neigh.{link}.proxy_delay", 0)
    ip(net.lab, f"route add {net.v4} dev {link}", f"route add {net.v6} dev {link}")
    return net.result(net.v4, net.v6)


def azure(net):
    """This is the transparent mode. Its result names no link of the node's."""
    mac = "aa:aa:aa:aa:aa:aa"
    link = net.veth("azv", mac)
    net.route_by(f"{net.v4}/25 noprefixroute", NEXT_HOP)
    net.route_by(f"{net.v6}/64 noprefixroute", "fe80::1234:5678:9abc", mac)
    ip(net.pod, f"neigh replace {NEXT_HOP} lladdr {mac} dev eth0 nud probe")
    net.lab.sysctl(f"net.ipv4.conf.{link}.proxy_arp", 1)
    ip(net.lab, f"route add {net.v4} dev {link}", f"route add {net.v6} dev {link}")
    return net.result(net.v4, net.v6, interfaces=[{"name": "eth0"}])


def aws(net):
    """The pod's address is on a second ENI, which a rule chooses. The result has a dummy link."""
    link = _aws_link(net, net.v4, NEXT_HOP)
    _second_interface(net, table=2)
    rules = f"rule add to {net.v4} priority 512 table main", f"rule add from {net.v4} priority 1536 table 2"
    ip(net.lab, f"route add {net.v4} dev {link}", *rules)
    return _aws_result(net, net.v4)


def aws_security_group(net):
    """In the strict mode, only a table that the incoming link chooses has a route to the pod."""
    link = _aws_link(net, net.v4, NEXT_HOP, "vlan")
    branch = _second_interface(net, table=101)
    rules = (
        f"rule add iif {link} priority 10 table 101",
        f"rule add iif {branch} to {net.v4} priority 10 table 101",
    )
    ip(net.lab, f"route add {net.v4} dev {link} table 101", *rules)
    return _aws_result(net, net.v4)


def aws_ipv6(net):
    """A pod of an IPv6 cluster gets a second veth, by which it reaches IPv4 hosts through the node's NAT."""
    link, own = _aws_link(net, net.v6, "fe80::1"), f"169.254.172.{net.number}"
    second = net.veth("veth", inside="v4if0")
    hop = "169.254.172.1"
    ip(net.pod, f"address add {own} dev v4if0", f"route add {hop} dev v4if0", f"route add default via {hop}")
    routes = f"route add {net.v6} dev {link}", f"route add {own} dev {second}"
    ip(net.lab, f"address add {hop} dev {second}", *routes)
    chain = f"chain out {{ type nat hook postrouting priority srcnat; ip saddr {own} masquerade; }}"
    net.lab.run("nft", "-f-", input=f"table ip egress{net.number} {{\n{chain}\n}}", check=True)
    return _aws_result(net, net.v6)


def _aws_link(net, address, next_hop, prefix="eni"):
    link = net.veth(prefix)
    net.route_by(address, next_hop, net.mac(1))
    return link


def _aws_result(net, address):
    inside = {"name": "eth0", "sandbox": net.pod.netns}
    dummy = {"name": f"dummy{net.number}", "mac": "0", "sandbox": "1"}
    return net.result(address, interfaces=[{"name": net.links[0]}, inside, dummy])


def _second_interface(net, table):
    lab = net.lab
    with lab.netlink() as route:
        present = route.link_lookup(ifname="eth1")
    if not present:
        network.join(lab, "eth1", lab.world, "eth1")
        ip(lab.world, "address add 198.51.100.5/30 dev eth1")
        ip(lab, "address add 198.51.100.6/30 dev eth1", f"route add default via 198.51.100.5 table {table}")
    ip(lab.world, f"route add {net.v4} via 198.51.100.6")
    return "eth1"


def cilium(net, endpoint_routes=False, tcx=True):
    """The node routes its pods to cilium_host, where a program redirects each packet to its pod's link."""
    lab, programs, index = net.lab, _cilium_programs(), 5000 + net.number
    with lab.netlink() as route:
        first = not route.link_lookup(ifname="cilium_host")
    if first:
        ip(
            lab,
            "link add cilium_host index 4999 type veth peer name cilium_net",
            *(f"link set {name} arp off up" for name in ("cilium_host", "cilium_net")),
            *(add_address(address, "cilium_host") for address in (GATEWAY, GATEWAY6)),
            f"route add {PODS} via {GATEWAY} dev cilium_host src {GATEWAY}",
            f"route add {PODS6} dev cilium_host",
        )
        _attach(lab, 4999, Side.TO_GUEST, programs["from_host"], tcx)
    link = net.veth("lxc", index=index)
    _attach(lab, index, Side.FROM_GUEST, programs["from_container"], tcx)
    net.route_by(net.v4, GATEWAY)
    net.route_by(net.v6, GATEWAY6)
    # Cilium's program answers neighbour solicitations too. Here the kernel does that in its place.
    lab.sysctl(f"net.ipv6.conf.{link}.proxy_ndp", 1)
    lab.sysctl(f"net.ipv6.neigh.{link}.proxy_delay", 0)
    own_routes = [f"route add {address} dev {link}" for address in (net.v4, net.v6) if endpoint_routes]
    ip(lab, f"neigh add proxy {GATEWAY6} dev {link}", *own_routes)
    return net.result(net.v4, net.v6)


def _attach(lab, index, side, program, tcx):
    """Cilium goes last under tcx, and under clsact takes priority 1 and handle 1."""
    with lab.netlink() as route:
        if tcx:
            libbpf.attach(program, index, side.value[0], 0)
        else:
            route.tc("add", "clsact", index)
            place = {"parent": side.value[1], "prio": 1}
            route.tc("add-filter", "bpf", index, 1, **place, fd=program, name="cil_", direct_action=True)


@functools.cache
def _cilium_programs():
    lib = libbpf.library()
    with tempfile.TemporaryDirectory() as folder:
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "bpfel-freestanding", "-O2", "-g0"]
        flags = ["-fno-sanitize=all", "-fno-unwind-tables", "-c", Path(__file__).with_name("cilium.c")]
        subprocess.run([*compiler, *flags, "-o", f"{folder}/cilium.o"], check=True)
        handle = lib.bpf_object__open_file(f"{folder}/cilium.o".encode(), None)
        libbpf.checked(lib.bpf_object__load(handle))
    programs, program = {}, None
    while program := lib.bpf_object__next_program(handle, program):
        programs[lib.bpf_program__name(program).decode()] = os.dup(lib.bpf_program__fd(program))
    lib.bpf_object__close(handle)
    return programs


IMITATED = {
    "calico": calico,
    "azure": azure,
    "aws": aws,
    "aws-security-group": aws_security_group,
    "aws-ipv6": aws_ipv6,
    "cilium": cilium,
    "cilium-clsact": functools.partial(cilium, tcx=False),
    "cilium-endpoint-routes": functools.partial(cilium, endpoint_routes=True, tcx=False),
}


def configuration(name, data_dir):
    """Give the CNI file of a pod network. The real plugins run those that are not IMITATED."""
    ipam = {"type": "host-local", "dataDir": str(data_dir), "ranges": [[{"subnet": PODS}]]}
    ipam["routes"] = [{"dst": "0.0.0.0/0"}]
    plugin = {"type": name, "isGateway": True, "ipam": ipam}
    if name == "flannel":
        ipam |= {"ranges": [[{"subnet": PODS}], [{"subnet": PODS6}]], "routes": [{"dst": "198.51.100.0/24"}]}
        plugin |= {"type": "bridge", "hairpinMode": True, "isDefaultGateway": True, "ipMasq": False}
    elif name == "switch":  # Like Open vSwitch, it delivers by MAC, and the node has no address on it.
        plugin |= {"type": "bridge", "isGateway": False}
    elif name == "macvlan":
        plugin |= {"master": "eth0"}
    return {"cniVersion": "1.0.0", "name": "pods", **plugin}
