"""Defines how a run treats its denials, and what passes between processes about one that is held."""

from typing import Literal

from msgspec import Struct

from ebpf_egress.model.status import OnDeny

DEFAULT_HOLD_SECONDS = 300
# This says what became of a request that waited, or that would have but for the run's limit of holds.
HoldOutcome = Literal["approved", "rejected", "expired", "over-limit", "abandoned", "run-paused"]


class RecoveryOptions(Struct, frozen=True, omit_defaults=True):
    """These are the flags `--on-deny`, `--hold-for`, `--fail-on-deny` and `--kill-after`."""

    on_deny: OnDeny = "refuse"
    hold_for: float = DEFAULT_HOLD_SECONDS
    fail_on_deny: bool = False
    kill_after: float | None = None

    @property
    def explains(self) -> bool:
        """Whether unlisted names and ports lead to the broker."""
        return self.on_deny != "refuse"


class Attempt(Struct, frozen=True, omit_defaults=True):
    """This is what an agent tried, as far as a rule can name it. Like requests are one attempt.

    With no method it is a connection: a tunnel if the scheme is https.
    """

    scheme: str
    host: str
    port: int
    method: str | None = None
    path: str | None = None
    capability: str | None = None  # It is set only if the method does not imply it.
