"""Puts a run's state, budget and destinations into words.

`status` imports this as it starts, so it imports neither `typing` nor msgspec.
"""

from __future__ import annotations

from ebpf_egress.model.dimensions import DIMENSIONS, Unit
from ebpf_egress.text import duration, size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebpf_egress.model.status import Endpoint, FailureTotal, ServiceLoss, Usage


def host_port(host: str | None, ip: str | None, port: int | None) -> str:
    """Give `host:port`, with the address if the name is unknown. A lookup has no port."""
    name = host or ip or "-"
    if not port:
        return name
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def place(row: Endpoint) -> str:
    """Give `host:port` for a row of a run's totals."""
    return host_port(row["host"], row["ip"], row["port"])


def label(dimension: str) -> str:
    """Give a dimension's name in words. One that a later release added is shown as it is spelt."""
    return DIMENSIONS[dimension].label if dimension in DIMENSIONS else dimension


def amount(dimension: str, value: float | None) -> str:
    if value is None:
        return "unlimited"
    unit = DIMENSIONS[dimension].unit if dimension in DIMENSIONS else Unit.COUNT
    if unit is Unit.BYTES:
        return size(value)
    return duration(value) if unit is Unit.SECONDS else str(value)


def usage(dimension: str, figure: Usage) -> str:
    return f"{amount(dimension, figure['used'])} of {amount(dimension, figure['limit'])}"


def service_lost(losses: list[ServiceLoss]) -> str:
    """Say for how long and why a run had no lookups and no inspected requests."""
    return ", ".join(f"{duration(loss['seconds'])} ({loss['cause']})" for loss in losses)


def failure(row: FailureTotal) -> tuple[str, str]:
    """Give a line that says what failed and why, and one with the remedy."""
    times = f", {row['count']} times" if row["count"] > 1 else ""
    where = f" {place(row)}" if row["host"] or row["ip"] else ""
    cause = f": {row['cause']}" if row["cause"] else ""
    return f"failed{where} ({row['reason']}{times}){cause}", f"  remedy: {row['remedy']}"


def state(name: str, reason: str | None) -> str:
    return f"{name} ({reason})" if reason else name
