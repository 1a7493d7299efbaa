"""Finds the places where a node's log itself says that records may be missing."""

import contextlib
from collections.abc import Iterator
from itertools import islice, takewhile

from ebpf_egress.audit.log import query
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import DaemonRecovered, Event, EventsLost, LogRepaired

_OF_EACH_KIND = 3


def gaps_between(folder: str, first: int, last: int) -> Iterator[str]:
    """Say in words how the node may have lost records between two values of `seq`."""
    for kind in (EventsLost, LogRepaired, DaemonRecovered):
        events = takewhile(lambda e: e.seq < last, query.events(folder, event=kind.name, after_seq=first))
        with contextlib.suppress(EgressError):  # A damaged log must not hide the finding itself.
            yield from islice((wording(event) for event in events if not event.run_id), _OF_EACH_KIND)


def wording(event: Event) -> str:
    match event:
        case EventsLost():
            cause = f" ({event.cause})" if event.cause else ""
            return f"{event.count} events were counted but not logged{cause}, at record {event.seq}"
        case LogRepaired():
            return f"a torn record was cut off at record {event.seq}"
    return f"the daemon had stopped uncleanly before record {event.seq}"
