"""A run's tallies count its bytes for each destination, and the repeats of each distinct denial."""

from typing import Literal, NamedTuple

from ebpf_egress.kernel.structs import CAddress, CLayer, CTallyKey, CTallyKind
from ebpf_egress.model.reasons import Reason

TallyKind = Literal["destination", "lookup", "inbound", "denial", "class"]
KernelLayer = Literal["connect", "tls", "packet"]

_KINDS: dict[int, TallyKind] = {
    CTallyKind.DESTINATION: "destination",
    CTallyKind.LOOKUP: "lookup",
    CTallyKind.INBOUND: "inbound",
    CTallyKind.DENIAL: "denial",
    CTallyKind.CLASS: "class",
}
LAYERS: dict[int, KernelLayer] = {CLayer.CONNECT: "connect", CLayer.TLS: "tls", CLayer.PACKET: "packet"}


class TallyKey(NamedTuple):
    """This says what a tally counts. The last three fields have a meaning only for a denial.

    A destination that a class has reached has the class's place among the run's shares in `protocol`.
    """

    kind: TallyKind
    name: int  # This is a name's number, or 0. For a denied ClientHello it is a digest of the SNI.
    address: str | None
    port: int
    protocol: int = 0
    reason: Reason = Reason.ALLOWED
    layer: KernelLayer = "connect"


class Tally(NamedTuple):
    key: TallyKey
    amount: int  # This is a number of bytes, or how often a denial happened.
    contacted: bool  # It stays false for a destination whose first debit was refused.


def write_key(run: int, key: TallyKey) -> CTallyKey:
    """Give the key of a tally that is not a denial's."""
    kind = next(number for number, name in _KINDS.items() if name == key.kind)
    address = CAddress.of(key.address) if key.address else CAddress()
    return CTallyKey(run, key.name, address, key.port, kind, key.protocol)


def read_key(key: CTallyKey) -> TallyKey:
    return TallyKey(
        _KINDS[key.kind],
        key.name,
        key.address.text_or_none(),
        key.port,
        key.protocol,
        Reason(key.reason),
        LAYERS[key.layer],
    )
