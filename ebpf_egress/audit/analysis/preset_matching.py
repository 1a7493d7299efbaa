"""Finds the presets that allow all the requests which went through a rule."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ebpf_egress.config.sources import PolicyError, Problem
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import preset_policy
from ebpf_egress.policy.load.preset import PresetUse, use_with
from ebpf_egress.policy.presets import catalog
from ebpf_egress.policy.presets.github import GITHUB
from ebpf_egress.policy.review.explain import DescribedRequest, explain
from ebpf_egress.policy.rules import Rule

MAX_REQUESTS = 5000
MAX_CANDIDATES = 32

_ORIGIN = r"https?://[\w.:\[\]-]+"
_FOLDERS = r"(?:/[\w.+-]+)*?"
# A request like this shows that its client speaks the preset's protocol. The groups are its arguments.
_SIGNS = (
    ("pypi", rf"(?P<registry>{_ORIGIN}{_FOLDERS}/\+?simple)/[^/]+/?"),
    ("npm", rf"(?P<registry>{_ORIGIN}{_FOLDERS})/(?:(?:@[^/]+/)?[^/]+/-/[^/]+\.tgz|-/npm/v1/security/.+)"),
    ("go", rf"(?P<registry>{_ORIGIN})/.+/@v/[^/]+"),
    ("maven", rf"(?P<registry>{_ORIGIN}(?:{_FOLDERS}/maven2)?)/.+\.pom"),
    ("apt", rf"(?P<registry>{_ORIGIN}{_FOLDERS})/dists/.+/(?:In)?Release"),
    ("crates", rf"(?P<registry>{_ORIGIN}{_FOLDERS})/(?:[12]|3/\w|\w\w/\w\w)/[\w-]+"),
    ("huggingface", rf"(?P<registry>{_ORIGIN})/(?:datasets/)?[^/]+/[^/]+/resolve/.+"),
    ("github-repo", rf"{re.escape(GITHUB)}/(?P<repo>[\w.-]+/[\w.-]+)/info/refs"),
    ("claude-code", rf"(?P<url>{_ORIGIN}{_FOLDERS})/v1/messages"),
    ("anthropic", rf"(?P<url>{_ORIGIN}{_FOLDERS})/v1/messages"),
    ("codex", rf"(?P<url>{_ORIGIN}{_FOLDERS}/v1)/responses"),
    ("openai", rf"(?P<url>{_ORIGIN}{_FOLDERS}/v1)/(?:responses|chat/completions|embeddings)"),
)
# Nothing in a request's path tells these from others, so they are kept only for an agent that has them.
_ONLY_IF_USED = ("crates", "claude-code", "codex")
_DOWNLOADS = {"pypi": r"\.(whl|tar\.gz|zip)(\.metadata)?", "crates": r"(\.crate|/download)"}


class SeenRequest(NamedTuple):
    method: str
    url: str


class RuleRequests(NamedTuple):
    rule: Rule
    requests: Collection[SeenRequest]
    """This is empty if any of the rule's traffic was opaque, or was too much to keep."""


def cover(traffic: Sequence[RuleRequests], used: Collection[str]) -> Iterator[tuple[PresetUse, list[int]]]:
    """Yield each preset that can stand for some rules, with their positions. `used` names those in use."""
    left = dict(enumerate(traffic))
    for number, use in enumerate(_candidates(traffic, used)):
        if number >= MAX_CANDIDATES:
            return
        try:
            policy = preset_policy(use)
        except PolicyError:
            continue
        if covered := [position for position, each in left.items() if _allows(policy, each)]:
            left = {position: each for position, each in left.items() if position not in covered}
            yield use, covered


def _candidates(traffic: Sequence[RuleRequests], used: Collection[str]) -> Iterator[PresetUse]:
    seen = []
    for name, sign in _SIGNS:
        preset = catalog.LATEST[name]
        for rule, requests in traffic if name not in _ONLY_IF_USED or str(preset) in used else ():
            matches = filter(None, (re.fullmatch(sign, request.url) for request in requests))
            for found in sorted({tuple(match.groupdict().items()) for match in matches}):
                arguments = {key: [value] for key, value in found} | _rule_arguments(rule, name)
                if files := _download_origins(traffic, name, dict(found).get("registry", "")):
                    arguments["files"] = files
                problems: list[Problem] = []
                if (use := use_with(preset, arguments, problems)) and use not in seen:
                    seen.append(use)
                    yield use


def _rule_arguments(rule: Rule, preset: str) -> dict[str, list[str]]:
    arguments = {"networks": list(map(str, rule.networks))}
    if credential := rule.credential:
        arguments["key_sha256"] = sorted(credential.own_sha256 or ())
        arguments["credential"] = [] if credential.own_sha256 else list(credential.names) or ["own"]
        if preset != "github-repo" and credential.basic_user:
            arguments["user"] = [credential.basic_user]
    return {key: values for key, values in arguments.items() if values}


def _download_origins(traffic: Sequence[RuleRequests], preset: str, registry: str) -> list[str]:
    if preset not in _DOWNLOADS:
        return []
    download = re.compile(f"({_ORIGIN})/.*{_DOWNLOADS[preset]}")
    matches = (download.fullmatch(request.url) for each in traffic for request in each.requests)
    return sorted({match[1] for match in matches if match and not registry.startswith(f"{match[1]}/")})


def _allows(policy: Policy, traffic: RuleRequests) -> bool:
    """A preset would lose the end date and the `then_drop` of a rule."""
    own = traffic.rule
    if not traffic.requests or own.expires_at or own.then_drop:
        return False
    for method, url in traffic.requests:
        answer = explain(policy, DescribedRequest(url, method), 0)
        rule = policy.rule(answer.get("rule") or "") if answer["decision"] == "allow" else None
        if rule is None or _names(rule) != _names(own) or set(own.networks) - set(rule.networks):
            return False
    return True


def _names(rule: Rule) -> tuple[str, ...] | None:
    return rule.credential.names if rule.credential else None
