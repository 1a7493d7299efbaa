"""This attaches our programs so that they run first on a link.

It uses tcx where the kernel has it (6.6), because a tcx verdict skips clsact, and otherwise clsact. Neither
uses a BPF link, so a program stays for as long as the device does. Call clsact's methods in a thread.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterable
from enum import Enum
from typing import Any, Protocol

from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.netlink import dump, netlink
from ebpf_egress.kernel.programs import Programs

TCX_INGRESS, TCX_EGRESS = 46, 47
BEFORE = 8
FILTER_NAME = "ebpf-egress:"  # The program's id follows, because pyroute2 does not read that attribute.
FILTER_HANDLES = (0xE6E5, 0xE6E6)
ALL_PROTOCOLS = socket.htons(3)
FIRST_PRIORITY = 1


class Side(Enum):
    """Each direction has its tcx attach type, and its parent under a clsact qdisc."""

    FROM_GUEST = (TCX_INGRESS, 0xFFFFFFF2)
    TO_GUEST = (TCX_EGRESS, 0xFFFFFFF3)


class Attachment(Protocol):
    notifies: bool  # This is true if netlink reports a change to a link's programs.

    def put(self, link: int, side: Side, program: int) -> int | None:
        """Put a program first, in one step and in place of any of ours. Return the old one's descriptor."""

    def put_alone(self, link: int, side: Side, program: int) -> None:
        """Make a program the only one on a link that we made, whichever daemon's programs were on it."""

    def remove(self, link: int, side: Side) -> None: ...

    def first(self, link: int, side: Side) -> int | None:
        """Return the id of the program that runs first."""


def has_tcx() -> bool:
    try:
        libbpf.attached(socket.if_nametoindex("lo"), TCX_INGRESS)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):
            raise
        return False
    return True


def for_this_kernel(programs: Programs) -> Attachment:
    return Tcx(programs) if has_tcx() else Clsact()


class Tcx:
    notifies = False

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def put(self, link: int, side: Side, program: int) -> int | None:
        hook = side.value[0]
        old = self._programs.ours_on(link, hook)
        if old is None:
            libbpf.attach(program, link, hook, BEFORE)
        elif self.first(link, side) == libbpf.program_id(old):
            if libbpf.program_id(old) != libbpf.program_id(program):
                libbpf.attach(program, link, hook, 0, old)
        else:
            guard = self._programs.by_name["closed"].fd  # A program cannot be on one hook twice.
            libbpf.attach(guard, link, hook, BEFORE)
            libbpf.detach(old, link, hook)
            libbpf.attach(program, link, hook, 0, guard)
        return old

    def put_alone(self, link: int, side: Side, program: int) -> None:
        hook = side.value[0]
        earlier = libbpf.attached(link, hook)
        libbpf.attach(program, link, hook, BEFORE)
        for old in map(libbpf.open_program, earlier):
            try:
                libbpf.detach(old, link, hook)
            finally:
                os.close(old)

    def remove(self, link: int, side: Side) -> None:
        while (old := self._programs.ours_on(link, side.value[0])) is not None:
            try:
                libbpf.detach(old, link, side.value[0])
            finally:
                os.close(old)

    def first(self, link: int, side: Side) -> int | None:
        return next(iter(libbpf.attached(link, side.value[0])), None)


class Clsact:
    """Of the BPF filters that share a priority, the newest runs first; a replaced one keeps its place."""

    notifies = True

    def put(self, link: int, side: Side, program: int) -> int | None:
        with netlink() as route:
            if cause := obstacle(route, link, (side,)):
                raise OSError(errno.EBUSY, cause)
            if "clsact" not in _qdiscs(route, link):
                route.tc("add", "clsact", link)
            present = _at_first_priority(route, link, side)
            ours = [entry for entry in present if _our_program(entry)]
            for spare in ours[1:]:  # A daemon that died between the two steps below left these.
                _delete(route, link, side, spare)
            shadowed = bool(ours) and ours[0] is not present[0]
            handle = ours[0]["handle"] if ours else FILTER_HANDLES[0]
            with contextlib.ExitStack() as on_failure:
                old = libbpf.open_program(_our_program(ours[0]) or 0) if ours else None
                if old is not None:
                    on_failure.callback(os.close, old)
                route.tc(
                    "replace-filter",
                    "bpf",
                    link,
                    sum(FILTER_HANDLES) - handle if shadowed else handle,
                    parent=side.value[1],
                    prio=FIRST_PRIORITY,
                    fd=program,
                    name=f"{FILTER_NAME}{libbpf.program_id(program)}",
                    direct_action=True,
                )
                if shadowed:
                    _delete(route, link, side, ours[0])
                on_failure.pop_all()
        return old

    def put_alone(self, link: int, side: Side, program: int) -> None:
        if (old := self.put(link, side, program)) is not None:  # Our filters are known by their name.
            os.close(old)

    def remove(self, link: int, side: Side) -> None:
        with netlink() as route:
            for entry in filter(_our_program, _at_first_priority(route, link, side)):
                _delete(route, link, side, entry)

    def first(self, link: int, side: Side) -> int | None:
        with netlink() as route:
            return next(map(_our_program, _at_first_priority(route, link, side)), None)


def obstacle(route: Any, link: int, sides: Iterable[Side] = Side) -> str | None:
    """Say why clsact cannot put us first on a link, or return None if it can."""
    if "ingress" in _qdiscs(route, link):
        return "it has an ingress qdisc, which leaves no room for clsact"
    present = (entry for side in sides for entry in _at_first_priority(route, link, side))
    if any(entry.get("TCA_KIND") != "bpf" or entry["info"] & 0xFFFF != ALL_PROTOCOLS for entry in present):
        return f"another filter has priority {FIRST_PRIORITY}"
    return None


def _qdiscs(route: Any, link: int) -> set[str]:
    return {qdisc.get("TCA_KIND") for qdisc in dump(route.get_qdiscs, link)}


def _delete(route: Any, link: int, side: Side, entry: Any) -> None:
    route.tc("del-filter", "bpf", link, entry["handle"], parent=side.value[1], prio=FIRST_PRIORITY)


def _at_first_priority(route: Any, link: int, side: Side) -> list[Any]:
    """List the filters in the order in which they run. An entry with no handle only heads a priority."""
    entries = dump(route.get_filters, link, parent=side.value[1])
    return [
        e for e in entries if e["handle"] and e["info"] >> 16 == FIRST_PRIORITY and not e.get("TCA_CHAIN")
    ]


def _our_program(entry: Any) -> int | None:
    name = entry.get(("TCA_OPTIONS", "TCA_BPF_NAME"), "") if entry.get("TCA_KIND") == "bpf" else ""
    number = name.removeprefix(FILTER_NAME)
    return int(number) if entry["handle"] in FILTER_HANDLES and number.isdecimal() else None
