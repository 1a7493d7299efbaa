"""Puts a container under its contract in two steps, which the hook and the runtime share.

`prepare` edits its configuration before it exists. `enforce` attaches while its first process still waits.
"""

import json
import os
from pathlib import Path
from typing import Any

from ebpf_egress.client import calls, containers
from ebpf_egress.config import settings
from ebpf_egress.errors import CannotEnforce, InvalidInput
from ebpf_egress.integrations import images
from ebpf_egress.integrations.annotations import attach_flags, opts_in
from ebpf_egress.integrations.container_trust import ContainerTrust
from ebpf_egress.integrations.placeholders import with_placeholders
from ebpf_egress.model.flags import PolicyFlags

# An OCI configuration or state stays as JSON, so that the fields which we do not know are passed on.
Document = dict[str, Any]

# `prepare` leaves these annotations for the later steps. They are outside the prefix that opts in.
RUN_ID = "ebpf-egress.run-id"
VARIABLES = "ebpf-egress.variables"
# The kernel puts these in every new network namespace once their modules are loaded.
_IDLE_LINKS = {
    "lo",
    "tunl0",
    "sit0",
    "gre0",
    "gretap0",
    "erspan0",
    "ip6tnl0",
    "ip6gre0",
    "ip_vti0",
    "ip6_vti0",
}


def hook(data: bytes, config: str | None) -> str | None:
    """Act on a hook's standard input, and give what it must print, if anything.

    Podman's `precreate` stage gives a configuration and takes one back; `createRuntime` gives a state.
    """
    given = parse_document(data, "standard input")
    if "status" not in given and "process" in given:
        return json.dumps(prepare(given, ".", config) if is_ours(given) else given)
    if not {"id", "pid", "bundle"} <= given.keys():
        raise InvalidInput("the hook takes a container's state or configuration on standard input")
    spec = read_spec(given["bundle"])
    if is_ours(spec):
        if _sends_raw(spec) and _links(given["pid"]) <= _IDLE_LINKS:
            raise CannotEnforce(
                "this container has NET_RAW or NET_ADMIN, and no link yet that the hook could attach to; "
                "drop both capabilities (--cap-drop), or start it with the ebpf-egress runtime"
            )
        enforce(given, spec, config)
    return None


def is_ours(spec: Document) -> bool:
    return opts_in(spec.get("annotations") or {})


def prepare(spec: Document, bundle: str, config: str | None) -> Document:
    """Make the container trust the node's CA and know its run."""
    flags = _flags(spec, config)
    run_id = flags.get("id") or f"r-{os.urandom(6).hex()}"
    trust = ContainerTrust(
        spec, bundle, with_placeholders(calls.trust(within=flags.get("within"), config=config), flags)
    )
    variables = trust.variables | {"EBPF_EGRESS_RUN_ID": run_id}
    return spec | {
        "annotations": spec["annotations"] | {RUN_ID: run_id, VARIABLES: json.dumps(variables)},
        "process": with_variables(spec["process"], variables),
        "mounts": trust.mounts,
    }


def with_variables(process: Document, variables: dict[str, str]) -> Document:
    kept = [entry for entry in process.get("env") or [] if entry.partition("=")[0] not in variables]
    return process | {"env": kept + [f"{name}={value}" for name, value in variables.items()]}


def enforce(state: Document, spec: Document, config: str | None) -> None:
    pid = state["pid"]
    images.refuse_parent_from_image(state["id"], state["bundle"], spec["annotations"])
    if _sends_raw(spec):
        containers.refuse_node_network(pid)
    cgroup = containers.cgroup_of(pid)
    if Path(cgroup, "cgroup.procs").read_text().split() != [str(pid)]:
        raise CannotEnforce(
            f"the container shares {cgroup} with other processes; give it a cgroup of its own"
        )
    # With the container as its task, a restart policy cannot refill a budget that ran out.
    flags: PolicyFlags = {"id": spec["annotations"].get(RUN_ID), "task": state["id"], **_flags(spec, config)}
    calls.attach(flags, pid=pid, sandbox={"container": state["id"]}, config=config)


def read_spec(bundle: str) -> Document:
    return read_document(Path(bundle, "config.json"))


def read_document(path: Path) -> Document:
    try:
        return parse_document(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None


def parse_document(data: bytes, origin: str) -> Document:
    try:
        document = json.loads(data)
    except ValueError as error:
        raise InvalidInput(f"{origin}: not JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInput(f"{origin}: not a JSON object")
    return document


def _flags(spec: Document, config: str | None) -> PolicyFlags:
    return attach_flags(spec["annotations"], settings.load(config).contracts_dir)


def _sends_raw(spec: Document) -> bool:
    capabilities = spec["process"].get("capabilities") or {}
    held = {name.upper().removeprefix("CAP_") for names in capabilities.values() for name in names or []}
    return bool(held & {"NET_RAW", "NET_ADMIN"})


def _links(pid: int) -> set[str]:
    return {
        line.partition(":")[0].strip() for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
    }
