"""This keeps our hooks on sandboxes' links. Every method may block, so the daemon calls them in a thread."""

import contextlib
import ctypes
import errno
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from ctypes import c_uint32

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links import attachment, devices, probes, steering, structs
from ebpf_egress.kernel.links.attachment import Side
from ebpf_egress.kernel.links.devices import Link, Routing
from ebpf_egress.kernel.links.monitor import LinkMonitor
from ebpf_egress.kernel.links.steering import Steering
from ebpf_egress.kernel.programs import Programs
from ebpf_egress.kernel.rollback import Rollback
from ebpf_egress.kernel.structs import CAddress

FIRST_CREDIT = 256
LRU_HASH = 9


class LinkHooks:
    def __init__(self, programs: Programs, inherited: Steering | None = None) -> None:
        """`inherited` is the last daemon's steering namespace, whose descriptor this takes over."""
        folder, by_name = programs.folder, programs.by_name
        self.steering: Steering | None = None
        self._inherited = inherited
        self._attachment = attachment.for_this_kernel(programs)
        self._monitor = LinkMonitor()
        self._routings: dict[int, Routing] = {}
        self._unchecked: set[int] = set()  # These links have changed since we last looked at them.
        self._programs = {Side.FROM_GUEST: by_name["from_guest"].fd, Side.TO_GUEST: by_name["to_guest"].fd}
        self._from_listeners = by_name["from_listeners"].fd
        self._links = libbpf.pinned_map(folder, "links", c_uint32, structs.CLink)
        self._states = libbpf.pinned_map(folder, "link_states", c_uint32, structs.CLinkState)
        self._tables = libbpf.pinned_map(folder, "connections", structs.CTableKey, c_uint32)
        self._steering = libbpf.pinned_map(folder, "steering", c_uint32, c_uint32)
        listed = programs.unpinned.get("guest_addresses")  # The setting `programs` may name an older object.
        self._addresses = None if listed is None else libbpf.Map(listed, c_uint32, structs.CGuestAddresses)

    def start_steering(self) -> None:
        if self.steering is None:
            made = self._take_inherited() or steering.create()
            self._attachment.put_alone(made.link, Side.FROM_GUEST, self._from_listeners)
            self._steering.put(c_uint32(0), c_uint32(made.link))
            self.steering = made

    def attach(self, link: Link, sandbox: int, addresses: Sequence[str] = ()) -> None:
        """With `addresses`, the guest may send from those alone, wherever the node routes them."""
        try:
            self._list_addresses(link, addresses)
            self._add_to_maps(link, sandbox)
            self._put_first(link)
        except OSError as error:
            self.detach(link)
            raise CannotEnforce(f"cannot be first on {link.name}: {error.strerror}") from None

    def put_first(self, link: Link) -> None:
        """Put our hooks first again after they were displaced. If that is blocked, take the link down."""
        try:
            devices.route_to(link)
            self._put_first(link)
        except OSError as error:
            if error.errno == errno.EBUSY:
                devices.take_down(link)
            raise

    def swap(self, link: Link, sandbox: int, addresses: Sequence[str], undo: Rollback) -> bool:
        """Replace each hook in one step, and push onto `undo` what restores the old ones.

        Return False if one had not been first.
        """
        intact = True
        self._list_addresses(link, addresses)
        if self._links.get(c_uint32(link.index_)) is None:  # The maps are new.
            self._add_to_maps(link, sandbox)
        elif self._tables.get(structs.CTableKey(link.index_, structs.DNS_TABLE)) is None:
            self._add_table(link, structs.DNS_TABLE)  # The first release made none.
        self._unchecked.add(link.index_)
        for side, program in self._programs.items():
            leader = self._attachment.first(link.index_, side)
            old = self._attachment.put(link.index_, side, program)
            intact &= old is not None and libbpf.program_id(old) == leader
            if old is not None:
                undo.enter_context(self._restored_on_failure(link, side, undo.keep(old)))
        return intact

    def displaced(self, links: list[Link]) -> list[Link]:
        """List the links from which our hooks were removed, or on which another program now runs first."""
        self._note_changes(links)
        ours = {side: libbpf.program_id(program) for side, program in self._programs.items()}
        found = []
        for link in links:
            changed = link.index_ in self._unchecked
            try:
                if changed:
                    self._follow_routing(link)
                if (changed or not self._attachment.notifies) and any(
                    self._attachment.first(link.index_, side) != ours[side] for side in ours
                ):
                    found.append(link)
                else:
                    self._unchecked.discard(link.index_)
            except OSError as error:
                if error.errno == errno.EBUSY:  # Otherwise it has gone, or we will look again.
                    found.append(link)
        return [link for link in found if link.exists()]

    def cut(self, link: Link) -> None:
        """Reset the link's TCP connections that may no longer pass, the idle ones too."""
        table_id = self._tables.get(structs.CTableKey(link.index_, socket.IPPROTO_TCP))
        if table_id:
            with contextlib.suppress(OSError), _closing(libbpf.open_map(table_id.value)) as fd:
                table = libbpf.Map(fd, structs.CConnectionKey, structs.CConnection)
                keys = itertools.islice(table, 2 * structs.table_size(socket.IPPROTO_TCP))
                probes.probe(link.index_, [key for key in keys if key.peer_port])

    def detach(self, link: Link) -> None:
        for side in Side:
            with contextlib.suppress(OSError):  # It has gone.
                self._attachment.remove(link.index_, side)
        self._forget(link.index_)

    def sweep(self, links: list[Link]) -> None:
        """Forget every other link. If our hooks are still on one, they deny everything."""
        known = {index.value for index in self._states} | {key.link for key in self._tables}
        for index in known - {link.index_ for link in links}:
            self._forget(index)

    def _take_inherited(self) -> Steering | None:
        """Return the last daemon's namespace, if its veth is still there and these maps steer to it."""
        inherited, self._inherited = self._inherited, None
        if inherited:
            steered_to = self._steering.get(c_uint32(0))
            if (
                steered_to
                and steered_to.value == inherited.link
                and inherited.link in dict(socket.if_nameindex())
            ):
                return inherited
            os.close(inherited.namespace)
        return None

    def _put_first(self, link: Link) -> None:
        for side, program in self._programs.items():
            if (old := self._attachment.put(link.index_, side, program)) is not None:
                os.close(old)

    def _add_to_maps(self, link: Link, sandbox: int) -> None:
        routing = self._route_to(link)
        for protocol in structs.TABLE_ENTRIES:
            self._add_table(link, protocol)
        self._states.put(c_uint32(link.index_), structs.CLinkState(credit=FIRST_CREDIT))
        self._links.put(c_uint32(link.index_), _entry(sandbox, routing))

    def _list_addresses(self, link: Link, addresses: Sequence[str]) -> None:
        if addresses and self._addresses:
            filled = [*addresses, *[addresses[0]] * (structs.MOST_GUEST_ADDRESSES - len(addresses))]
            listed = structs.CGuestAddresses(tuple(map(CAddress.of, filled)))
            self._addresses.put(c_uint32(link.index_), listed)

    def _add_table(self, link: Link, protocol: int) -> None:
        with _closing(_new_table(structs.table_size(protocol))) as table:
            self._tables.put(structs.CTableKey(link.index_, protocol), c_uint32(table))

    def _forget(self, index: int) -> None:
        self._unchecked.discard(index)
        self._routings.pop(index, None)
        self._links.discard(c_uint32(index))
        for protocol in structs.TABLE_ENTRIES:
            self._tables.discard(structs.CTableKey(index, protocol))
        self._states.discard(c_uint32(index))
        if self._addresses:
            self._addresses.discard(c_uint32(index))

    def _route_to(self, link: Link) -> Routing:
        self._routings[link.index_] = routing = devices.route_to(link)
        return routing

    def _note_changes(self, links: list[Link]) -> None:
        changed = self._monitor.drain()
        if changed is None:
            self._unchecked.update(self._routings, (link.index_ for link in links))
            return
        self._unchecked |= changed & self._routings.keys()
        # A bridge changes whenever a port comes or goes, so its ports are looked at only if that matters.
        for master in changed & {routing.master for routing in self._routings.values()}:
            now = None
            with contextlib.suppress(OSError):
                now = devices.route_through(master)
            self._unchecked.update(
                i for i, old in self._routings.items() if old.master == master and old != now
            )

    def _follow_routing(self, link: Link) -> None:
        """A link may join a bridge, and a bridge gain an address or take on the MAC of another port."""
        routing = self._route_to(link)
        if entry := self._links.get(c_uint32(link.index_)):
            self._links.put(c_uint32(link.index_), _entry(entry.sandbox, routing))

    @contextlib.contextmanager
    def _restored_on_failure(self, link: Link, side: Side, old: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._attachment.put(link.index_, side, old)
            raise


def _entry(sandbox: int, routing: Routing) -> structs.CLink:
    router = structs.CMac.from_buffer_copy(routing.router or bytes(6))
    return structs.CLink(sandbox, routing.device, router, routing.router is not None)


def _new_table(size: int) -> int:
    sizes = (ctypes.sizeof(structs.CConnectionKey), ctypes.sizeof(structs.CConnection))
    return libbpf.checked(libbpf.library().bpf_map_create(LRU_HASH, b"connections", *sizes, size, None))


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
