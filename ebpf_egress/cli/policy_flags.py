"""Defines the flags that choose a command's policy. `run` imports this, so it imports nothing heavy."""

from __future__ import annotations

import argparse

from ebpf_egress.model.dimensions import DIMENSIONS, Unit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebpf_egress.model.flags import PolicyFlags

_LIMITS = {dimension.flag: dimension for dimension in DIMENSIONS.values() if dimension.flag}
_OTHERS = (
    "contracts",
    "spec",
    "presets",
    "allow",
    "reach",
    "credentials",
    "identity",
    "id",
    "task",
    "within",
    "on_terminal",
    "observe",
    "on_deny",
    "hold_for",
    "fail_on_deny",
    "kill_after",
)
_METAVARS = {Unit.BYTES: "SIZE", Unit.COUNT: "COUNT", Unit.SECONDS: "DURATION"}


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("policy")
    group.add_argument(
        "-c",
        "--contract",
        dest="contracts",
        action="append",
        default=[],
        metavar="FILE",
        help="a contract, an exception or a folder of them (repeatable)",
    )
    group.add_argument("--spec", metavar="FILE", help="a run spec, which narrows a contract for one task")
    group.add_argument(
        "--preset",
        dest="presets",
        action="append",
        default=[],
        metavar="NAME[,KEY=VALUE...]",
        help="with no contract, reach what this preset allows (repeatable); see `presets`",
    )
    group.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="DESTINATION",
        help="reach this destination (repeatable); beside a contract, keep only this much of it",
    )
    group.add_argument(
        "--reach",
        action="append",
        default=[],
        metavar="CLASS_OR_RULE[:CAPABILITY]",
        help="keep only this part of the contract (repeatable)",
    )
    group.add_argument(
        "--credentials",
        action="append",
        metavar="NAME[,NAME...]",
        help="keep only these of the contract's credentials; '' for none",
    )
    group.add_argument("--identity", help="on whose behalf the agent acts, such as user:alice")
    group.add_argument("--id", help="the run's id (default: a new one)")
    group.add_argument("--task", metavar="KEY", help="once exhausted, this task needs `reauthorize`")
    group.add_argument(
        "--within", metavar="RUN", help="be a child of this run: narrow its reach, share its budget"
    )
    group.add_argument(
        "--on-terminal",
        choices=("kill", "freeze", "isolate"),
        help="what happens to the sandbox when the run ends (default: kill for run, isolate for attach)",
    )
    group.add_argument("--observe", action="store_true", help="log what would be denied, and let it pass")
    add_budget_flags(parser)
    group = parser.add_argument_group("denials and recovery")
    group.add_argument(
        "--on-deny",
        choices=("refuse", "explain", "hold"),
        help="whether an unlisted name fails to resolve (the default), gets a 403, or waits for `approve`",
    )
    group.add_argument("--hold-for", metavar="DURATION", help="how long a held denial waits (default: 5m)")
    group.add_argument("--fail-on-deny", action="store_true", help="exit 121, not 0, if anything was denied")
    group.add_argument(
        "--kill-after",
        metavar="DURATION",
        help="kill an isolated or frozen sandbox unless it is reauthorized",
    )


def add_budget_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("budget")
    for flag, dimension in _LIMITS.items():
        meaning = dimension.help if dimension.unit is Unit.SECONDS else f"{dimension.help}, or unlimited"
        group.add_argument(f"--{flag.replace('_', '-')}", metavar=_METAVARS[dimension.unit], help=meaning)


def policy_flags(args: argparse.Namespace) -> PolicyFlags:
    """Collect the parsed flags as plain JSON values. One that the command does not have is None."""
    flags: PolicyFlags = {key: getattr(args, key, None) for key in (*_OTHERS, *_LIMITS)}  # type: ignore[assignment]
    if (lists := flags["credentials"]) is not None:
        flags["credentials"] = [name.strip() for text in lists for name in text.split(",") if name.strip()]
    return flags
