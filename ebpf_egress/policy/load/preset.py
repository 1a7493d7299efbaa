"""Reads a preset's arguments, from a contract or from a flag, and builds its rule set."""

from collections.abc import Mapping
from typing import NamedTuple

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Problem
from ebpf_egress.policy.presets import catalog
from ebpf_egress.policy.presets.preset import Arguments, Preset, RuleSet, Written

FLAG = "--preset"


class PresetUse(NamedTuple):
    preset: Preset
    given: Mapping[str, tuple[str, ...]]
    """These are the arguments that were stated."""
    rule_set: RuleSet

    @property
    def written(self) -> Written:
        """This is the `with` of a contract that uses the preset in this way."""
        return {
            key: list(values) if len(values) > 1 else {"true": True, "false": False}.get(values[0], values[0])
            for key, values in self.given.items()
        }


def read_preset(include: Fields) -> PresetUse | None:
    """Read `preset` and `with` from an entry of `include`."""
    if (preset := include.get("preset", catalog.find_pinned)) is None:
        return None
    return _use(preset, include.section("with", [each.name for each in preset.parameters]))


def split_flag(text: str) -> tuple[Preset, dict[str, list[str]]]:
    """Split NAME[,KEY=VALUE...]. A key that takes a list may be repeated."""
    name, *pairs = text.split(",")
    values: dict[str, list[str]] = {}
    for pair in filter(str.strip, pairs):
        key, equals, value = pair.partition("=")
        if not equals:
            raise ValueError("write NAME,KEY=VALUE,KEY=VALUE; for a list, repeat the key")
        values.setdefault(key.strip().lower().replace("-", "_"), []).append(value)
    return catalog.find(name), values


def use_with(preset: Preset, values: Mapping[str, list[str]], problems: list[Problem]) -> PresetUse | None:
    """Check arguments that come from a flag, or that were found in a project."""
    node = as_node({key: listed[0] if len(listed) == 1 else listed for key, listed in values.items()}, 0)
    keys = [each.name for each in preset.parameters]
    return _use(preset, Fields(FLAG, problems, node, keys, f"{preset.name}: "))


def as_node(value: object, line: int) -> YamlNode:
    """Return the tree that reading this value from a file would give."""
    if isinstance(value, Mapping):
        return YamlNode(line, {key: as_node(item, line) for key, item in value.items()}, key_line=line)
    if isinstance(value, list):
        return YamlNode(line, [as_node(item, line) for item in value], key_line=line)
    is_text = isinstance(value, str)
    return YamlNode(line, str(value) if is_text else str(value).lower(), plain=not is_text, key_line=line)


def _use(preset: Preset, fields: Fields) -> PresetUse | None:
    known = len(fields.problems)
    fields.need(*(each.name for each in preset.parameters if each.required))
    given: dict[str, tuple[str, ...]] = {}
    for each in preset.parameters:
        if each.name in fields and each.repeats:
            given[each.name] = fields.each(each.name, each.parse)
        elif value := fields.get(each.name, each.parse):
            given[each.name] = (value,)
    if len(fields.problems) > known:
        return None
    defaults = {each.name: (each.default,) for each in preset.parameters if each.default}
    try:
        return PresetUse(preset, given, preset.build(Arguments(defaults | given)))
    except ValueError as error:
        fields.complain(str(error))
        return None
