"""Fuzz one target with atheris: python -m tests.support.fuzz.harness NAME SECONDS

A target is a file `fuzz_NAME.py` here, with `SEEDS` (a list of bytes) and `check(data)`, which raises on a
bug. An input that fails or stalls is saved in `findings/NAME/`, where the ordinary tests replay it.
"""

import importlib
import sys
from pathlib import Path

from tests.support.paths import REPOSITORY

HERE = Path(__file__).parent
TARGETS = sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.py"))
STALL_SECONDS = 20


def load(name):
    return importlib.import_module(f"tests.support.fuzz.fuzz_{name}")


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["ebpf_egress", "dnslib", "yaml"]):
        target = load(name)
    corpus, findings = REPOSITORY / ".cache/fuzz" / name, HERE / "findings" / name
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-timeout={STALL_SECONDS}", f"-artifact_prefix={findings}/"]
    atheris.Setup([name, *options, str(corpus)], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(sys.argv[1], int(sys.argv[2]))
