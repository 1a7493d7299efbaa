"""Reads a rule's `git`, `graphql` or `mcp`, and gives the rule the paths that the protocol needs."""

import re
from dataclasses import replace

from ebpf_egress.config.fields import Fields
from ebpf_egress.policy import names
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.matchers import graphql, mcp
from ebpf_egress.policy.matchers.git import GitAccess, repository_of
from ebpf_egress.policy.matchers.operations import OperationMatcher
from ebpf_egress.policy.paths import Segments, spell

MATCHER_KEYS = ("git", "graphql", "mcp")
GIT_KEYS = ("push", "options")


def read_matcher(fields: Fields) -> OperationMatcher | None:
    keys = [key for key in MATCHER_KEYS if key in fields]
    if not keys:
        return None
    for other in (key for key in (*keys[1:], "methods", "capabilities") if key in fields):
        message = f"{keys[0]} decides which requests pass, so the rule cannot have {other} too"
        fields.complain(f"{message}; remove it, or give it a rule of its own", fields.at(other).line)
    if "git" in fields:
        return _git(fields)
    if "graphql" in fields:
        return graphql.GraphqlAccess(tuple(sorted(fields.each("graphql", _graphql_entry))))
    section = fields.section("mcp", mcp.KINDS)
    return mcp.McpAccess(*(tuple(sorted(section.each(k, _pattern, may_be_empty=True))) for k in mcp.KINDS))


def endpoints(
    fields: Fields, matcher: OperationMatcher, destinations: tuple[Destination, ...]
) -> tuple[Destination, ...]:
    """Return the rule's destinations: a repository with and without .git, or the exact paths of an API."""
    line = fields.at("destination").line
    for to in destinations:
        if not to.is_web or to.host == names.ANY_HOST:
            fields.complain(
                f"{matcher.key} needs an https:// or http:// URL that names its host, not {to}", line
            )
        elif isinstance(matcher, GitAccess) and (not to.path or repository_of(spell(to.path))):
            fields.complain(
                f"git needs the URL that you would clone, such as https://{to.host}/acme/app", line
            )
    if "exact" in fields and any(to.exact == isinstance(matcher, GitAccess) for to in destinations):
        fields.complain(f"{matcher.key} decides which paths match; remove exact", fields.at("exact").line)
    return with_paths_of(matcher, destinations)


def with_paths_of(
    matcher: OperationMatcher, destinations: tuple[Destination, ...]
) -> tuple[Destination, ...]:
    if not isinstance(matcher, GitAccess):
        return tuple(replace(to, path=to.path or (), exact=True) for to in destinations)
    spelt = [
        replace(to, path=path)
        for to in destinations
        for path in _spellings(to.path or ("*",), len(to.path or "*"))
    ]
    depths = {len(to.path or ()) for to in spelt}
    excepted = {
        both
        for to in destinations
        for prefix in to.excepted
        for depth in depths
        for both in _spellings(prefix, depth)
    }
    return tuple(dict.fromkeys(replace(to, excepted=tuple(sorted(excepted))) for to in spelt))


def _spellings(path: Segments, depth: int) -> list[Segments]:
    """Spell a path with and without .git after its repository, which is its first `depth` segments."""
    if len(path) < depth or "*" in path[depth - 1]:
        return [path]
    name = path[depth - 1].removesuffix(".git") or path[depth - 1]
    return [(*path[: depth - 1], end, *path[depth:]) for end in (name, f"{name}.git")]


def _git(fields: Fields) -> GitAccess:
    if not isinstance(fields.nodes["git"].value, dict):
        fields.get("git", _fetch)
        return GitAccess()
    section = fields.section("git", GIT_KEYS)
    section.need("push")
    options = section.each("options", _pattern, may_be_empty=True)
    return GitAccess(tuple(sorted(section.each("push", _ref_pattern))), tuple(sorted(options)))


def _fetch(text: str) -> str:
    if text.lower() != "fetch":
        raise ValueError('write fetch, or {push: ["refs/heads/agent/*"]}')
    return text


def _ref_pattern(text: str) -> str:
    if re.search(r"[\x00-\x20\x7f~^:?[\\]|\.\.|//|/$", text):
        raise ValueError('this is not a ref; the only wildcard is "*"')
    if not text.startswith("refs/"):
        raise ValueError(f"write the whole ref, as in refs/heads/{text.removeprefix('heads/')}")
    return text


def _graphql_entry(text: str) -> str:
    kind, dot, field = text.partition(".")
    entry = kind.lower() + ("" if field == "*" else dot + field)
    if not graphql.ENTRY.fullmatch(entry):
        raise ValueError("write query, mutation or subscription, or one root field as in mutation.addComment")
    return entry


def _pattern(text: str) -> str:
    if not text.isprintable() or ", " in text:
        raise ValueError("write one name or pattern; give several as a list")
    return text
