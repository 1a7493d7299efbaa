"""Runs a command through `ebpf-egress run`, in a process of its own: the launcher forks, and takes over
signals.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ebpf_egress import errors
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.status import CommandResult

Stream = int | IO[Any] | None


def run_command(
    command: Sequence[str],
    flags: PolicyFlags,
    user: str | None,
    cwd: str | None,
    env: Mapping[str, str],
    input: bytes | None,
    streams: tuple[Stream, Stream, Stream],
) -> CommandResult:
    with tempfile.TemporaryDirectory(prefix="ebpf-egress-") as folder:
        result, refusal = Path(folder, "result"), Path(folder, "refusal")
        words = [*_words(flags), f"--result-file={result}", f"--refusal-file={refusal}"]
        words += [] if user is None else [f"--user={user}"]
        stdin, stdout, stderr = streams
        # Without -P, Python would import as root from the working folder, which the agent may write to.
        launcher = [sys.executable, "-P", "-m", "ebpf_egress", "run", *words, "--", *command]
        done = subprocess.run(
            launcher, input=input, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=env
        )
        if refusal.exists():
            kind, message = json.loads(refusal.read_bytes())
            raise getattr(errors, kind, errors.EgressError)(message)
        if not result.exists():
            said = (done.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
            raise errors.EgressError(
                f"`ebpf-egress run` exited {done.returncode} with no result: {said or 'see stderr'}"
            )
        status: CommandResult = json.loads(result.read_bytes())
    status["returncode"], status["stdout"], status["stderr"] = done.returncode, done.stdout, done.stderr
    return status


def _words(flags: PolicyFlags) -> Iterator[str]:
    """Spell flags as the command takes them.

    Files are named from this process's folder, not the command's.
    """
    for key, value in flags.items():
        flag = "--contract" if key == "contracts" else f"--{key.replace('_', '-')}"
        values = value if isinstance(value, list | tuple) else [value]
        if value is True:
            yield flag
        elif key == "credentials" and value is not None:
            yield f"{flag}={','.join(map(str, values))}"
        elif value is not None and value is not False:
            is_file = key in ("contracts", "spec")
            yield from (f"{flag}={os.path.abspath(str(one)) if is_file else one}" for one in values)
