"""Runs commands under a release, and compares the answers. The new release may only add fields."""

import json
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
# These fields are sentences for a person, which a release may reword.
PROSE = frozenset({"message", "text", "detail", "remedy", "problems", "warnings"})


def commands(release, lines, lab=None):
    """Each command's `exit` status, `stderr`, and `stdout`, which is parsed if the command has --json."""
    answers = release.ask(PROGRAMS / "commands.py", lines, lab)
    for words, answer in zip(lines, answers, strict=True):
        if "--json" in words:
            answer["stdout"] = documents(answer["stdout"])
    return answers


def results(release, lines, lab=None):
    """The exit status and output of each command, under its command line."""
    answers = zip(lines, commands(release, lines, lab), strict=True)
    return {" ".join(map(str, words)): [answer["exit"], answer["stdout"]] for words, answer in answers}


def documents(text):
    found = []
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        found.append(document)
        text = text[end:]
    return found


def assert_same(old, new, varying=PROSE):
    """Every old value is in the same place in `new`. Under a key in `varying`, only its type must agree."""
    _assert_none(list(_differences(old, new, varying, "", True)))


def assert_same_facts(old, new, varying):
    """The same for two separate live runs, in which the order and the length of a list depend on timing."""
    _assert_none(sorted(set(_facts(old, varying, "", True)) - set(_facts(new, varying, "", True))))


def _assert_none(lost):
    assert not lost, f"{len(lost)} differences from the old release:\n" + "\n".join(lost[:30])


def _differences(old, new, varying, path, exact):
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from _differences(value, new[key], varying, f"{path}/{key}", key not in varying)
            else:
                yield f"{path}/{key} is missing"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, varying, f"{path}/{index}", exact)
    elif type(old) is not type(new) or (old != new and (exact or isinstance(old, list))):
        yield f"{path} was {old!r:.300} and is {new!r:.300}"


def _facts(value, varying, path, exact):
    if isinstance(value, dict):
        yield f"{path} is an object"
        for key, inner in value.items():
            yield from _facts(inner, varying, f"{path}/{key}", key not in varying)
    elif isinstance(value, list):
        yield f"{path} is a list"
        for inner in value:
            yield from _facts(inner, varying, f"{path}/*", exact)
    else:
        yield f"{path} is {value!r}" if exact else f"{path} has the type {type(value).__name__}"
