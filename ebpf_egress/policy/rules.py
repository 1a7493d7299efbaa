"""The parts of a policy: rules, denials, inbound ports and the budget."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ebpf_egress.config.sources import Place, quoted
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS, NAMES, WINDOW, Dimension
from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.capabilities import EVERYTHING, TUNNEL
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.matchers.operations import OperationMatcher
from ebpf_egress.policy.names import Network
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass

# Among a policy's sources, the name of a preset begins with this.
PRESET_SOURCE = "preset "


@dataclass(frozen=True)
class Budget:
    """A run's limit in each dimension, where None is unlimited, and the credentials that it may use."""

    destinations: int | None = DESTINATIONS.default
    bytes_out: int | None = BYTES_OUT.default
    window: float | None = WINDOW.default
    names: int | None = NAMES.default
    credentials: tuple[str, ...] = ()
    per: Literal["run", "task"] = "run"
    classes: tuple[ClassShare, ...] = ()

    def class_share(self, name: str) -> ClassShare | None:
        return next((share for share in self.classes if share.name == name), None)

    def limit(self, dimension: Dimension) -> float | None:
        """Return the limit, or None for unlimited. Only a number of seconds can have a fraction."""
        limit: float | None = getattr(self, dimension.name)
        return limit


@dataclass(frozen=True)
class Rule:
    id: str
    destinations: tuple[Destination, ...]
    class_: str = "unknown"
    capabilities: frozenset[str] = EVERYTHING
    """These are all that the rule permits. A rule that has `tunnel` has the others too."""
    methods: frozenset[str] | None = None
    """With None, the capabilities alone decide which methods pass."""
    payload: PayloadClass = BUILT_IN["any"]
    credential: Credential | None = None
    networks: tuple[Network, ...] = ()
    bytes_out: int | None = None
    requests: int | None = None
    separate: bool = False
    """Its bytes count against its own limit, and not against the run's."""
    expires_at: float | None = None
    purpose: str | None = None
    requested_by: str | None = None
    approved_by: str | None = None
    justification: str | None = None
    operations: OperationMatcher | None = None
    """With a matcher, the rule permits only that protocol's requests, and only these operations."""
    strips_cookies: bool = False
    then_drop: tuple[str, ...] = ()
    """The run loses each CLASS_OR_RULE[:CAPABILITY] before this rule's first request is sent."""
    place: Place = field(default=Place(), compare=False)
    included: str | None = field(default=None, compare=False)
    """This names the preset or rule set that the rule came from, and where that was included."""

    @property
    def label(self) -> str:
        """A message about the rule begins with this."""
        return f"rule {quoted(self.id)}" + (f" (from {self.included})" if self.included else "")

    @property
    def payload_class(self) -> str:
        return self.payload.name

    @property
    def opaque(self) -> bool:
        """This is true for a tunnel, which permits any traffic to its destinations."""
        return TUNNEL in self.capabilities

    @property
    def has_share(self) -> bool:
        return self.bytes_out is not None or self.requests is not None

    @property
    def http_capabilities(self) -> frozenset[str]:
        """These are what a rule with no matcher would need for all of this rule's requests."""
        return self.operations.http_capabilities if self.operations else self.capabilities

    def live(self, now: float) -> bool:
        return self.expires_at is None or now < self.expires_at

    def named(self, name: str) -> bool:
        return name.lower() in (self.id.lower(), self.class_)

    def inspects(self, destination: Destination) -> bool:
        return destination.scheme == "http" or not self.opaque

    def limited_to(self, capabilities: frozenset[str]) -> "Rule | None":
        """Keep only these capabilities. A tunnel becomes inspected, and loses tcp:// and udp://."""
        if TUNNEL in capabilities:
            return self
        left = self.capabilities & capabilities
        destinations = tuple(destination for destination in self.destinations if destination.is_web)
        return replace(self, capabilities=left, destinations=destinations) if left and destinations else None


@dataclass(frozen=True)
class Deny:
    hosts: tuple[str, ...]
    """Each is a host pattern, an address or a CIDR."""
    id: str | None = None
    class_: str | None = None
    place: Place = field(default=Place(), compare=False)


@dataclass(frozen=True)
class Inbound:
    ports: range
    sources: tuple[Network, ...]
    place: Place = field(default=Place(), compare=False)
