"""Reads one file: a contract, a single exception, a run spec or a rule set."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ebpf_egress.config import document, scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, quoted
from ebpf_egress.policy import names
from ebpf_egress.policy.destinations import parse_ports
from ebpf_egress.policy.load.budget import StatedBudget, read_budget
from ebpf_egress.policy.load.payload import read_payload_classes
from ebpf_egress.policy.load.preset import PresetUse, read_preset
from ebpf_egress.policy.load.rule import RULE_KEYS, capability, read_rule
from ebpf_egress.policy.payloads import PayloadClass
from ebpf_egress.policy.rules import Deny, Inbound, Rule

RULE_SET_KEYS = ("version", "include", "rules", "deny", "payload_classes")
CONTRACT_KEYS = ("version", "agent", "budget", "include", "rules", "deny", "payload_classes", "inbound")
# An included rule gets these from its entry of `include`, unless it has its own.
INHERITED_KEYS = ("justification", "approved_by")
INCLUDE_KEYS = ("preset", "with", "file", *INHERITED_KEYS, "expires_at")
EXCEPTION_KEYS = ("requesting_agent", *RULE_KEYS)
SPEC_KEYS = ("version", "contract", "identity", "reach", "budget")
DENY_KEYS = ("hosts", "id", "class")
INBOUND_KEYS = ("port", "from")


class StatedReach(NamedTuple):
    """A class or rule that a run asks to keep. With None for `capabilities`, it keeps all that it has."""

    name: str
    capabilities: frozenset[str] | None
    place: Place


class Include(NamedTuple):
    """One entry of `include`. It has either a file or a preset."""

    place: Place
    file: str | None = None
    preset: PresetUse | None = None
    inherited: Mapping[str, YamlNode] = {}
    expires_at: float | None = None


@dataclass(frozen=True)
class Contract:
    source: Source
    agent: str
    place: Place
    """This is where the file names its agent."""
    rules: tuple[Rule, ...]
    budget: StatedBudget = field(default_factory=StatedBudget)
    deny: tuple[Deny, ...] = ()
    inbound: tuple[Inbound, ...] = ()
    payload_classes: tuple[tuple[PayloadClass, Place], ...] = ()
    is_exception: bool = False
    includes: tuple[Include, ...] = ()
    """These are still to be read."""
    included: tuple[Source, ...] = ()


@dataclass(frozen=True)
class Spec:
    """What a run spec, or the flags, ask for."""

    source: Source | None = None
    contracts: tuple[str, ...] = ()
    place: Place = field(default_factory=Place)
    """This is where the run spec names its contract."""
    identity: str | None = None
    reach: tuple[StatedReach, ...] | None = None
    budget: StatedBudget = field(default_factory=StatedBudget)


def load(source: Source, problems: list[Problem]) -> Contract | Spec | None:
    """Return as much of the file as could be read, so that later checks can add their problems too."""
    found: list[Problem] = []
    try:
        node = document.parse(source, found)
        keys = set(node.value) if isinstance(node.value, dict) else set()
        if "requesting_agent" in keys or ("destination" in keys and "rules" not in keys):
            return _exception(source, Fields(source.name, found, node, EXCEPTION_KEYS))
        is_spec = keys & {"contract", "reach", "identity"} or keys == {"version", "budget"}
        if is_spec and not keys & {"agent", "rules", "include"}:
            return _spec(source, Fields(source.name, found, node, SPEC_KEYS))
        return _contract(source, Fields(source.name, found, node, CONTRACT_KEYS))
    except PolicyError as error:
        found += error.problems
        return None
    finally:
        problems += sorted(found, key=lambda problem: problem.place)


def read_rule_set(
    source: Source, node: YamlNode, inherited: Mapping[str, YamlNode], problems: list[Problem]
) -> Contract:
    """Read what a contract includes. The result has no agent."""
    fields = Fields(source.name, problems, node, CONTRACT_KEYS)
    for key in fields.nodes.keys() & set(CONTRACT_KEYS) - set(RULE_SET_KEYS):
        fields.complain(f'a rule set has no "{key}"; only a contract does', fields.at(key).line)
    fields.need("version")
    return _rule_set(source, fields, inherited)


def _contract(source: Source, fields: Fields) -> Contract:
    fields.need("version", "agent")
    return replace(
        _rule_set(source, fields, {}),
        agent=fields.get("agent", scalars.agent) or "",
        budget=read_budget(fields),
        inbound=tuple(_inbound(fields.within(n, INBOUND_KEYS, "inbound")) for n in fields.items("inbound")),
    )


def _rule_set(source: Source, fields: Fields, inherited: Mapping[str, YamlNode]) -> Contract:
    fields.get("version", scalars.version)
    rules = [
        replace(node, value={**inherited, **node.value}) if isinstance(node.value, dict) else node
        for node in fields.items("rules")
    ]
    includes = (_include(fields.within(node, INCLUDE_KEYS, "include")) for node in fields.items("include"))
    return Contract(
        source=source,
        agent="",
        place=fields.at("agent"),
        rules=tuple(_rule(fields, node, number) for number, node in enumerate(rules, 1)),
        deny=tuple(_deny(fields, node) for node in fields.items("deny")),
        payload_classes=tuple(read_payload_classes(fields)),
        includes=tuple(include for include in includes if include.file or include.preset),
    )


def _include(fields: Fields) -> Include:
    if fields.is_mapping and ("file" in fields) == ("preset" in fields):
        fields.complain('give either "preset: NAME@VERSION" or "file: PATH"')
    elif "file" in fields and "with" in fields:
        fields.complain('"with" is for a preset; a file has no parameters', fields.at("with").line)
    return Include(
        fields.place,
        fields.get("file", _included_path),
        read_preset(fields),
        {key: fields.nodes[key] for key in INHERITED_KEYS if fields.get(key, scalars.prose)},
        fields.get("expires_at", scalars.moment),
    )


def _included_path(text: str) -> str:
    if "://" in text or "\0" in text or text.startswith("~"):
        raise ValueError("write the path of a local file, whole or from this file's folder")
    return text


def _exception(source: Source, fields: Fields) -> Contract:
    fields.need("requesting_agent")
    stem = re.split(r"[/\\]", source.name)[-1].rsplit(".", 1)[0]
    id = scalars.as_slug(stem, "exception")
    agent = fields.get("requesting_agent", scalars.agent) or ""
    return Contract(source, agent, fields.at("requesting_agent"), (read_rule(fields, id),), is_exception=True)


def _spec(source: Source, fields: Fields) -> Spec:
    fields.need("version")
    fields.get("version", scalars.version)
    return Spec(
        source=source,
        contracts=fields.each("contract", str),
        place=fields.at("contract"),
        identity=fields.get("identity", scalars.identity),
        reach=_reach(fields.section("reach", None)) if "reach" in fields else None,
        budget=read_budget(fields),
    )


def _rule(contract: Fields, node: YamlNode, number: int) -> Rule:
    written = node.value.get("id") if isinstance(node.value, dict) else None
    name = quoted(written.value) if written and isinstance(written.value, str) else str(number)
    fields = contract.within(node, ("id", *RULE_KEYS), f"rule {name}")
    fields.need("id")
    return read_rule(fields, fields.get("id", scalars.slug) or f"#{number}")


def _reach(fields: Fields) -> tuple[StatedReach, ...]:
    # An invalid list has been reported already. Reading it as every capability avoids a second error.
    asked = {name: frozenset(fields.each(name, capability)) for name in fields.nodes}
    return tuple(StatedReach(name, listed or None, fields.at(name)) for name, listed in asked.items())


def _deny(contract: Fields, node: YamlNode) -> Deny:
    if not isinstance(node.value, dict):
        host = contract.read("deny", node, _denied_host)
        return Deny((host,) if host else (), place=Place(contract.file, node.line))
    fields = contract.within(node, DENY_KEYS, "deny")
    fields.need("hosts")
    id, class_ = fields.get("id", scalars.slug), fields.get("class", scalars.lower_slug)
    return Deny(fields.each("hosts", _denied_host), id, class_, fields.place)


def node_deny(written: Iterable[tuple[str, Place]]) -> tuple[str, ...]:
    """Read the node setting `deny`, or raise PolicyError."""
    hosts, problems = [], []
    for text, place in written:
        try:
            hosts.append(_denied_host(text))
        except ValueError as error:
            problems.append(Problem(place, f"deny: {quoted(text)}: {error}"))
    if problems:
        raise PolicyError(problems)
    return tuple(sorted(set(hosts)))


def _denied_host(text: str) -> str:
    if "://" in text or re.fullmatch(r"[^:]*:[0-9]+|[^/]*[G-Zg-z][^/]*/.*", text):
        raise ValueError("deny takes hosts and CIDRs, with no scheme, port or path")
    return names.normal_pattern(text)


def _inbound(fields: Fields) -> Inbound:
    fields.need("port", "from")
    return Inbound(
        fields.get("port", parse_ports) or range(0), fields.each("from", names.parse_network), fields.place
    )
