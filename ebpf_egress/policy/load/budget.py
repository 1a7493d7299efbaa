"""Reads the budget that a file states, and combines it with others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place, Problem, quoted, suggestion
from ebpf_egress.model.dimensions import Dimension
from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.credentials import credential_name
from ebpf_egress.policy.limits import CONTRACT_ORDER, limit_parser, or_infinity
from ebpf_egress.policy.load.shares import read_class_shares
from ebpf_egress.policy.rules import Budget, Rule
from ebpf_egress.policy.shares import spell_class_share, tightest_shares

T = TypeVar("T")

BUDGET_KEYS = (*(dimension.name for dimension in CONTRACT_ORDER), "per", "classes", "credentials")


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
    per: Stated[str] | None = None
    classes: Mapping[ClassShare, Place] = field(default_factory=dict)

    @property
    def keys(self) -> set[str]:
        """The keys of a contract's `budget` that were stated."""
        return {dimension.name for dimension in self.limits} | (
            {"credentials"} if self.credentials else set()
        )

    def applied_to(self, base: Budget) -> Budget:
        """Return `base` with the stated values in place of its own. A share can only be tightened."""
        limits: dict[str, Any] = {dimension.name: stated.value for dimension, stated in self.limits.items()}
        credentials = self.credentials.value if self.credentials else base.credentials
        classes = tightest_shares((*base.classes, *self.classes))
        budget = replace(base, **limits, credentials=credentials, classes=classes)
        return replace(budget, per="task") if self.per and self.per.value == "task" else budget


def read_budget(parent: Fields) -> StatedBudget:
    fields = parent.section("budget", BUDGET_KEYS)
    limits = {
        dimension: Stated(fields.get(dimension.name, limit_parser(dimension)), fields.at(dimension.name))
        for dimension in CONTRACT_ORDER
        if dimension.name in fields
    }
    per = fields.get("per", scalars.one_of(("run", "task")))
    stated = StatedBudget(
        limits, None, Stated(per, fields.at("per")) if per else None, read_class_shares(fields)
    )
    node = fields.nodes.get("credentials")
    if node is None or (isinstance(node.value, str) and node.value.lower() == "unlimited"):
        return stated
    names = fields.each("credentials", credential_name, may_be_empty=not node.is_null)
    return replace(stated, credentials=Stated(names, fields.at("credentials")))


def tightest(budgets: Iterable[StatedBudget]) -> StatedBudget:
    """Return the lowest limit in each dimension, and the credentials that every list has."""
    limits: dict[Dimension, Stated[float | None]] = {}
    credentials = per = None
    classes: dict[ClassShare, Place] = {}
    for budget in budgets:
        classes.update(budget.classes)
        if budget.per and budget.per.value == "task":
            per = budget.per
        for dimension, stated in budget.limits.items():
            if dimension not in limits or or_infinity(stated.value) < or_infinity(limits[dimension].value):
                limits[dimension] = stated
        if budget.credentials:
            names, place = credentials or budget.credentials
            credentials = Stated(tuple(sorted(set(names) & set(budget.credentials.value))), place)
    return StatedBudget(limits, credentials, per, classes)


def unknown_classes(stated: StatedBudget, rules: Iterable[Rule]) -> Iterator[Problem]:
    """Report each share for a class that no rule has. A misspelt one would limit nothing."""
    known = {rule.class_ for rule in rules} if stated.classes else set()
    for share, place in stated.classes.items():
        if share.name not in known:
            hint = suggestion(share.name, known)
            yield Problem(place, f"budget: classes: no rule has the class {quoted(share.name)}{hint}")


def beyond_shares(stated: StatedBudget, base: Budget) -> Iterator[Problem]:
    """Report where a run spec asks for more than its contract, other than in the run's own limits."""
    if stated.per and stated.per.value == "run" and base.per == "task":
        yield Problem(stated.per.place, "per: the contract's budget is per task; a run can only ask for less")
    for share, place in stated.classes.items():
        most = base.class_share(share.name) or share
        asked = ((share.bytes_out, most.bytes_out), (share.destinations, most.destinations))
        if any(limit is not None and limit > or_infinity(ceiling) for limit, ceiling in asked):
            message = f"the class {quoted(share.name)} has {spell_class_share(most)}"
            yield Problem(place, f"{message}; a run can only ask for less")
