"""Names the destination that an upstream connection's bytes are debited to."""

from typing import NamedTuple


class LedgerDestination(NamedTuple):
    """The ledger knows a destination by its name's number, or by its address if that number is 0."""

    name_number: int
    address: str
    port: int
