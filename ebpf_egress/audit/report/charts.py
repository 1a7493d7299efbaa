"""Draws the report's charts as inline SVG. Time is in seconds from the run's start."""

from collections.abc import Callable, Sequence

from ebpf_egress.audit.report.markup import Markup, tag
from ebpf_egress.text import duration

Point = tuple[float, float]
VERDICTS = "allow", "would-deny", "deny"

_LEFT, _RIGHT, _TOP, _HEIGHT, _FOOT = 70, 20, 20, 110, 22
_BARS = 90


class _ChartFrame:
    def __init__(self, width: int, span: float, top: float) -> None:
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
        for time in (0, self.span / 2, self.span):
            label = f"{time:.2g}s" if time < 1 else duration(time)
            axes.append(tag("text", label, x=self.x(time), y=_TOP + _HEIGHT + 17, text_anchor="middle"))
        box = f"0 0 {self.width} {_TOP + _HEIGHT + _FOOT}"
        return tag("svg", *axes, *shapes, viewBox=box, role="img", aria_label=title)


def steps(
    title: str, points: Sequence[Point], span: float, top: float, spell: Callable[[float], str]
) -> Markup:
    """Draw a figure that holds its value from one point to the next."""
    frame = _ChartFrame(480, span, top)
    columns = {round(frame.x(time)): frame.y(value) for time, value in points}
    line = f"M{_LEFT} {frame.y(points[0][1])}" + "".join(f"H{x}V{y}" for x, y in columns.items())
    line += f"H{frame.x(span)}"
    area = tag("path", d=f"{line}V{frame.y(0)}H{_LEFT}Z", class_="area")
    return frame.draw(title, spell, area, tag("path", d=line, class_="line"))


def timeline(times: dict[str, Sequence[float]], marks: Sequence[tuple[float, str]], span: float) -> Markup:
    """Draw decisions over time, stacked by verdict, with a labelled line for each mark."""
    counts = [dict.fromkeys(VERDICTS, 0) for _ in range(_BARS)]
    for verdict, moments in times.items():
        for time in moments:
            counts[min(max(int(time / span * _BARS), 0), _BARS - 1)][verdict] += 1
    frame = _ChartFrame(1000, span, max(sum(bar.values()) for bar in counts))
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
