"""The table of a budget's dimensions, and the reasons that end a run.

`run` and `status` import this as they start, so it uses neither `typing` nor `dataclasses`.
"""

from enum import Enum

from ebpf_egress.model.reasons import Reason


class Unit(Enum):
    BYTES = "bytes"
    COUNT = "count"
    SECONDS = "seconds"


class Dimension:
    """One thing that a budget limits."""

    def __init__(
        self, name: str, unit: Unit, default: int, exhausted: Reason, flag: str | None = None, help: str = ""
    ) -> None:
        self.name = name
        """Its key in a contract's `budget`, a status and an event. A run that passes it ends with this."""
        self.label = name.replace("_", " ")
        self.unit = unit
        self.default = default
        """The limit of a contract that states none."""
        self.exhausted = exhausted
        """The reason with which the kernel refuses a debit that would pass the limit."""
        self.flag = flag
        """The key of the flag, annotation and client argument that lowers the limit, if there is one."""
        self.help = help


BYTES_OUT = Dimension(
    "bytes_out", Unit.BYTES, 1 << 30, Reason.BYTES_EXHAUSTED, "max_bytes", "bytes out, such as 10MiB"
)
DESTINATIONS = Dimension(
    "destinations",
    Unit.COUNT,
    256,
    Reason.DESTINATIONS_EXHAUSTED,
    "max_destinations",
    "distinct destinations",
)
NAMES = Dimension("names", Unit.COUNT, 4096, Reason.NAMES_EXHAUSTED, "max_names", "distinct names looked up")
WINDOW = Dimension(
    "window", Unit.SECONDS, 24 * 3600, Reason.WINDOW_OVER, "window", "how long the run may last, such as 30m"
)

DIMENSIONS = {dimension.name: dimension for dimension in (BYTES_OUT, DESTINATIONS, NAMES, WINDOW)}

# What a run's `reason` says for each refusal that ends it.
END_REASONS = {dimension.exhausted: dimension.name for dimension in DIMENSIONS.values()} | {
    Reason.RULE_BYTES_EXHAUSTED: "rule_bytes_out",
    Reason.RULE_REQUESTS_EXHAUSTED: "rule_requests",
    Reason.CLASS_BYTES_EXHAUSTED: "class_bytes_out",
    Reason.CLASS_DESTINATIONS_EXHAUSTED: "class_destinations",
}
# After a refusal for one of these, the run is over. `bpf/` has the same set, and a test compares the two.
TERMINAL_REASONS = frozenset({Reason.RUN_ENDED, *END_REASONS})
