"""Reads the flags that say what follows a denial or the end of a run."""

from typing import get_args

from ebpf_egress.config import scalars
from ebpf_egress.config.sources import quoted
from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.holds import DEFAULT_HOLD_SECONDS, RecoveryOptions
from ebpf_egress.model.status import OnDeny

MAX_HOLD_SECONDS = 24 * 3600
_MODES: dict[str, OnDeny] = {mode: mode for mode in get_args(OnDeny)}


def recovery_options(flags: PolicyFlags) -> RecoveryOptions:
    stated = flags.get("on_deny") or "refuse"
    mode = _MODES.get(stated.strip().lower())
    if mode is None:
        raise InvalidInput(f"--on-deny is {quoted(stated)}; use refuse, explain or hold")
    if mode != "refuse" and flags.get("observe"):
        raise InvalidInput(f"--observe lets denials pass, so there is nothing to {mode}; leave one out")
    hold_for = seconds("hold-for", flags.get("hold_for"))
    if hold_for and mode != "hold":
        raise InvalidInput("--hold-for needs --on-deny hold")
    if hold_for and hold_for > MAX_HOLD_SECONDS:
        raise InvalidInput("--hold-for is at most 24h")
    kill_after = seconds("kill-after", flags.get("kill_after"))
    return RecoveryOptions(
        mode, hold_for or DEFAULT_HOLD_SECONDS, bool(flags.get("fail_on_deny")), kill_after
    )


def seconds(flag: str, text: str | None) -> float | None:
    try:
        return None if text is None else scalars.duration(text)
    except ValueError:
        raise InvalidInput(
            f"--{flag}: {quoted(text or '')}: write a duration such as 90s, 5m or 1h"
        ) from None
