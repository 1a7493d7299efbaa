"""Builds HTML. Whatever is not already `Markup` is escaped as text."""

from collections.abc import Iterable, Sequence
from html import escape

from ebpf_egress.text import printable


class Markup(str):
    pass


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{listed}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else escape(printable(c)) for c in children))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "None.") -> Markup:
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    if not body:
        return tag("p", empty, class_="quiet")
    return tag("table", tag("tr", *(tag("th", header) for header in headers)), *body)
