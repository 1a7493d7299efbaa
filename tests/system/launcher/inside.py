"""This runs inside a sandbox. It tries each command and client function, and prints how each ended."""

import contextlib
import functools
import io
import json
import sys

from ebpf_egress import client
from ebpf_egress.cli.main import main

AUTHORITY = {"by": "dana", "ticket": "OPS-1"}
FUNCTIONS = {
    "attach": functools.partial(client.attach, container="box", allow=["a.test"]),
    "events": client.events,
    "narrow": functools.partial(client.narrow, "r", ["a"]),
    "status": client.status,
    "pending": client.pending,
    "open": functools.partial(client.open, allow=["a.test"]),
    **{
        name: functools.partial(getattr(client, name), "r", **AUTHORITY)
        for name in ("widen", "reauthorize", "approve", "reject")
    },
    **{
        name: functools.partial(getattr(client, name), "r")
        for name in ("wait", "finish", "revoke", "detach", "reconcile")
    },
}


def command(line):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        return main(line.split()), said.getvalue()


def function(call):
    try:
        return 0, str(call())
    except client.EgressError as error:
        return error.exit_code, str(error)


if __name__ == "__main__":
    outcomes = {line: command(line) for line in sys.argv[1:]}
    print(json.dumps(outcomes | {f"client.{name}": function(call) for name, call in FUNCTIONS.items()}))
