"""Our hooks on sandboxes' links. Every method may block, so the daemon calls them in a thread."""

import contextlib
import ctypes
import itertools
import os
import socket
from collections.abc import Iterator
from ctypes import c_uint32

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links import attachment, devices, probes, steering, structs
from ebpf_egress.kernel.links.attachment import Attachment, Side
from ebpf_egress.kernel.links.devices import Link
from ebpf_egress.kernel.links.steering import Steering
from ebpf_egress.kernel.programs import Programs

CONNECTIONS = {socket.IPPROTO_TCP: 4096, socket.IPPROTO_UDP: 2048}  # for each link; past that the idlest goes
FIRST_CREDIT = 256
LRU_HASH = 9


class LinkHooks:
    def __init__(self, programs: Programs, by: Attachment | None = None) -> None:
        folder, by_name = programs.folder, programs.by_name
        self.steering: Steering | None = None
        self._by = by or attachment.for_this_kernel(programs)
        self._programs = {Side.FROM_GUEST: by_name["from_guest"].fd, Side.TO_GUEST: by_name["to_guest"].fd}
        self._way_back = by_name["from_listeners"].fd
        self._links = libbpf.pinned_map(folder, "links", c_uint32, structs.Link)
        self._states = libbpf.pinned_map(folder, "link_states", c_uint32, structs.LinkState)
        self._tables = libbpf.pinned_map(folder, "connections", structs.TableKey, c_uint32)
        self._steering = libbpf.pinned_map(folder, "steering", c_uint32, c_uint32)

    def start_steering(self) -> None:
        if self.steering is None:
            made = steering.create()
            self._by.put(made.link, Side.FROM_GUEST, self._way_back)
            self._steering.put(c_uint32(0), c_uint32(made.link))
            self.steering = made

    def attach(self, link: Link, sandbox: int) -> None:
        try:
            self._enter(link, sandbox)
            self.put_first(link)
        except OSError as error:
            self.detach(link)
            raise CannotEnforce(f"cannot be first on {link.name}: {error.strerror}") from None

    def put_first(self, link: Link) -> None:
        for side, program in self._programs.items():
            if (old := self._by.put(link.index_, side, program)) is not None:
                os.close(old)

    def swap(self, link: Link, sandbox: int, undo: contextlib.ExitStack) -> bool:
        """Replace each hook in one step, leaving the way back on `undo`. False if one had not been first."""
        intact = True
        if self._links.get(c_uint32(link.index_)) is None:  # the maps are new
            self._enter(link, sandbox)
        for side, program in self._programs.items():
            leader = self._by.first(link.index_, side)
            old = self._by.put(link.index_, side, program)
            intact &= old is not None and libbpf.program_id(old) == leader
            if old is not None:
                undo.enter_context(self._restored_on_failure(link, side, old))
        return intact

    def displaced(self, links: list[Link]) -> list[Link]:
        """The links from which we have been removed, or on which another program now runs before ours."""
        changed, found = self._by.may_have_changed(), []
        ours = {side: libbpf.program_id(program) for side, program in self._programs.items()}
        for link in links:
            with contextlib.suppress(OSError):  # it has gone
                self._follow_router(link)
                if changed and any(self._by.first(link.index_, side) != ours[side] for side in ours):
                    found.append(link)
        return [link for link in found if link.exists()]

    def cut(self, link: Link) -> None:
        """Reset the link's TCP connections that may no longer pass, the idle ones too."""
        table_id = self._tables.get(structs.TableKey(link.index_, socket.IPPROTO_TCP))
        if table_id:
            with contextlib.suppress(OSError), _closing(libbpf.open_map(table_id.value)) as fd:
                table = libbpf.Map(fd, structs.ConnectionKey, structs.Connection)
                keys = itertools.islice(table, 2 * CONNECTIONS[socket.IPPROTO_TCP])
                probes.probe(link.index_, [key for key in keys if key.peer_port])

    def detach(self, link: Link) -> None:
        for side in Side:
            with contextlib.suppress(OSError):  # it has gone
                self._by.remove(link.index_, side)
        self._forget(link.index_)

    def sweep(self, links: list[Link]) -> None:
        """Forget every other link. If our hooks are still on one, they deny everything."""
        known = {index.value for index in self._states} | {key.link for key in self._tables}
        for index in known - {link.index_ for link in links}:
            self._forget(index)

    def _enter(self, link: Link, sandbox: int) -> None:
        routed_by, router = devices.route_to(link)
        for protocol, size in CONNECTIONS.items():
            with _closing(_new_table(size)) as table:
                self._tables.put(structs.TableKey(link.index_, protocol), c_uint32(table))
        self._states.put(c_uint32(link.index_), structs.LinkState(credit=FIRST_CREDIT))
        self._links.put(c_uint32(link.index_), _entry(sandbox, routed_by, router))

    def _forget(self, index: int) -> None:
        self._links.discard(c_uint32(index))
        for protocol in CONNECTIONS:
            self._tables.discard(structs.TableKey(index, protocol))
        self._states.discard(c_uint32(index))

    def _follow_router(self, link: Link) -> None:
        """Unless it was set by hand, a bridge's MAC changes as its ports come and go."""
        entry = self._links.get(c_uint32(link.index_))
        if entry and entry.bridged and (router := devices.mac_of(entry.routed_by)) != bytes(entry.router):
            self._links.put(c_uint32(link.index_), _entry(entry.sandbox, entry.routed_by, router))

    @contextlib.contextmanager
    def _restored_on_failure(self, link: Link, side: Side, old: int) -> Iterator[None]:
        with _closing(old):
            try:
                yield
            except BaseException:
                with contextlib.suppress(OSError):
                    self._by.put(link.index_, side, old)
                raise


def _entry(sandbox: int, routed_by: int, router: bytes | None) -> structs.Link:
    return structs.Link(
        sandbox, routed_by, structs.Mac.from_buffer_copy(router or bytes(6)), router is not None
    )


def _new_table(size: int) -> int:
    sizes = (ctypes.sizeof(structs.ConnectionKey), ctypes.sizeof(structs.Connection))
    return libbpf.checked(libbpf.library().bpf_map_create(LRU_HASH, b"connections", *sizes, size, None))


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
