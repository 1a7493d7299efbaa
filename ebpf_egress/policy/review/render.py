"""Writes a diff as text for a terminal, or Markdown for a pull request."""

import re
from collections.abc import Iterator

from ebpf_egress.policy.review.diff import Change, Diff
from ebpf_egress.text import printable

_UNCHANGED = "Nothing is widened or narrowed."


def as_text(diff: Diff) -> str:
    lines = [] if diff.widened or diff.narrowed else [_UNCHANGED]
    for title, changes in _sections(diff):
        lines.append(f"{title}:")
        for change in changes:
            subject = f'rule "{change.rule}"{_origin(change.included)}: ' if change.rule else ""
            subject += f"{change.destination}: " if change.destination else ""
            lines.append(printable(f"  {subject}{_sentence(change)}"))
    return "\n".join(lines)


def as_markdown(diff: Diff) -> str:
    blocks = [] if diff.widened or diff.narrowed else [_UNCHANGED]
    for title, changes in _sections(diff):
        rows = ["| Rule | Destination | What | Before | After |", "|---|---|---|---|---|"]
        for c in changes:
            rule = code_span(c.rule) + _origin(code_span(c.included))
            cells = (rule, code_span(c.destination), c.aspect, code_span(c.old), code_span(c.new))
            rows.append(f"| {' | '.join(cells)} |")
        blocks += [f"### {title} ({len(changes)})", "\n".join(rows)]
    return "\n\n".join(blocks)


def _sections(diff: Diff) -> Iterator[tuple[str, list[Change]]]:
    titles = ("Widened", "Narrowed", "Other changes")
    return ((title, changes) for title, changes in zip(titles, diff, strict=True) if changes)


def _origin(included: str | None) -> str:
    return f" (from {included})" if included else ""


def _sentence(change: Change) -> str:
    if change.aspect == "destination":
        return f"now reachable ({change.new})" if change.new else f"no longer reachable ({change.old})"
    if change.old is None or change.new is None:
        return f"{change.aspect}: {'added' if change.new else 'removed'} {change.new or change.old}"
    return f"{change.aspect}: {change.old} -> {change.new}"


def code_span(text: str | None) -> str:
    """Wrap text in a code span, so that nothing in a contract can become a link, a mention or a cell."""
    if text is None:
        return ""
    text = printable(text).replace("\\", "\\\\").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
