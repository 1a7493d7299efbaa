"""Writes a project's first contract, with comments that say where each part came from."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import yaml

from ebpf_egress.config import scalars
from ebpf_egress.config.sources import PolicyError, Problem, refusal
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.load.preset import FLAG, use_with
from ebpf_egress.policy.presets import catalog
from ebpf_egress.policy.presets.preset import Preset, Written
from ebpf_egress.policy.project import other_registries
from ebpf_egress.policy.project.python import survey_python
from ebpf_egress.policy.project.remote import PLAIN_GIT, survey_remote
from ebpf_egress.policy.project.survey import Finding, Survey
from ebpf_egress.text import printable

Asked = Sequence[tuple[Preset, dict[str, list[str]]]]

_SURVEYS = (
    survey_python,
    other_registries.survey_npm,
    other_registries.survey_crates,
    other_registries.survey_go,
    other_registries.survey_maven,
)
# No file of a project says that it needs these, so their settings are read only if they are asked for.
_ON_REQUEST: dict[str, Callable[[Survey], None]] = {
    "apt": other_registries.survey_apt,
    "huggingface": other_registries.survey_huggingface,
}
_HEAD = """\
# What the agent may reach. Everything else is denied.
# `ebpf-egress presets NAME` shows a preset's rules. Give one `networks` if its hosts have private addresses.
version: 1
{agent}
budget:
  bytes_out: 16MiB  # for all but the model, which has a budget of its own
  destinations: 32
  window: 8h
"""
_HOW_TO_PUSH = {
    "github-repo": 'To push, add `push: "refs/heads/agent/*"`, a credential and a justification.',
    PLAIN_GIT: 'To push, write `git: {push: ["refs/heads/agent/*"]}`, a credential and a justification.',
}


def first_contract(folder: str, agent: str | None, asked: Asked) -> tuple[str, list[str]]:
    """Return the contract, and notes on what it leaves out."""
    survey = Survey(Path(folder).resolve())
    if not survey.folder.is_dir():
        raise refusal("there is no such folder", folder)
    survey_remote(
        survey, any(preset.name == "github-repo" and "repo" not in given for preset, given in asked)
    )
    for look in _SURVEYS:
        look(survey)
    for preset, given in asked:
        if preset.name in _ON_REQUEST and "registry" not in given:
            _ON_REQUEST[preset.name](survey)
    versions = {preset.name: preset for preset, _ in asked}
    _add_asked(survey, asked)

    notes = [note for note in dict.fromkeys(survey.notes) if not _is_answered(note, versions)]
    if not survey.findings:
        notes.append(f"found no git remote, lock file or registry; add presets with {FLAG}, or rules by hand")
    lines = [_HEAD.format(agent=_yaml({"agent": agent or scalars.as_slug(survey.folder.name, "agent")}))]
    lines += (f"# Note: {printable(note)}.\n" for note in notes)
    presets = [finding for finding in survey.findings if finding.preset != PLAIN_GIT]
    repositories = [finding for finding in survey.findings if finding.preset == PLAIN_GIT]
    lines += ["include:\n"] * bool(presets)
    for finding in presets:
        lines += _entry(
            finding, _include(versions.get(finding.preset) or catalog.LATEST[finding.preset], finding)
        )
    lines += ["rules:\n"] * bool(repositories)
    for finding in repositories:
        rule = {"id": "source", "destination": finding.arguments["destination"][0], "class": "source-control"}
        lines += _entry(finding, {**rule, "git": "fetch"})
    contract = "".join(lines)
    assemble({"contracts": ["init"]}, lambda name: [(name, contract.encode())], time.time())
    return contract, notes


def _add_asked(survey: Survey, asked: Asked) -> None:
    """Arguments go to each use that was found, unless they name another registry or repository."""
    for preset, given in asked:
        identity = {key: given[key] for key in ("registry", "repo") if key in given}
        same = [
            finding
            for finding in survey.findings
            if finding.preset == preset.name
            and finding.sources != [FLAG]
            and all(finding.arguments.get(key) == [value[0].rstrip("/")] for key, value in identity.items())
        ]
        for finding in same:
            finding.arguments |= given
        if not same:
            survey.findings.append(Finding(preset.name, dict(given), [FLAG]))


def _is_answered(note: str, versions: dict[str, Preset]) -> bool:
    return any(f"give {FLAG} {name}," in note for name in versions)


def _include(preset: Preset, finding: Finding) -> Written:
    problems: list[Problem] = []
    use = use_with(preset, finding.arguments, problems)
    if use is None:
        raise PolicyError(problems)
    include: Written = {"preset": str(preset), "with": use.written}
    if use.rule_set.needs_justification:
        include["justification"] = "asked for when the contract was made; replace this with a ticket"
    return include


def _entry(finding: Finding, written: Written) -> Iterator[str]:
    comments = [f"From {', '.join(finding.sources)}."]
    comments += (
        text for text in finding.comments if "credential" not in finding.arguments or "login" not in text
    )
    if finding.preset in _HOW_TO_PUSH and "push" not in finding.arguments:
        comments.append(_HOW_TO_PUSH[finding.preset])
    yield from (f"  # {printable(comment)}\n" for comment in comments)
    yield from (f"  {line}\n" for line in _yaml([written]).splitlines())


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, width=200).rstrip("\n")
