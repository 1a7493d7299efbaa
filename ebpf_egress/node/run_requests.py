"""From a caller's flags to an order for a run."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import TypeVar

import orjson

from ebpf_egress.config.settings import Settings
from ebpf_egress.errors import InvalidInput
from ebpf_egress.node.control import Caller
from ebpf_egress.policy.load import assemble
from ebpf_egress.runs.records import Json
from ebpf_egress.runs.starting import RunRequest

T = TypeVar("T")

PARSED_ON_THE_LOOP = 16 << 10
TEXT_LIMIT = 256
_NARROWING = ("reach", "credentials", "identity", "max_destinations", "max_bytes", "window")


async def parsed(caller: Caller, parse: Callable[[], T]) -> T:
    """A large contract must not hold up every other run's lookups."""
    return parse() if caller.size <= PARSED_ON_THE_LOOP else await asyncio.to_thread(parse)


def text(flags: Json, key: str) -> str | None:
    value = flags.get(key)
    if value is not None and not (isinstance(value, str) and 0 < len(value.strip()) <= TEXT_LIMIT):
        raise InvalidInput(f"--{key.replace('_', '-')} takes 1 to {TEXT_LIMIT} characters")
    return value and value.strip()


def authorization(caller: Caller, by: object, ticket: object) -> Json:
    stated = {"by": by or "", "ticket": ticket or ""}
    return {key: text(stated, key) for key in stated} | caller.fields()


async def order_from(caller: Caller, flags: Json, settings: Settings, now: float) -> RunRequest:
    policy = None
    if flags.get("id") is None or any(flags.get(key) for key in ("contracts", "spec", "allow", *_NARROWING)):
        policy = await parsed(caller, lambda: assemble.assemble(flags, caller.read, now, settings.require))
    run_id, task, on_terminal = (text(flags, key) for key in ("id", "task", "on_terminal"))
    return RunRequest(policy, run_id, task, on_terminal, observe=bool(flags.get("observe")))


def digest(order: RunRequest) -> str:
    """The same for an `attach` that is repeated."""
    asked = [order.policy and order.policy.hash, order.task, order.on_terminal, order.observe]
    return hashlib.sha256(orjson.dumps(asked)).hexdigest()
