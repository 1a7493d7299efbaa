"""The hooks send events to the daemon through a ring buffer, which this module reads."""

import ctypes
import errno
from collections.abc import Callable
from typing import NamedTuple

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.sockets import InetSocket
from ebpf_egress.kernel.structs import CEvent, CEventKind
from ebpf_egress.kernel.tables import FlowPath
from ebpf_egress.kernel.tallies import LAYERS, KernelLayer, TallyKey
from ebpf_egress.model.events import Process
from ebpf_egress.model.reasons import Reason

BATCH = 256


class KernelDecision(NamedTuple):
    """A hook reports a run's first contact with a destination, and its first denial of each kind."""

    run: int
    at: int  # This is in nanoseconds on the boot clock.
    denied: bool
    reason: Reason  # A contact has one other than ALLOWED only if --observe let it pass.
    layer: KernelLayer
    inbound: bool
    name: int  # A contact has its name's number, or 0. A denied ClientHello has a digest of the SNI.
    server_name: str | None  # This is the SNI of a denied ClientHello, as the client sent it.
    address: str | None
    port: int
    protocol: int
    rule: int
    process: Process | None
    bytes_out: int  # This much was debited with a contact.
    bytes_used: int  # These two are the run's totals at that moment.
    destinations_used: int

    @property
    def denial_key(self) -> TallyKey:
        """This is the key of the tally in which the kernel counts a denial's repeats."""
        return TallyKey("denial", self.name, self.address, self.port, self.protocol, self.reason, self.layer)


class ResetWanted(NamedTuple):
    """A cgroup hook has stopped a connection. It can only drop, so the daemon must destroy the socket."""

    run: int
    socket: InetSocket


class LedgerClosed(NamedTuple):
    """A debit did not fit, and the kernel has ended the run."""

    run: int


class UnreadableEvent(NamedTuple):
    """A decision had a reason or layer that this release does not know, as can happen after a rollback."""

    run: int


KernelEvent = KernelDecision | ResetWanted | LedgerClosed | UnreadableEvent


def read_event(raw: bytes) -> KernelEvent:
    event = CEvent.from_buffer_copy(raw)
    flow = event.flow
    if event.kind == CEventKind.ENDED:
        return LedgerClosed(flow.run)
    if event.kind == CEventKind.RESET:
        return ResetWanted(flow.run, InetSocket.of(event.socket))
    try:
        reason, layer = Reason(event.reason), LAYERS[event.layer]
    except (ValueError, KeyError):
        return UnreadableEvent(flow.run)
    return KernelDecision(
        run=flow.run,
        at=event.at,
        denied=event.kind != CEventKind.CONTACT,
        reason=reason,
        layer=layer,
        inbound=flow.path == FlowPath.INBOUND,
        name=flow.name,
        server_name=event.server_name.decode(errors="backslashreplace") or None,
        address=flow.address.text_or_none(),
        port=flow.port,
        protocol=flow.protocol,
        rule=flow.rule,
        process=flow.process.value_or_none(),
        bytes_out=event.bytes,
        bytes_used=event.bytes_used,
        destinations_used=event.destinations_used,
    )


class EventRing:
    """An event leaves the ring only once it has been handled, so a crash can repeat one but not lose it."""

    def __init__(self, folder: str, handle: Callable[[KernelEvent], None]) -> None:
        self.fd = libbpf.open_pin(f"{folder}/events")
        self._handle = handle
        self._left = 0
        self._sampler = libbpf.SAMPLER(self._sample)
        self._ring = libbpf.library().ring_buffer__new(self.fd, self._sampler, None, None)
        if not self._ring:
            libbpf.checked(-ctypes.get_errno())
        self.capacity: int = libbpf.map_info(self.fd).max_entries // ctypes.sizeof(CEvent)

    def drain(self, most: int = BATCH) -> None:
        """Handle up to `most` events. The handler must neither call this nor raise."""
        self._left = most
        libbpf.library().ring_buffer__consume(self._ring)

    def _sample(self, _context: int, data: int, size: int) -> int:
        self._handle(read_event(ctypes.string_at(data, size)))
        self._left -= 1
        return 0 if self._left else -errno.EAGAIN


class Unlogged:
    """This counts the events that the daemon holds only in memory. It outlasts a full disk and a kill."""

    def __init__(self, folder: str) -> None:
        self._map = libbpf.pinned_map(folder, "unlogged", ctypes.c_uint32, ctypes.c_uint64)

    def get(self) -> int:
        return (self._map.get(ctypes.c_uint32(0)) or ctypes.c_uint64(0)).value

    def set(self, count: int) -> None:
        self._map.put(ctypes.c_uint32(0), ctypes.c_uint64(count))
