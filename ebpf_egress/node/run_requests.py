"""Turns a caller's flags into a request for a run."""

import asyncio
import hashlib
from typing import get_args

import msgspec
import orjson

from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.status import OnTerminal
from ebpf_egress.node.control import TEXT_LIMIT, Caller
from ebpf_egress.node.recovery_flags import recovery_options
from ebpf_egress.policy import family
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.load.contract import node_deny
from ebpf_egress.runs.admission import RunRequest, Within
from ebpf_egress.runs.changes import prepared
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval, Operator

# Larger contracts are parsed in a thread, so that they do not hold up every other run's lookups.
PARSED_ON_THE_LOOP = 16 << 10
RULES_ON_THE_LOOP = 100
_POLICY_FLAGS = (
    *("contracts", "spec", "presets", "allow", "reach", "credentials", "identity"),
    *(dimension.flag for dimension in DIMENSIONS.values() if dimension.flag),
)
_ACTIONS: dict[str, OnTerminal] = {action: action for action in get_args(OnTerminal)}


def required_text(flag: str, value: str | None) -> str:
    if not value or not 0 < len(value.strip()) <= TEXT_LIMIT:
        raise InvalidInput(f"--{flag} takes 1 to {TEXT_LIMIT} characters")
    return value.strip()


def optional_text(flag: str, value: str | None) -> str | None:
    return None if value is None else required_text(flag, value)


def stated_text(flag: str, value: str | None) -> str:
    """Read --by or --ticket. A command that was pasted as a notification gave it names nobody."""
    text = required_text(flag, value)
    if text in ("WHO", "TICKET"):
        raise InvalidInput(f"--{flag} is still the placeholder {text}; put the real one there")
    return text


def operator(caller: Caller) -> Operator:
    return Operator(caller.uid, caller.sudo_uid)


def approval(caller: Caller, by: str | None, ticket: str | None) -> Approval:
    return Approval(stated_text("by", by), stated_text("ticket", ticket), operator(caller), caller.call_id)


async def run_request(
    caller: Caller, flags: PolicyFlags, settings: Settings, now: float, parent: Run | None
) -> RunRequest:
    inherited = parent.policy if parent else None

    def parse() -> family.ChildPolicy:
        if parent and inherited:
            policy, origins = family.child_policy(inherited, parent.id, flags, caller.read, now)
            return family.ChildPolicy(prepared(policy), origins)
        policy = assemble(flags, caller.read, now, settings.require).denying(node_deny(settings.deny))
        return family.ChildPolicy(prepared(policy), {})

    policy = within = None
    if parent or flags.get("id") is None or any(map(flags.get, _POLICY_FLAGS)):
        small = (
            caller.size <= PARSED_ON_THE_LOOP
            and len(inherited.rules if inherited else ()) <= RULES_ON_THE_LOOP
        )
        policy, origins = parse() if small else await asyncio.to_thread(parse)
        if parent and inherited:
            within = Within(parent.id, origins, family.differing(policy.budget, inherited.budget))
    if parent and flags.get("observe") and not parent.record.observe:
        raise InvalidInput(f"run {parent.id} is enforced, so its child cannot --observe")
    action = optional_text("on-terminal", flags.get("on_terminal"))
    if action and action not in _ACTIONS:
        raise InvalidInput(f'on-terminal is "{action}"; use kill, freeze or isolate')
    return RunRequest(
        policy,
        optional_text("id", flags.get("id")),
        optional_text("task", flags.get("task")),
        _ACTIONS[action] if action else None,
        bool(flags.get("observe")),
        caller.call_id,
        recovery=recovery_options(flags),
        within=within,
    )


def digest(request: RunRequest) -> str:
    """Give the same text for an `attach` that is repeated. Records hold it, so it must not change."""
    asked = [request.policy and request.policy.hash, request.task, request.on_terminal, request.observe]
    asked += [request.within.parent] if request.within else []
    options = msgspec.to_builtins(request.recovery)
    return hashlib.sha256(orjson.dumps([*asked, options] if options else asked)).hexdigest()
