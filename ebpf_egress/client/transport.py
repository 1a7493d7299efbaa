"""Exchanges one JSON line each way with the daemon. Every command imports this, so it stays light."""

from __future__ import annotations

import json
import os

from ebpf_egress import errors
from ebpf_egress.client.connection import connect, find_state_dir
from ebpf_egress.client.inside import refuse_inside_sandbox
from ebpf_egress.config.files import read_sources
from ebpf_egress.errors import DaemonDown, EgressError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 1
MESSAGE_LIMIT = 64 << 20
ANSWER_SECONDS = 120
FINISH_SECONDS = 420  # A run may first drain for five minutes.
# A daemon may die, or exit for being idle, before it answers. A call that may start one is then sent again.
USUAL_ATTEMPTS = 3
ATTEMPTS = {"wait": 1000, "finish": 10}


def call(op: str, *, start: bool = False, config: str | None = None, **args: Any) -> Any:
    """Send one call and give its result. Other packages use the typed functions of `calls` instead.

    With `start`, a daemon is started if none is up. The files that it asks for are read and sent.
    Every attempt carries the same `call_id`, by which the daemon knows a call that it has already applied.
    """
    refuse_inside_sandbox(config)
    state_dir = find_state_dir(config)
    # `call_id` is outside `args`, because older daemons refuse an argument that they do not know.
    request: dict[str, Any] = {
        "v": VERSION,
        "op": op,
        "args": args,
        "files": {},
        "call_id": os.urandom(16).hex(),
    }
    flags = args.get("flags") or {}
    for path in (*(flags.get("contracts") or ()), *filter(None, [flags.get("spec")])):
        request["files"][str(path)] = _read(str(path))
    attempts = ATTEMPTS.get(op, USUAL_ATTEMPTS) if start else 1
    while True:
        try:
            answer = _exchange(state_dir, request, config, start)
        except DaemonDown:
            attempts -= 1
            if attempts:
                continue
            raise
        if "need" not in answer:
            break
        path = answer["need"]
        try:
            request["files"][path] = _read(path)
        except errors.InvalidInput as error:
            if path in request.setdefault("unreadable", {}):
                raise  # An older daemon asks again.
            request["unreadable"][path] = str(error)  # The daemon knows the line that names it.
    if "error" in answer:
        raise getattr(errors, answer["error"], EgressError)(answer["message"])
    return answer["result"]


def _read(path: str) -> list[tuple[str, str]]:
    return [(name, data.decode("latin-1")) for name, data in read_sources(path)]


def _exchange(state_dir: str, request: dict[str, Any], config: str | None, start: bool) -> Any:
    line = json.dumps(request, default=os.fspath).encode() + b"\n"
    if len(line) > MESSAGE_LIMIT:
        raise errors.InvalidInput(f"the policy files come to more than {MESSAGE_LIMIT >> 20} MiB")
    link = connect(state_dir)
    if link is None and start:
        from ebpf_egress.client.autostart import autostart

        link = autostart(config)
    if link is None:
        raise DaemonDown(f"no daemon is running for {state_dir}; start one with `ebpf-egress daemon`")

    pieces = []
    try:
        link.settimeout(_patience(request["op"]))
        link.sendall(line)
        while piece := link.recv(1 << 16):
            pieces.append(piece)
    except TimeoutError:
        raise EgressError(f"the daemon did not answer within {_patience(request['op'])} s") from None
    except ConnectionError:
        pass  # An answer may have come first.
    finally:
        link.close()
    if not pieces or not pieces[-1].endswith(b"\n"):
        raise DaemonDown("the daemon stopped before it answered")
    return json.loads(b"".join(pieces))


def _patience(op: str) -> float | None:
    return {"wait": None, "finish": FINISH_SECONDS}.get(op, ANSWER_SECONDS)
