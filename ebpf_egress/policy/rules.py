"""The parts of a policy: rules, denials, inbound ports and the budget."""

from dataclasses import dataclass, field, replace

from ebpf_egress.config.sources import Place
from ebpf_egress.policy.capabilities import EVERYTHING, TUNNEL
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.names import Network
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass


@dataclass(frozen=True)
class Budget:
    """None is unlimited."""

    destinations: int | None = 256
    bytes_out: int | None = 1 << 30
    window: float | None = 24 * 3600
    names: int | None = 4096
    credentials: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rule:
    id: str
    destinations: tuple[Destination, ...]
    class_: str = "unknown"
    capabilities: frozenset[str] = EVERYTHING  # all that it permits: with `tunnel` come the others
    methods: frozenset[str] | None = None  # None leaves it to the capabilities
    payload: PayloadClass = BUILT_IN["any"]
    credential: Credential | None = None
    networks: tuple[Network, ...] = ()
    bytes_out: int | None = None
    expires_at: float | None = None
    purpose: str | None = None
    requested_by: str | None = None
    justification: str | None = None
    place: Place = field(default=Place(), compare=False)

    @property
    def payload_class(self) -> str:
        return self.payload.name

    @property
    def opaque(self) -> bool:
        """Does it permit anything at all to its destinations?"""
        return TUNNEL in self.capabilities

    def live(self, now: float) -> bool:
        return self.expires_at is None or now < self.expires_at

    def named(self, name: str) -> bool:
        return name.lower() in (self.id.lower(), self.class_)

    def inspects(self, destination: Destination) -> bool:
        return destination.scheme == "http" or not self.opaque

    def limited_to(self, capabilities: frozenset[str]) -> "Rule | None":
        """What is left with only these. A tunnel becomes inspected; tcp:// and udp:// cannot, and go."""
        if TUNNEL in capabilities:
            return self
        left = self.capabilities & capabilities
        destinations = tuple(destination for destination in self.destinations if destination.is_web)
        return replace(self, capabilities=left, destinations=destinations) if left and destinations else None


@dataclass(frozen=True)
class Deny:
    hosts: tuple[str, ...]  # patterns
    id: str | None = None
    class_: str | None = None
    place: Place = field(default=Place(), compare=False)


@dataclass(frozen=True)
class Inbound:
    port: int
    sources: tuple[Network, ...]
    place: Place = field(default=Place(), compare=False)
