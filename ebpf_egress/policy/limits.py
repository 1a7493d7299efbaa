"""Reads, writes and compares a budget's limits, each by the unit of its dimension."""

import math
from collections.abc import Callable
from dataclasses import fields

from ebpf_egress import text
from ebpf_egress.config import scalars
from ebpf_egress.model.dimensions import DIMENSIONS, Dimension, Unit
from ebpf_egress.policy.rules import Budget

_BUDGET_FIELDS = [field.name for field in fields(Budget)]
# Messages and diffs list the dimensions in this order. One that `Budget` lacks fails here, on import.
CONTRACT_ORDER = sorted(DIMENSIONS.values(), key=lambda dimension: _BUDGET_FIELDS.index(dimension.name))

_PARSERS: dict[Unit, Callable[[str], float]] = {
    Unit.BYTES: scalars.size,
    Unit.COUNT: scalars.count,
    Unit.SECONDS: scalars.duration,
}


def limit_parser(dimension: Dimension) -> Callable[[str], float | None]:
    """Return the function that reads a limit of this dimension. It gives None for "unlimited"."""
    return scalars.limit(_PARSERS[dimension.unit])


def spell_limit(dimension: Dimension, limit: float | None) -> str:
    """Write a limit as a contract would."""
    if limit is None:
        return "unlimited"
    match dimension.unit:
        case Unit.BYTES:
            return scalars.exact_size(int(limit))
        case Unit.COUNT:
            return str(limit)
        case Unit.SECONDS:
            return text.duration(limit) if limit == int(limit) else f"{limit}s"


def or_infinity(limit: float | None) -> float:
    """Turn an absent limit or expiry into infinity, so that it can be compared with others."""
    return math.inf if limit is None else limit
