import json
from textwrap import dedent
from typing import NamedTuple

import pytest

from ebpf_egress.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, after writing `files` there."""
    monkeypatch.chdir(tmp_path)

    def run(*words, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(dedent(text))
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run
