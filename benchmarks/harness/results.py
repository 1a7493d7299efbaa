"""Results are kept as a JSON file, and shown as the cells of a table."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from benchmarks.harness.measure import Row

VERSION = 1
LATEST = Path(__file__).parents[2] / ".cache" / "results.json"
HEADINGS = ("Work", "Ours", "Beside", "Ratio", "Target")


@dataclass
class Results:
    machine: str
    benchmarks: dict[str, list[Row]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        if saved["version"] != VERSION:
            raise ValueError(f"{path} has version {saved['version']}; this harness reads {VERSION}")
        rows = {name: [Row(**row) for row in rows] for name, rows in saved["benchmarks"].items()}
        return cls(saved["machine"], rows)

    def save(self, path: Path) -> None:
        text = json.dumps({"version": VERSION} | asdict(self), indent=1)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(re.sub(r"\[[-+\d.e,\s]+\]", _on_one_line, text) + "\n")


def this_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}"
    )


def cells(row: Row) -> tuple[str, ...]:
    """Cells show medians. The interval is that of the ratio, or of our figure if there is no peer."""
    ours = f"{number(median(row.ours))} {row.unit}"
    beside = ratio = target = ""
    low, high = row.interval
    if row.beside:
        beside = f"{row.beside}: {number(median(row.theirs))}"
        digits = 3 if len(row.ratios) >= 100 else 2
        ratio = f"{row.figure:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"
    elif len(row.ours) > 1:
        ours += f" ({number(low)} to {number(high)})"
    if row.met is not None:
        bound = f"≥ {row.at_least:g}" if row.at_least is not None else f"≤ {row.at_most:g}"
        target = f"{bound}{'x' if row.beside else ' ' + row.unit}, {'met' if row.met else 'missed'}"
    return row.work, ours, beside, ratio, target


def number(value: float) -> str:
    """Format a figure with three significant digits."""
    return f"{float(f'{value:.3g}'):,.10g}"


def _on_one_line(figures: re.Match[str]) -> str:
    return json.dumps([float(f"{figure:.6g}") for figure in json.loads(figures[0])])
