"""Adds to a contract the rules of the rule sets and presets that it includes."""

import json
import os.path
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ebpf_egress.config import document
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, quoted
from ebpf_egress.errors import InvalidInput
from ebpf_egress.policy.limits import or_infinity
from ebpf_egress.policy.load.contract import INHERITED_KEYS, Contract, Include, Spec, load, read_rule_set
from ebpf_egress.policy.load.preset import PresetUse, as_node
from ebpf_egress.policy.rules import PRESET_SOURCE, Rule

Read = Callable[[str], Sequence[tuple[str, bytes]]]

MAX_DEPTH = 8
MAX_INCLUDES = 64


def expand(contracts: Sequence[Contract], read: Read, problems: list[Problem]) -> list[Contract]:
    """Return one agent's contracts with their includes read. What is included twice alike counts once."""
    reader = _IncludeReader(read, problems)
    return [reader.expand(contract, ()) for contract in contracts]


def load_all(sources: Iterable[Source], problems: list[Problem]) -> list[Contract | Spec]:
    """Read the files, less each rule set among them that another includes, as in a folder that has both."""
    found: dict[Source, list[Problem]] = {source: [] for source in sources}
    loaded = {source: load(source, found[source]) for source in found}
    rule_sets = _rule_sets([each for each in loaded.values() if isinstance(each, Contract)])
    kept = [source for source in found if source.name not in rule_sets]
    problems += (problem for source in kept for problem in found[source])
    return [each for source in kept if (each := loaded[source])]


def included_rule_sets(sources: Sequence[Source]) -> set[str]:
    """Name the files among these that have no agent, and that another includes."""
    contracts = [each for source in sources if isinstance(each := load(source, []), Contract)]
    return _rule_sets(contracts)


def check_rule_set(path: str, read: Read) -> None:
    """Raise PolicyError if no contract could include this file."""
    problems: list[Problem] = []
    include = Include(Place(), path, inherited={"justification": YamlNode(0, "none")})
    expand([Contract(Source("", b""), "", Place(), (), includes=(include,))], read, problems)
    if problems:
        raise PolicyError(problems)


def _rule_sets(contracts: Sequence[Contract]) -> set[str]:
    if not any(
        contract.agent for contract in contracts
    ):  # Files that only include each other must not vanish.
        return set()
    included = {
        os.path.normpath(_path(contract.source, include))
        for contract in contracts
        for include in contract.includes
        if include.file
    }
    names = (contract.source.name for contract in contracts if not contract.agent)
    return {name for name in names if os.path.normpath(name) in included}


def _path(includer: Source, include: Include) -> str:
    return os.path.join(os.path.dirname(includer.name), include.file or "")


