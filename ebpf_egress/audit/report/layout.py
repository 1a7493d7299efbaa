"""Holds what the pages share. A page loads nothing and runs nothing."""

from collections.abc import Iterable, Iterator
from importlib.resources import files

from ebpf_egress.audit.report.markup import Markup, tag
from ebpf_egress.model.evidence import ChainCheck

REPEATS_NOTE = "Repeats of a denial are drawn at the totals that first count them, up to a minute later."
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def document(title: str, *parts: Markup) -> str:
    style = Markup(files("ebpf_egress.audit.report").joinpath("report.css").read_text())
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *parts), lang='en')}\n"


def badge(text: str, colour: str) -> Markup:
    return tag("span", text, class_=f"badge {colour}")


def bar(share: float, colour: str = "allow") -> Markup:
    return tag("div", tag("div", style=f"width:{min(share, 1):.1%}"), class_=f"bar {colour}")


def card(name: str, figure: object, *more: Markup) -> Markup:
    return tag("div", tag("span", name, class_="quiet"), tag("b", figure), *more)


def quiet(text: str) -> Markup:
    return tag("p", text, class_="quiet")


def notice(*parts: object) -> Markup:
    return tag("p", *parts, class_="notice")


def chain_notes(chains: Iterable[ChainCheck]) -> Iterator[Markup]:
    """Say of each log that verifies how much of it was checked."""
    return (quiet(f"On {chain['node']}, {chain['message']}.") for chain in chains if chain["ok"])
