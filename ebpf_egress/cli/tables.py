"""Prints tables and notes: with rich on a terminal, and as aligned text elsewhere. No cell is ever markup."""

from __future__ import annotations

import sys

from ebpf_egress.text import printable

TYPE_CHECKING = False  # `status` starts too often to import `typing`.
if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_WIDE_TERMINAL = 100


class Cell:
    """`style` is a rich style. On a terminal, a bar for `share` or the text `below` makes a second line."""

    def __init__(self, text: object, style: str = "", share: float | None = None, below: str = "") -> None:
        self.text, self.style, self.share, self.below = printable(text), style, share, printable(below)


class Table:
    def __init__(self, headers: list[str], rows: list[list[object]]) -> None:
        self.headers = headers
        self.rows = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]


def show(parts: list[Cell | Table]) -> None:
    if sys.stdout.isatty():
        console().print(drawn(parts))
        return
    for part in parts:
        if isinstance(part, Cell):
            print(part.text)
        elif part.rows:
            rows = [part.headers, *([cell.text for cell in row] for row in part.rows)]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")


def console() -> Console:
    from rich.console import Console

    return Console()


def drawn(parts: list[Cell | Table]) -> RenderableType:
    from rich import table
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    bar = 14 if console().width >= _WIDE_TERMINAL else 9

    def draw(cell: Cell) -> RenderableType:
        if cell.share is None:
            return Text("\n".join(filter(None, (cell.text, cell.below))), cell.style)
        colour = cell.style or "green"
        gauge = table.Table.grid()
        gauge.add_column(overflow="fold")
        gauge.add_row(Text(cell.text))
        gauge.add_row(ProgressBar(1, cell.share, bar, complete_style=colour, finished_style=colour))
        return gauge

    shown: list[RenderableType] = []
    for part in parts:
        if isinstance(part, Cell):
            shown.append(draw(part))
        elif part.rows:
            columns = (table.Column(header, overflow="fold") for header in part.headers)
            grid = table.Table(*columns, box=None, pad_edge=False, header_style="dim")
            for row in part.rows:
                grid.add_row(*map(draw, row))
            shown += [Text(), grid]
    return Group(*shown)
