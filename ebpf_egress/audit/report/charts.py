"""Draws the report's charts as inline SVG. Time is in seconds from the chart's start."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ebpf_egress.audit.report.markup import Markup, tag
from ebpf_egress.text import duration

VERDICTS = "allow", "would-deny", "deny"

_LEFT, _RIGHT, _TOP, _HEIGHT, _FOOT = 70, 20, 20, 110, 22
_BARS = 90


class Reading(NamedTuple):
    time: float
    value: float
    gradual: bool  # The figure came to this value at unknown moments since the last reading.


def _elapsed(time: float) -> str:
    return f"{time:.2g}s" if time < 1 else duration(time)


class _ChartFrame:
    def __init__(self, width: int, span: float, top: float, when: Callable[[float], str] = _elapsed) -> None:
        self._when = when
        self.width, self.span, self.top = width, span, top or 1

    def x(self, time: float) -> float:
        return round(_LEFT + min(max(time / self.span, 0), 1) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_TOP + (1 - value / self.top) * _HEIGHT, 1)

    def draw(self, title: str, spell: Callable[[float], str], *shapes: Markup) -> Markup:
        axes = []
        for value in (0, self.top):
            y = self.y(value)
            axes.append(tag("line", x1=_LEFT, x2=self.x(self.span), y1=y, y2=y, class_="grid"))
            axes.append(tag("text", spell(value), x=_LEFT - 8, y=y + 4, text_anchor="end"))
        for time, anchor in ((0, "start"), (self.span / 2, "middle"), (self.span, "end")):
            axes.append(
                tag("text", self._when(time), x=self.x(time), y=_TOP + _HEIGHT + 17, text_anchor=anchor)
            )
        box = f"0 0 {self.width} {_TOP + _HEIGHT + _FOOT}"
        return tag("svg", *axes, *shapes, viewBox=box, role="img", aria_label=title)


def steps(
    title: str, points: Sequence[Reading], span: float, top: float, spell: Callable[[float], str]
) -> Markup:
    """Draw a figure that steps at each reading, or slopes to one that is gradual."""
    frame = _ChartFrame(480, span, top)
    columns: dict[int, str] = {}  # Each has the way into that column, and then the last value in it.
    for time, value, gradual in points[1:]:
        x, y = round(frame.x(time)), frame.y(value)
        way_in = columns[x].partition("V")[0] if x in columns else f"L{x} {y}" if gradual else f"H{x}"
        columns[x] = f"{way_in}V{y}"
    line = f"M{_LEFT} {frame.y(points[0].value)}{''.join(columns.values())}"
    line += f"H{frame.x(span)}"
    area = tag("path", d=f"{line}V{frame.y(0)}H{_LEFT}Z", class_="area")
    return frame.draw(title, spell, area, tag("path", d=line, class_="line"))


def timeline(
    times: Mapping[str, Mapping[float, int]],
    marks: Sequence[tuple[float, str]],
    span: float,
    when: Callable[[float], str] = _elapsed,
) -> Markup:
    """Draw decisions over time, stacked by verdict, with a labelled line for each mark."""
    counts = [dict.fromkeys(VERDICTS, 0) for _ in range(_BARS)]
    for verdict, moments in times.items():
        for time, count in moments.items():
            counts[min(max(int(time / span * _BARS), 0), _BARS - 1)][verdict] += count
    frame = _ChartFrame(1000, span, max(sum(bar.values()) for bar in counts), when)
    width = frame.x(span / _BARS) - _LEFT - 2
    shapes = []
    for number, bar in enumerate(counts):
        below = 0
        for verdict, count in bar.items():
            if count:
                top, hint = frame.y(below + count), tag("title", f"{count} {verdict}")
                box = {
                    "x": frame.x(span * number / _BARS),
                    "y": top,
                    "height": max(frame.y(below) - top, 1.5),
                }
                shapes.append(tag("rect", hint, **box, width=width, class_=verdict))
                below += count
    labelled_to = 0.0
    for time, label in marks:
        x = frame.x(time)
        shapes.append(tag("line", x1=x, x2=x, y1=_TOP - 4, y2=frame.y(0), class_="mark"))
        if x > labelled_to:
            shapes.append(tag("text", label, x=min(x, frame.width - 40), y=_TOP - 8, text_anchor="middle"))
            labelled_to = x + 70
    return frame.draw("Decisions over time", lambda count: f"{count:.0f}", *shapes)
