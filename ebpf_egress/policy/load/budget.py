"""Reads the budget that a file states, and combines it with others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place
from ebpf_egress.model.dimensions import Dimension
from ebpf_egress.policy.limits import CONTRACT_ORDER, limit_parser, or_infinity
from ebpf_egress.policy.load.credential import credential_name
from ebpf_egress.policy.rules import Budget

T = TypeVar("T")

BUDGET_KEYS = (*(dimension.name for dimension in CONTRACT_ORDER), "credentials")


class Stated(NamedTuple, Generic[T]):
    """A value that somebody wrote down, and where they wrote it."""

    value: T
    place: Place


StatedLimits = Mapping[Dimension, Stated[float | None]]


@dataclass(frozen=True)
class StatedBudget:
    """The parts of a budget that a file or the flags state. It holds no defaults."""

    limits: StatedLimits = field(default_factory=dict)
    credentials: Stated[tuple[str, ...]] | None = None

    @property
    def keys(self) -> set[str]:
        """The keys of a contract's `budget` that were stated."""
        return {dimension.name for dimension in self.limits} | (
            {"credentials"} if self.credentials else set()
        )

    def applied_to(self, base: Budget) -> Budget:
        """Return `base` with the stated values in place of its own."""
        limits: dict[str, Any] = {dimension.name: stated.value for dimension, stated in self.limits.items()}
        credentials = self.credentials.value if self.credentials else base.credentials
        return replace(base, **limits, credentials=credentials)


def read_budget(parent: Fields) -> StatedBudget:
    fields = parent.section("budget", BUDGET_KEYS)
    limits = {
        dimension: Stated(fields.get(dimension.name, limit_parser(dimension)), fields.at(dimension.name))
        for dimension in CONTRACT_ORDER
        if dimension.name in fields
    }
    node = fields.nodes.get("credentials")
    if node is None or (isinstance(node.value, str) and node.value.lower() == "unlimited"):
        return StatedBudget(limits)
    names = fields.each("credentials", credential_name, may_be_empty=not node.is_null)
    return StatedBudget(limits, Stated(names, fields.at("credentials")))


def tightest(budgets: Iterable[StatedBudget]) -> StatedBudget:
    """Return the lowest limit in each dimension, and the credentials that every list has."""
    limits: dict[Dimension, Stated[float | None]] = {}
    credentials = None
    for budget in budgets:
        for dimension, stated in budget.limits.items():
            if dimension not in limits or or_infinity(stated.value) < or_infinity(limits[dimension].value):
                limits[dimension] = stated
        if budget.credentials:
            names, place = credentials or budget.credentials
            credentials = Stated(tuple(sorted(set(names) & set(budget.credentials.value))), place)
    return StatedBudget(limits, credentials)