class _IncludeReader:
    def __init__(self, read: Read, problems: list[Problem]) -> None:
        self._read, self._problems = read, problems
        self._count = 0
        self._seen: set[tuple[object, ...]] = set()
        self._preset_ids: set[str] = set()

    def expand(self, contract: Contract, chain: tuple[Source, ...]) -> Contract:
        """`chain` holds the files that led here."""
        chain = (*chain, contract.source)
        for include in contract.includes:
            if part := self._include(include, chain):
                contract = replace(
                    contract,
                    rules=contract.rules + part.rules,
                    deny=contract.deny + part.deny,
                    payload_classes=contract.payload_classes + part.payload_classes,
                    included=(*contract.included, part.source, *part.included),
                )
        return replace(contract, includes=())

    def _include(self, include: Include, chain: tuple[Source, ...]) -> Contract | None:
        self._count += 1
        if self._count > MAX_INCLUDES:
            if self._count == MAX_INCLUDES + 1:
                self._complain(include, f"a policy may have at most {MAX_INCLUDES} includes in all")
            return None
        if len(chain) > MAX_DEPTH:
            self._complain(include, f"includes are nested more than {MAX_DEPTH} deep")
            return None
        part = self._preset(include, include.preset) if include.preset else self._file(include, chain)
        if part is None:
            return None
        name = str(include.preset.preset) if include.preset else part.source.name
        origin = f"{name}, included at {include.place}" if include.place.line else name
        rules = tuple(replace(rule, included=origin) for rule in _expiring(part.rules, include.expires_at))
        nested = tuple(_inheriting(inner, include) for inner in part.includes)
        return self.expand(replace(part, rules=rules, includes=nested), chain)

    def _file(self, include: Include, chain: tuple[Source, ...]) -> Contract | None:
        path = _path(chain[-1], include)
        try:
            files = self._read(path)
        except InvalidInput as error:
            self._complain(include, str(error))
            return None
        if len(files) != 1 or os.path.basename(files[0][0]) != os.path.basename(path):
            self._complain(include, f"{quoted(path)} is a folder; name each file")
            return None
        source = Source(*files[0])
        if any(_identity(source) == _identity(earlier) for earlier in chain):
            names = " -> ".join(os.path.basename(each.name) for each in (*chain, source))
            self._complain(include, f"the includes form a cycle: {names}")
            return None
        if self._is_repeat(include, source):
            return None
        found: list[Problem] = []
        try:
            return read_rule_set(source, document.parse(source, found), include.inherited, found)
        except PolicyError as error:
            found += error.problems
            return None
        finally:
            where = f" (included at {include.place})" if include.place.line else ""
            self._problems += (Problem(place, message + where) for place, message in sorted(found))

    def _preset(self, include: Include, use: PresetUse) -> Contract | None:
        rule_set = use.rule_set
        written = {"version": "1", "rules": rule_set.rules, "payload_classes": rule_set.payload_classes}
        source = Source(f"{PRESET_SOURCE}{use.preset}", json.dumps(written, sort_keys=True).encode())
        if self._is_repeat(include, source):
            return None
        is_justified = "justification" in include.inherited
        if rule_set.needs_justification and not is_justified and include.place.line:
            self._complain(include, f'with these arguments, {use.preset} needs a "justification"')
        # Any rule that posts needs a justification to be read, though a query to a model changes nothing.
        inherited = {"justification": YamlNode(0, "none"), **include.inherited}
        found: list[Problem] = []
        node = as_node(written, include.place.line)
        part = read_rule_set(source._replace(name=include.place.file), node, inherited, found)
        self._problems += (Problem(include.place, f"{use.preset}: {message}") for _, message in found)
        suffix = self._free_suffix([rule.id for rule in part.rules])
        rules = tuple(
            replace(rule, id=rule.id + suffix, justification=rule.justification if is_justified else None)
            for rule in part.rules
        )
        return replace(part, source=source, rules=rules)

    def _free_suffix(self, ids: list[str]) -> str:
        """The rules of a preset's second use end in -2, and so on."""
        suffixes = ("", *(f"-{number}" for number in range(2, MAX_INCLUDES + 1)))
        suffix = next(each for each in suffixes if self._preset_ids.isdisjoint(id + each for id in ids))
        self._preset_ids.update(id + suffix for id in ids)
        return suffix

    def _is_repeat(self, include: Include, source: Source) -> bool:
        given = tuple(str(include.inherited[key].value) for key in INHERITED_KEYS if key in include.inherited)
        # Two copies of one file in different folders may include different files.
        folder = os.path.normpath(os.path.dirname(source.name))
        key = (folder, _identity(source), given, include.expires_at)
        is_repeat = key in self._seen
        self._seen.add(key)
        return is_repeat

    def _complain(self, include: Include, message: str) -> None:
        self._problems.append(Problem(include.place, f"include: {message}"))


def _identity(source: Source) -> tuple[str, bytes]:
    return os.path.basename(source.name), source.data


def _sooner(one: float | None, other: float | None) -> float | None:
    return min(one, other, key=or_infinity)


def _expiring(rules: tuple[Rule, ...], expires_at: float | None) -> list[Rule]:
    return [replace(rule, expires_at=_sooner(rule.expires_at, expires_at)) for rule in rules]


def _inheriting(inner: Include, outer: Include) -> Include:
    inherited = {**outer.inherited, **inner.inherited}
    return inner._replace(inherited=inherited, expires_at=_sooner(inner.expires_at, outer.expires_at))
