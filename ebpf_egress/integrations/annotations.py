"""Reads the annotations by which a container or pod opts in, as the flags of `attach`."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import cast

from ebpf_egress.errors import InvalidInput
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.flags import PolicyFlags

PREFIX = "ebpf-egress/"
CONTRACT = PREFIX + "contract"
WITHIN = PREFIX + "within"
_LISTS = ("reach", "credentials")
_LIMITS = [dimension.flag.replace("_", "-") for dimension in DIMENSIONS.values() if dimension.flag]
_VALUES = (
    "id",
    "identity",
    "task",
    "within",
    *_LIMITS,
    "on-terminal",
    "on-deny",
    "hold-for",
    "fail-on-deny",
    "kill-after",
)
_ACTIONS = ("kill", "freeze", "isolate")
_STEM = re.compile(r"\w[\w.-]{0,199}")


def opts_in(annotations: Mapping[str, str]) -> bool:
    """Any key of ours counts, so that a misspelt one is refused instead of leaving the sandbox open."""
    return any(_is_ours(key) for key in annotations)


def attach_flags(annotations: Mapping[str, str], contracts_dir: str) -> PolicyFlags:
    """Give the flags for a sandbox that opts in, under the names that `client.attach` takes."""
    flags: dict[str, str | list[str] | bool] = {}
    for key, value in annotations.items():
        if not _is_ours(key) or key == CONTRACT:
            continue
        name = key.removeprefix(PREFIX)
        if name in _LISTS:
            flags[name] = value.replace(",", " ").split()
        elif name in _VALUES:
            flags[name.replace("-", "_")] = value.strip()
        else:
            raise InvalidInput(f'unknown annotation "{key}"{_suggestion(name)}')
        if name != "credentials" and not value.replace(",", " ").strip():
            raise InvalidInput(f'annotation "{key}" is empty; give it a value or leave it out')
    if flags.get("on_terminal", "isolate") not in _ACTIONS:
        raise InvalidInput(
            f'annotation "{PREFIX}on-terminal" is "{flags["on_terminal"]}"; use kill, freeze or isolate'
        )
    if "fail_on_deny" in flags:
        if (word := str(flags["fail_on_deny"]).lower()) not in ("true", "false"):
            raise InvalidInput(f'annotation "{PREFIX}fail-on-deny" is "{word}"; use true or false')
        flags["fail_on_deny"] = word == "true"
    if CONTRACT not in annotations and WITHIN in annotations:
        return cast(PolicyFlags, flags)
    if CONTRACT not in annotations:
        raise InvalidInput(f'annotations under "{PREFIX}" narrow a contract; name one with "{CONTRACT}"')
    flags["contracts"] = [_contract_path(annotations[CONTRACT].strip(), contracts_dir)]
    return cast(PolicyFlags, flags)


def _is_ours(key: str) -> bool:
    return key.strip().lower().replace("_", "-").startswith(PREFIX)


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name.lower().rpartition("/")[2], ["contract", *_LISTS, *_VALUES], n=1)
    return f'; did you mean "{PREFIX}{close[0]}"?' if close else ""


def _contract_path(stem: str, folder: str) -> str:
    if not _STEM.fullmatch(stem):
        raise InvalidInput(f'annotation "{CONTRACT}": "{stem}" is not the stem of a file in {folder}')
    paths = [os.path.join(folder, stem + suffix) for suffix in (".yaml", ".yml")]
    found = [path for path in paths if os.path.isfile(path)]
    if not found:
        hint = "; leave out the suffix" if stem.endswith((".yaml", ".yml")) else ""
        raise InvalidInput(f'unknown contract "{stem}": there is no {paths[0]}{hint}')
    if len(found) > 1:
        raise InvalidInput(f'contract "{stem}" is both {found[0]} and {found[1]}; keep one')
    return found[0]
