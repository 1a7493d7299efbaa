"""Runs many command lines in one process, through the installed entry point, to save the start-up time."""

import contextlib
import io
import json
import sys
from importlib.metadata import entry_points

main = entry_points(group="console_scripts")["ebpf-egress"].load()


def run(words):
    sys.argv = ["ebpf-egress", *map(str, words)]
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
    return {
        "exit": status,
        "stdout": out.buffer.getvalue().decode(),
        "stderr": err.buffer.getvalue().decode(),
    }


print(json.dumps([run(words) for words in json.load(sys.stdin)]))
