"""Wraps runc or crun, for engines that take no hooks.

It attaches at `start`: Docker 28 makes a container's network only after `create` has returned.
"""

import itertools
import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import NoReturn

from ebpf_egress.errors import CannotEnforce, EgressError
from ebpf_egress.integrations import oci
from ebpf_egress.integrations.annotations import CONTRACT

RUNTIME_SECONDS = 30
_VALUED_OPTIONS = {
    "--root",
    "--log",
    "--log-format",
    "--log-level",
    "--criu",
    "--rootless",
    "--cgroup-manager",
}


def wrap(runtime: str, words: list[str], contract: str | None, config: str | None) -> NoReturn:
    """Do our part of this call of the runtime, then become the runtime."""
    options, command = _split(words)
    try:
        program = shutil.which(runtime)
        if not program:
            raise EgressError(f'the runtime "{runtime}" is not installed; name another with --runtime')
        if command and not {"--help", "-h"} & set(command):
            _before(command, [program, *options], contract, config)
    except EgressError as error:
        _report(error, options)
        raise
    os.execv(program, [program, *words])


def _before(command: list[str], runtime: list[str], contract: str | None, config: str | None) -> None:
    if command[0] in ("create", "run", "restore"):
        bundle = _value(command, "--bundle", "-b") or "."
        spec = oci.read_spec(bundle)
        if contract:
            spec["annotations"] = (spec.get("annotations") or {}) | {CONTRACT: contract}
        if not oci.is_ours(spec):
            return
        if command[0] != "create":
            raise CannotEnforce(f'"{command[0]}" leaves no moment to attach in; use "create", then "start"')
        Path(bundle, "config.json").write_text(json.dumps(oci.prepare(spec, bundle, config)))
    elif command[0] == "start":
        state = _state(runtime, command[-1])
        if oci.is_ours(state) and state["status"] == "created":
            oci.enforce(state, oci.read_spec(state["bundle"]), config)
    elif command[0] == "exec" and (file := _value(command, "--process", "-p")):
        # The engine builds this process from its own copy of the configuration, which `create` never saw.
        state = _state(runtime, command[-1])
        if oci.is_ours(state) and (variables := state["annotations"].get(oci.VARIABLES)):
            process = oci.with_variables(oci.read_document(Path(file)), json.loads(variables))
            Path(file).write_text(json.dumps(process))


def _state(runtime: list[str], container: str) -> oci.Document:
    try:
        done = subprocess.run([*runtime, "state", container], capture_output=True, timeout=RUNTIME_SECONDS)
    except subprocess.TimeoutExpired:
        raise EgressError(f"{runtime[0]} gave no state for {container} in {RUNTIME_SECONDS} s") from None
    if done.returncode:
        raise EgressError(
            f"no state for container {container}: {done.stderr.decode(errors='replace').strip()}"
        )
    return oci.parse_document(done.stdout, f"{runtime[0]} state")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Separate the runtime's global options from its command and all that follows."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if "--" + words[at].lstrip("-") in _VALUED_OPTIONS else 1
    return words[:at], words[at:]


def _value(words: list[str], *names: str) -> str | None:
    """Find an option's value, in any spelling that Go's flag parser takes."""
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if name.startswith("-") and name.lstrip("-") in [known.lstrip("-") for known in names]:
            return value if equals else following
    return None


def _report(error: EgressError, options: list[str]) -> None:
    """An engine shows its user the last error in the runtime's log, and not our standard error."""
    log = _value(options, "--log")
    if log and _value(options, "--log-format") == "json":
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        with open(log, "a") as file:
            print(json.dumps({"level": "error", "msg": f"ebpf-egress: {error}", "time": now}), file=file)
