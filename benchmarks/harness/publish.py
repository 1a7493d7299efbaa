"""Put saved results into docs/performance.md, as its tables and its plot."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.harness.measure import Row
from benchmarks.harness.results import HEADINGS, LATEST, Results, cells

DOCS = Path(__file__).parents[2] / "docs"
START, END = "<!-- results: written by `make bench-docs` -->", "<!-- end of results -->"
# The page leads with the rows whose work, a slash and peer start so.
LEADING = (
    "`git clone`",
    "`pip install`",
    "`npm install`",
    "A streamed conversation",
    "`run -- true`",
    "A run's first inspected request, sent at once",
    "Inspected requests, each URL new/Squid",
    "Bulk TCP upload/",
    "New connections/",
    "Cached lookups",
    "Idle CPU",
    "Locked map memory, idle/",
)
MET, MISSED = "#1f6f8b", "#c8501e"


def table(rows: list[Row]) -> str:
    """Columns that no row uses are left out."""
    body = [cells(row) for row in rows]
    used = [column for column in range(len(HEADINGS)) if any(line[column] for line in body)]
    lines = [HEADINGS, ("---",) * len(HEADINGS), *body]
    return "\n".join(f"| {' | '.join(line[column] for column in used)} |" for line in lines)


def plot(rows: list[Row], path: Path) -> None:
    """Ratios are shown as speeds, so that further right is better in every row."""
    figure = Figure(figsize=(10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        power = 1 if row.at_least else -1
        colour = MET if row.met else MISSED
        axes.plot(
            [max(end, 0.01) ** power for end in row.interval], [place] * 2, color=colour, alpha=0.4, lw=3
        )
        axes.plot(row.figure**power, place, "o", color=colour)
        axes.plot((row.at_least or row.at_most or 1) ** power, place, "k|", markersize=13)
    axes.set_yticks(range(len(rows)), [f"{row.work} / {row.beside}".replace("`", "") for row in rows])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.2g}x")
    axes.set_xlabel("Our speed as a multiple of the other's (right is faster)")
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    keys = [
        Line2D([], [], color=MET, marker="o", label="median and interval: met"),
        Line2D([], [], color=MISSED, marker="o", label="missed"),
        Line2D([], [], color="k", marker="|", markersize=13, linestyle="", label="target"),
    ]
    figure.legend(handles=keys, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=LATEST)
    path = parser.parse_args().results
    if not path.exists():
        parser.error(f"{path} does not exist: run `make bench` first")
    results = Results.load(path)
    page = DOCS / "performance.md"
    before, _, after = re.split(f"{re.escape(START)}|{re.escape(END)}", page.read_text())
    described = re.findall(r"^\| `(\w+)` \|", after, re.MULTILINE)  # The table of methods sets the order.
    names = dict.fromkeys([*described, *results.benchmarks])
    rows = [row for name in names for row in results.benchmarks.get(name, ())]
    leading = [row for start in LEADING for row in rows if f"{row.work}/{row.beside}".startswith(start)]
    rest = [row for row in rows if row not in leading]
    plot([row for row in leading if row.beside and row.met is not None], DOCS / "performance.png")
    parts = (
        START,
        f"Measured on {results.machine}.",
        table(leading),
        "![Each ratio beside its target](performance.png)",
        "### Other figures",
        table([row for row in rest if row.beside]),
        table([row for row in rest if not row.beside]),
        END,
    )
    page.write_text(before + "\n\n".join(parts) + after)


if __name__ == "__main__":
    main()
