"""Compares what an agent's tools use with what its contract permits, both ways."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ebpf_egress.config import json_document, scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place, PolicyError, Problem, Source, quoted
from ebpf_egress.policy.capabilities import READ, READ_METHODS, WRITE, WRITING
from ebpf_egress.policy.credentials import Presented, presented_in
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.load.merge import about
from ebpf_egress.policy.load.rule import METHODS
from ebpf_egress.policy.matchers.git import GitAccess
from ebpf_egress.policy.review.compare import in_force
from ebpf_egress.policy.rules import Rule

MANIFEST_KEYS = ("tools", "version", "agent")
TOOL_KEYS = ("name", "origins", "methods", "description")

_MCP_SECTIONS = ("mcpServers", "servers", "context_servers")
_MCP_URLS = ("url", "serverUrl", "httpUrl")


class Use(NamedTuple):
    """One origin that one tool talks to."""

    tool: str
    origin: Destination
    methods: tuple[str, ...]
    """This is empty if the tool does not say which methods it uses."""
    place: Place
    is_mcp: bool = False
    credentials: Sequence[Presented] = ()


class Manifest(NamedTuple):
    agent: str | None
    uses: list[Use]
    place: Place


class ManifestDrift(NamedTuple):
    missing: list[Problem]
    """A tool uses these, and the contract does not permit them."""
    unused: list[Problem]
    """The contract permits these, and no tool uses them."""


def read_manifest(source: Source) -> Manifest:
    problems: list[Problem] = []
    node = json_document.parse(source, problems)
    top = Fields(source.name, problems, node, None)
    if "mcp" in top:
        top = top.section("mcp", None)
    if any(key in top for key in _MCP_SECTIONS):
        manifest = Manifest(None, list(_mcp_uses(top)), top.place)
    else:
        top = Fields(source.name, problems, node, MANIFEST_KEYS)
        top.need("tools")
        top.get("version", scalars.version)
        uses = [use for tool in top.items("tools") for use in _tool_uses(top.within(tool, TOOL_KEYS, "tool"))]
        manifest = Manifest(top.get("agent", scalars.agent), uses, top.at("agent"))
    if problems:
        raise PolicyError(problems)
    return manifest


def drift(policy: Policy, manifests: Iterable[Manifest], now: float) -> ManifestDrift:
    found = ManifestDrift([], [])
    live = [entry for entry in policy.index.entries if in_force(policy, entry, now)]
    uses: list[Use] = []
    for manifest in manifests:
        uses += manifest.uses
        if manifest.agent not in (None, policy.agent):
            message = f'the manifest is for "{manifest.agent}", but the contract is for "{policy.agent}"'
            found.missing.append(Problem(manifest.place, message))
    for use in uses:
        rules = [] if policy.denial(use.origin.host) else [e.rule for e in live if _serves(e, use.origin)]
        lacking = [method for method in use.methods if not any(_permits(r, use, method) for r in rules)]
        if lacking or not rules:
            what = " ".join(filter(None, (", ".join(lacking), str(use.origin))))
            what += " with a credential of its own" if use.credentials else ""
            found.missing.append(Problem(use.place, f"{use.tool} uses {what}, which no rule permits"))
    for _, rule, destination in sorted(live, key=lambda entry: entry.order[-1]):
        # A git rule has each repository twice, with and without .git.
        places = rule.destinations if isinstance(rule.operations, GitAccess) else [destination]
        users = [use for use in uses if any(map(use.origin.overlaps, places))]
        if not users:
            found.unused.append(about(rule, f"no tool uses {destination}"))
        elif not rule.operations and (spare := _spare_writes(rule, users)):
            found.unused.append(about(rule, f"no tool uses {spare} on {destination}"))
    return found


def _serves(entry: IndexEntry, origin: Destination) -> bool:
    """An origin with no path says nothing about paths, so a rule for any part of it will do."""
    to = entry.destination
    # What lies below a tool's origin is unknown too, so `exact` and `except` are held against only that path.
    return to.covers(replace(origin, path=origin.path or to.path, exact=True))


def _permits(rule: Rule, use: Use, method: str) -> bool:
    if rule.opaque:
        return True
    needs = {WRITE} if use.is_mcp else {READ} if method in READ_METHODS else WRITING
    if method == "POST" and (use.origin.path or ("",))[-1] == "git-upload-pack":
        needs = {READ}
    return (
        (rule.methods is None or method in rule.methods)
        and not rule.http_capabilities.isdisjoint(needs)
        and not (use.is_mcp and rule.payload.max_bytes == 0)
        and (not use.credentials or rule.credential is not None)
    )


def _spare_writes(rule: Rule, users: list[Use]) -> str:
    if rule.opaque or not rule.capabilities & WRITING or not all(use.methods for use in users):
        return ""
    used = {method for use in users for method in use.methods}
    used |= {"DELETE"} if any(use.is_mcp for use in users) else set()  # DELETE ends an MCP session.
    if rule.methods:
        return ", ".join(sorted(rule.methods - READ_METHODS - used))
    return "" if used - READ_METHODS else ", ".join(sorted(rule.capabilities & WRITING))


def _tool_uses(tool: Fields) -> Iterator[Use]:
    tool.need("name")
    name = f"tool {quoted(tool.get('name', scalars.prose) or '')}"
    methods = tool.each("methods", scalars.one_of(METHODS))
    for node in tool.items("origins"):
        if origin := tool.read("origins", node, parse_destination):
            yield Use(name, origin, methods if origin.is_web else (), Place(tool.file, node.line))


def _mcp_uses(config: Fields) -> Iterator[Use]:
    for key in _MCP_SECTIONS:
        for name, server in config.section(key, None).sections(None):
            for node in _mcp_urls(server):
                # A query or a user name may hold a secret, so neither reaches a message.
                url = re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", str(node.value))
                if "${" in url:
                    server.complain("its URL has a variable; expand it first", node.line)
                elif origin := server.read("url", YamlNode(node.line, url), parse_destination):
                    headers = [(header.lower(), "") for header in server.section("headers", None).nodes]
                    place = Place(config.file, node.line)
                    yield Use(
                        f"MCP server {quoted(name)}", origin, ("POST",), place, True, presented_in(headers)
                    )


def _mcp_urls(server: Fields) -> list[YamlNode]:
    """A server that is a local command has none, unless the command is the `mcp-remote` bridge."""
    words = [node for node in server.items("command") + server.items("args") if isinstance(node.value, str)]
    if any("mcp-remote" in str(node.value) for node in words):
        return [node for node in words if re.match("https?://", str(node.value))][:1]
    return [node for key in _MCP_URLS for node in server.items(key) if isinstance(node.value, str)]
