"""Prints a command line for each command, flag and choice in the parsers. Only the old release runs it."""

import argparse
import importlib
import json

from ebpf_egress.cli.main import COMMANDS

VALUES = {"at": "2027-01-01", "address": "203.0.113.1"}


def values(action):
    if action.nargs == 0:
        return [[]]
    return [[choice] for choice in action.choices or [VALUES.get(action.dest, "1")]]


def lines(command, parser):
    """Gives the command, and then the words after it."""
    actions = [action for action in parser._actions if action.dest != "help"]
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from lines([*command, name], inner)
            return
    groups = [group._group_actions for group in parser._mutually_exclusive_groups if group.required]
    for action in [None, *actions]:
        needed = [other for other in actions if other.required and other.nargs != argparse.REMAINDER]
        needed += [group[0] for group in groups if action not in group]
        spellings = [[flag] for flag in action.option_strings] or [[]] if action else []
        tried = [flag + value for flag in spellings for value in values(action)] or [[]]
        rest = [other.option_strings[:1] + values(other)[0] for other in needed if other is not action]
        for words in tried:
            parts = sorted([words, *rest], key=lambda part: not part or not part[0].startswith("-"))
            yield command, [word for part in parts for word in part]


found = []
for name, (module, _) in COMMANDS.items():
    parser = argparse.ArgumentParser()
    getattr(importlib.import_module(f"ebpf_egress.cli.{module}"), f"configure_{name}")(parser)
    found += lines([name], parser)
print(json.dumps(found))
