"""`doctor` puts these questions to the kernel. None changes anything but a socket of its own."""

import ctypes
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links import attachment
from ebpf_egress.kernel.netlink import dump, netlink
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.kernel.sockets import InetSocket, SocketTable

SO_COOKIE = 57


class Neighbour(NamedTuple):
    """This is another program on a hook that we use."""

    program: int
    section: str
    cgroup: str
    exclusive: bool

    def __str__(self) -> str:
        return f"program {self.program} on {self.section} of {self.cgroup}"


def neighbours(cgroup: str, ours: Programs) -> Iterator[Neighbour]:
    """Yield the other programs that a new cgroup under `cgroup` would inherit."""
    hooks = {p.section: p.hook for p in ours.by_name.values() if p.section.startswith("cgroup")}
    for folder in (Path(cgroup), *Path(cgroup).parents):
        if not (folder / "cgroup.controllers").exists():
            return
        with ExitStack() as opened:
            opened.callback(os.close, target := os.open(folder, os.O_RDONLY))
            for section, hook in hooks.items():
                for program in libbpf.attached(target, hook):
                    yield Neighbour(program, section, str(folder), not _attach_flags(target, hook))


def _attach_flags(target: int, hook: int) -> int:
    flags, count = ctypes.c_uint32(), ctypes.c_uint32()
    query = libbpf.library().bpf_prog_query
    libbpf.checked(query(target, hook, 0, ctypes.byref(flags), None, ctypes.byref(count)))
    return flags.value


def occupied_links(ours: Programs) -> list[str] | None:
    """List the veths and taps on which clsact cannot put us first. Return None with tcx, which always can."""
    if isinstance(attachment.for_this_kernel(ours), attachment.Tcx):
        return None
    with netlink() as route:
        links = [link for link in dump(route.get_links) if link.get(("linkinfo", "kind")) in ("veth", "tun")]
        return [link.get("IFLA_IFNAME") for link in links if attachment.obstacle(route, link["index"])]


def destroy_a_socket() -> None:
    """Raise CannotEnforce unless the kernel destroys a listener that is made for the purpose."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(SocketTable(None)) as table:
        address, port = listener.getsockname()
        identity = struct.pack("!H2x16s20x", port, socket.inet_aton(address))
        identity += listener.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8)
        with suppress(OSError):
            table.destroy(InetSocket(socket.AF_INET, socket.IPPROTO_TCP, identity))
        if listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise CannotEnforce("this kernel does not destroy sockets, so a stopped flow would hang")
