"""What a preset is, and the kinds of parameter that presets share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_egress.config import scalars
from ebpf_egress.policy import names
from ebpf_egress.policy.credentials import credential_name
from ebpf_egress.policy.destinations import parse_destination

# This is a part of a contract, as YAML would give it.
Written = dict[str, object]


class Parameter(NamedTuple):
    name: str
    meaning: str
    parse: Callable[[str], str]
    example: str
    required: bool = False
    repeats: bool = False
    default: str | None = None


@dataclass(frozen=True)
class Arguments:
    """The values that were given for a preset's parameters, and the defaults of the others."""

    values: Mapping[str, tuple[str, ...]]

    def all(self, name: str) -> list[str]:
        return list(self.values.get(name, ()))

    def one(self, name: str) -> str:
        """Return the value, or the empty string if there is none."""
        return next(iter(self.all(name)), "")

    def enabled(self, name: str) -> bool:
        return self.one(name) == "true"


class RuleSet(NamedTuple):
    rules: list[Written]
    payload_classes: Mapping[str, Written] = {}
    needs_justification: bool = False
    """The rules let the agent change something, so a contract must say why it includes them."""


@dataclass(frozen=True)
class Preset:
    name: str
    version: int
    summary: str
    parameters: tuple[Parameter, ...]
    build: Callable[[Arguments], RuleSet] = field(compare=False)
    """This raises ValueError if the arguments do not go together."""
    sources: tuple[str, ...]
    """The preset's hosts and paths come from these."""
    tried_with: str

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def url(text: str) -> str:
    """Return a web address with its scheme and no slash at the end, so that paths can be added to it."""
    if "@" in text.partition("://")[2].partition("/")[0]:
        raise ValueError('leave out the user and password, and name a "credential"')
    destination = parse_destination(text)
    if not destination.is_web or destination.host == names.ANY_HOST:
        raise ValueError("write a host, or a URL that starts with https:// or http://")
    return str(destination).rstrip("/")


def url_of_one_host(text: str) -> str:
    if "*" in parse_destination(found := url(text)).host:
        raise ValueError("name one host, with no wildcard")
    return found


def switch(text: str) -> str:
    return "true" if scalars.one_of(("true", "false", "yes", "no"))(text) in ("true", "yes") else "false"


def size(text: str) -> str:
    scalars.size(text)
    return text


def credential_or_own(text: str) -> str:
    return "own" if text.lower() == "own" else credential_name(text)


def repository(text: str) -> str:
    if not re.fullmatch(r"[\w-][\w.-]*/(?!\.\.?$)[\w.-]+", text, re.ASCII):
        raise ValueError("write OWNER/NAME")
    return text.removesuffix(".git")


NETWORKS = Parameter(
    "networks",
    "private addresses that its hosts may resolve to",
    lambda text: str(names.parse_network(text)),
    "10.0.0.0/8",
    repeats=True,
)


def given(**keys: object) -> Written:
    """Return the keys that have a value."""
    return {key: value for key, value in keys.items() if value}
