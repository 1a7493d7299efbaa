"""The commands presets and init. They need no root, daemon or Linux."""

import argparse
import json
import sys

import yaml

from ebpf_egress.config import scalars
from ebpf_egress.config.sources import PolicyError, Problem, quoted, refusal
from ebpf_egress.errors import InvalidInput
from ebpf_egress.policy.load.preset import FLAG, split_flag, use_with
from ebpf_egress.policy.presets import catalog
from ebpf_egress.policy.presets.preset import Preset, Written
from ebpf_egress.policy.project import draft
from ebpf_egress.text import printable


def configure_presets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME[,KEY=VALUE...]", help="show this one in full")
    parser.add_argument("--json", action="store_true", help="print JSON")


def presets_command(args: argparse.Namespace) -> int:
    if args.name:
        described = _described(*_split(args.name))
        print(json.dumps(described, indent=2) if args.json else _as_yaml(described))
    elif args.json:
        print(json.dumps({"presets": [_summary(preset) for preset in catalog.PRESETS]}, indent=2))
    else:
        for preset in catalog.LATEST.values():
            print(f"{preset!s:<15}{preset.summary}")
    return 0


def configure_init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="default: this one")
    parser.add_argument(
        FLAG,
        dest="presets",
        action="append",
        default=[],
        metavar="NAME[,KEY=VALUE...]",
        help="add a preset, or give arguments to one that is found (repeatable)",
    )
    parser.add_argument("--agent", help="default: the folder's name")
    parser.add_argument("--json", action="store_true", help="print JSON")


def init_command(args: argparse.Namespace) -> int:
    try:
        agent = args.agent and scalars.agent(args.agent)
    except ValueError as error:
        raise InvalidInput(f"--agent: {quoted(args.agent)}: {error}") from None
    contract, notes = draft.first_contract(args.folder, agent, [_split(text) for text in args.presets])
    if args.json:
        print(json.dumps({"contract": contract, "notes": notes}, indent=2))
        return 0
    for note in notes:
        print(printable(f"note: {note}"), file=sys.stderr)
    print(contract, end="")
    return 0


def _split(text: str) -> tuple[Preset, dict[str, list[str]]]:
    try:
        return split_flag(text)
    except ValueError as error:
        raise refusal(f"{quoted(text.partition(',')[0])}: {error}") from None


def _summary(preset: Preset) -> Written:
    parameters = {
        each.name: {
            "meaning": each.meaning,
            "required": each.required,
            "list": each.repeats,
            "default": each.default,
        }
        for each in preset.parameters
    }
    return {
        "name": preset.name,
        "version": preset.version,
        "summary": preset.summary,
        "parameters": parameters,
        "sources": list(preset.sources),
        "tried_with": preset.tried_with,
    }


def _described(preset: Preset, values: dict[str, list[str]]) -> Written:
    """Show the rules for these arguments. An example stands in for each that is needed and missing."""
    examples = {each.name: [each.example] for each in preset.parameters if each.required}
    if not examples and "key_sha256" not in values:  # A model's preset needs one of two arguments.
        examples = {each.name: [each.example] for each in preset.parameters if each.name == "credential"}
    problems: list[Problem] = []
    use = use_with(preset, examples | values, problems)
    if use is None:
        raise PolicyError(problems)
    shown = {
        "with": use.written,
        "rules": use.rule_set.rules,
        "payload_classes": use.rule_set.payload_classes,
    }
    return _summary(preset) | shown


def _as_yaml(described: Written) -> str:
    plain = json.loads(json.dumps(described))  # Otherwise a value that is used twice becomes an alias.
    return yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=110).rstrip("\n")
