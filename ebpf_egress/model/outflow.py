"""Describes what a sandbox has written and its peers have not yet received."""

from collections.abc import Iterable
from typing import NamedTuple


class Outflow(NamedTuple):
    unsent: int
    """These bytes are in sockets, and have not been acknowledged."""
    progress: int
    """This figure changes whenever a peer acknowledges more."""


NO_OUTFLOW = Outflow(0, 0)


def total(parts: Iterable[Outflow]) -> Outflow:
    return Outflow(*map(sum, zip(NO_OUTFLOW, *parts, strict=True)))
