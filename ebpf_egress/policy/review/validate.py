"""Checks files as a run would read them, and gathers every error and warning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ebpf_egress.config.sources import Place, PolicyError, Problem, Source
from ebpf_egress.errors import InvalidInput
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.load.contract import Contract, Spec
from ebpf_egress.policy.load.drops import ineffective_drops
from ebpf_egress.policy.load.include import Read, expand, load_all
from ebpf_egress.policy.load.merge import merge
from ebpf_egress.policy.review.lint import warnings


@dataclass
class Findings:
    files: list[str] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    policies: list[Policy] = field(default_factory=list)


def validate(paths: Sequence[str], read: Read, now: float) -> Findings:
    findings = Findings()
    units: list[list[Contract]] = []
    loose: list[Contract] = []
    sources = {path: list(_read(path, read, findings)) for path in dict.fromkeys(paths)}
    loaded = load_all((source for found in sources.values() for source in found), findings.errors)
    by_name = {each.source.name: each for each in loaded if isinstance(each, Contract)}
    for spec in loaded:
        if isinstance(spec, Spec) and spec.source:
            _check_spec(spec.source, spec, read, now, findings)
    for path, found in sources.items():
        contracts = [by_name[source.name] for source in found if source.name in by_name]
        if [contract.source.name for contract in contracts] == [path]:
            loose += contracts
        else:
            units += _by_agent(contracts)
    # Two contracts named one by one may be alternatives. An exception adds to its agent's contract.
    for group in _by_agent(loose):
        exceptions = [contract for contract in group if contract.is_exception]
        units += [[contract, *exceptions] for contract in group if not contract.is_exception] or [exceptions]
    for unit in units:
        known = len(findings.errors)
        policy = merge(expand(unit, read, findings.errors), now, findings.errors)
        findings.errors += ineffective_drops(policy, now)
        names = {contract.source.name for contract in unit}
        if len(findings.errors) == known and not any(p.place.file in names for p in findings.errors):
            findings.policies.append(policy)
            findings.warnings += warnings(policy, now, {c.rules[0].id for c in unit if c.is_exception})
    findings.errors = sorted(dict.fromkeys(findings.errors), key=lambda problem: problem.place)
    findings.warnings = list(dict.fromkeys(findings.warnings))
    return findings


def _read(path: str, read: Read, findings: Findings) -> Iterator[Source]:
    """Yield the files at a path that have not been seen yet."""
    try:
        sources = [Source(*file) for file in read(path)]
    except InvalidInput as error:
        findings.errors.append(Problem(Place(path), str(error).removeprefix(f"{path}: ")))
        return
    if not sources:
        findings.errors.append(Problem(Place(path), "this folder has no .yaml or .yml file"))
    for source in sources:
        if source.name not in findings.files:
            findings.files.append(source.name)
            yield source


def _check_spec(source: Source, spec: Spec, read: Read, now: float, findings: Findings) -> None:
    if not spec.contracts:
        findings.warnings.append(
            Problem(spec.place, 'it names no "contract", so it was not checked against one')
        )
        return
    try:
        policy = assemble({"spec": source.name}, lambda p: [source] if p == source.name else read(p), now)
    except PolicyError as error:
        findings.errors += error.problems
    except InvalidInput as error:
        findings.errors.append(Problem(spec.place, f"contract: {error}"))
    else:
        findings.policies.append(policy)


def _by_agent(contracts: list[Contract]) -> list[list[Contract]]:
    groups: dict[str, list[Contract]] = {}
    for contract in contracts:
        groups.setdefault(contract.agent, []).append(contract)
    return list(groups.values())
