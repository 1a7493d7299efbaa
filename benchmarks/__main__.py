"""Run benchmarks, print their rows and save them. It exits 1 if one of them could not be measured."""

import argparse
import importlib
import pkgutil
import resource
import sys
import time
import traceback
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.harness import Plan
from benchmarks.harness.results import HEADINGS, LATEST, Results, cells, this_machine

HERE = Path(__file__).parent


def main() -> int:
    modules = [m.name for m in pkgutil.iter_modules([str(HERE)]) if not m.ispkg and m.name != "__main__"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(modules)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="length of one timed load")
    parser.add_argument(
        "--output",
        type=Path,
        default=LATEST,
        help="with names, the file's other benchmarks are kept",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(modules):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}; there are {', '.join(modules)}")
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be more than 0")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = Results(this_machine())
    earlier = Results.load(args.output) if args.names and args.output.exists() else results
    if earlier.machine == results.machine:
        results = earlier
    table = Table(*HEADINGS, caption=results.machine)
    failed = []
    for name in args.names or modules:
        started = time.monotonic()
        results.benchmarks.pop(name, None)
        try:
            module = importlib.import_module(f"benchmarks.{name}")
            if not hasattr(module, "rows"):
                continue
            results.benchmarks[name] = list(module.rows(Plan(args.rounds, args.seconds)))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        for row in results.benchmarks.get(name, ()):
            table.add_row(*cells(row))
        results.save(args.output)
    Console(markup=False, width=None if sys.stdout.isatty() else 180).print(table)
    if failed:
        print(f"Not measured: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


sys.exit(main())
