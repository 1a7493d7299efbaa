"""Arranges runs as trees of parents and children, and puts their shares into words."""

from __future__ import annotations

from ebpf_egress.audit.describe.status import usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ebpf_egress.model.status import RunStatus, ShareUsage


def as_trees(runs: list[RunStatus]) -> Iterator[tuple[str, str, RunStatus]]:
    """Yield each run after its parent, with what to draw before it and before the lines below it."""
    listed = {run["id"] for run in runs}
    children: dict[str | None, list[RunStatus]] = {}
    for run in runs:
        within = run.get("within")
        children.setdefault(within if within in listed else None, []).append(run)

    def branch(run: RunStatus, first: str, rest: str) -> Iterator[tuple[str, str, RunStatus]]:
        below = children.get(run["id"], [])
        yield first, rest + ("| " if below else "  "), run
        for child in below:
            yield from branch(
                child, *((rest + "`-", rest + "  ") if child is below[-1] else (rest + "|-", rest + "| "))
            )

    for top in children.get(None, []):
        yield from branch(top, "", "")


def share_name(share: ShareUsage) -> str:
    return f"{share['kind']} {share['name']}"


def share_note(share: ShareUsage) -> str:
    """Give what a share has beside bytes and destinations."""
    notes = ["separate" if share["separate"] else "share"]
    notes += [f"requests {usage('requests', share['requests'])}"] if "requests" in share else []
    return ", ".join(notes)
