"""Puts a systemd unit under its contract. `configs/systemd/enforce.conf` has each start wait for this."""

import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping

from ebpf_egress.client import calls
from ebpf_egress.errors import CannotEnforce, DaemonDown, EgressError, InvalidInput
from ebpf_egress.integrations.kubernetes import files
from ebpf_egress.integrations.placeholders import with_placeholders
from ebpf_egress.kernel import mounts
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.replies import TrustReply
from ebpf_egress.model.status import INVOCATION_LABEL, Labels, RunStatus

UNITS_FOLDER = "/run/ebpf-egress-units"
SYSTEMCTL_SECONDS = 30
# A start outlasts a restart of the daemon, and refused ones come too slowly to reach the default start limit.
DAEMON_SECONDS = 5
POLL_SECONDS = 0.1
_NAME = re.compile(r"[\w:.\\@-]{1,251}", re.ASCII)
_LATER_COMMANDS = ("ExecReload", "ExecStop")
_PROPERTIES = ("Id", "ControlGroup", "InvocationID", "RemainAfterExit", "ExecCondition", "ExecStopPost")

# A property that is a list of commands has one value for each.
UnitProperties = Mapping[str, list[str]]


def attach(name: str, flags: PolicyFlags) -> RunStatus:
    """Enforce on a unit's cgroup, and write the variables and trust stores that the drop-in gives it."""
    unit = _show(name)
    name, cgroup = "".join(unit["Id"]), "".join(unit["ControlGroup"])
    if not cgroup:
        raise EgressError(f"the unit {name} is not running")
    labels: Labels = {"unit": name}
    if _has_drop_in(unit):
        _refuse_unenforced_commands(name, unit)
        labels[INVOCATION_LABEL] = "".join(unit["InvocationID"])
    # With the unit as its task, `Restart=` cannot refill a budget that ran out.
    flags = flags | {"task": flags.get("task") or name}
    trust, status = _attach_once_daemon_is_up(flags, mounts.cgroup_root() + cgroup, labels)
    if status["state"] != "active":  # The cgroup has outlived the last start, and so has its run.
        raise CannotEnforce(
            f"the cgroup of {name} belongs to run {status['id']} ({status['state']}); "
            "`reauthorize` it, or end the processes that are left in the cgroup"
        )
    try:
        _share_trust(name, with_placeholders(trust, flags), status["id"])
    except OSError as error:
        raise CannotEnforce(f"cannot give {name} the node's CA: {error}") from None
    return status


def _show(name: str) -> UnitProperties:
    if not _NAME.fullmatch(name):
        raise InvalidInput(f'"{name}" is not the name of a systemd unit')
    command = ["systemctl", "show", f"--property={','.join(_PROPERTIES + _LATER_COMMANDS)}", "--", name]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SYSTEMCTL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EgressError(f"cannot ask systemd about {name}: {error}") from None
    if done.returncode:
        raise EgressError(f"cannot ask systemd about {name}: {done.stderr.strip()}")
    unit: dict[str, list[str]] = defaultdict(list)
    for line in done.stdout.splitlines():
        key, _, value = line.partition("=")
        unit[key] += [value] if value else []
    return unit


def _has_drop_in(unit: UnitProperties) -> bool:
    return any(map(_is_our_condition, unit["ExecCondition"]))


def _is_our_condition(command: str) -> bool:
    return " attach --unit " in command


def _refuse_unenforced_commands(name: str, unit: UnitProperties) -> None:
    if not _is_our_condition(unit["ExecCondition"][0]):
        raise CannotEnforce(
            f"{name} has an ExecCondition= that runs before ours, and so unenforced; "
            "in the drop-in, clear the list with an empty ExecCondition= and repeat that command after ours"
        )
    if any(UNITS_FOLDER not in command for command in unit["ExecStopPost"]):
        raise CannotEnforce(
            f"{name} has an ExecStopPost=, which systemd runs unenforced after a start that is refused; "
            "use ExecStop="
        )
    later = [key for key in _LATER_COMMANDS if unit[key]]
    if later and unit["RemainAfterExit"] == ["yes"]:
        raise CannotEnforce(
            f"{name} has RemainAfterExit=yes, so systemd would run its {later[0]}= in a new cgroup, "
            "unenforced; remove one of the two"
        )


def _attach_once_daemon_is_up(
    flags: PolicyFlags, cgroup: str, labels: Labels
) -> tuple[TrustReply, RunStatus]:
    """No daemon is autostarted, since it would be killed with the transient unit that this runs in."""
    deadline = time.monotonic() + DAEMON_SECONDS
    while True:
        try:
            return calls.trust(), calls.attach(flags, cgroup=cgroup, sandbox=labels)
        except DaemonDown:
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def _share_trust(name: str, trust: TrustReply, run_id: str) -> None:
    """Only root may write here, because systemd gives these variables to commands that run as root too."""
    os.makedirs(UNITS_FOLDER, exist_ok=True)
    os.chmod(UNITS_FOLDER, 0o755)
    for store, source in trust["files"].items():
        with open(source, "rb") as file:
            content = file.read()
        if files.read(f"{UNITS_FOLDER}/{store}") != content:  # Another unit may be mounting it just now.
            files.replace(f"{UNITS_FOLDER}/{store}", content)
    variables = {key: value.replace("{dir}", UNITS_FOLDER) for key, value in trust["env"].items()}
    variables["EBPF_EGRESS_RUN_ID"] = run_id
    lines = "".join(f"{key}={value}\n" for key, value in variables.items())
    files.replace(f"{UNITS_FOLDER}/{name}.env", lines.encode())
