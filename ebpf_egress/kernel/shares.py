"""A share limits what one rule, or all the rules of a class, may use of a run's budget."""

from typing import NamedTuple

from ebpf_egress.kernel.structs import FIRST_CLASS, NO_COUNT_LIMIT, NO_LIMIT, CShare


class ShareEntry(NamedTuple):
    """A limit of None is unlimited, and the number 0 is none. A rule's limit of bytes is with the rule."""

    bytes_out: int | None = None
    destinations: int | None = None
    requests: int | None = None
    class_: int = 0  # This is the number of a rule's class.
    parent: int = 0  # The next ledger up knows the rule or class by this number.
    separate: bool = False


class ShareUse(NamedTuple):
    bytes_out: int = 0
    destinations: int = 0
    requests: int = 0
    separate_bytes: int = 0  # Of a rule's bytes, these were left out of the run's.


UNUSED = ShareUse()


def class_number(place: int) -> int:
    """Give the kernel's number for the class at this place, from 0, among those of a run that have shares."""
    return FIRST_CLASS + place


def new_share(share: ShareEntry, used: ShareUse) -> CShare:
    destinations, requests = (
        at_most(share.destinations, NO_COUNT_LIMIT),
        at_most(share.requests, NO_COUNT_LIMIT),
    )
    bytes_out = at_most(share.bytes_out, NO_LIMIT)
    return CShare(
        used.separate_bytes if share.separate else min(used.bytes_out, bytes_out),
        bytes_out,
        min(used.destinations, destinations),
        destinations,
        min(used.requests, requests),
        requests,
        share.class_,
        share.parent,
        share.separate,
    )


def at_most(limit: int | None, most: int) -> int:
    """Fit a limit into a field whose largest value, `most`, stands for no limit."""
    return most if limit is None else min(limit, most)
