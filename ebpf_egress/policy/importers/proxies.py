"""Imports allowlists of hosts: plain lists, Smokescreen's ACL and sandbox-runtime's settings."""

import re
from collections.abc import Iterator

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import quoted, refusal
from ebpf_egress.policy import names
from ebpf_egress.policy.importers.draft import (
    ALL_METHODS,
    WEB_PORTS,
    Draft,
    any_depth,
    items,
    mapping,
    split_port,
    text,
)

_HOST = re.compile(r"\.?[\w*][\w*.-]*(/[0-9]+)?|\[?[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*\]?(/[0-9]+)?")
_NOT_A_LIST = "only a plain list of allowed hosts can be imported"
_ANY_PORT = "a host with no port could use any port; here it gets https on 443 and http on 80"


def plain_lines(file: str, content: str) -> Iterator[YamlNode]:
    for number, line in enumerate(content.splitlines(), 1):
        line = re.sub(r"^\s*- |(^|\s)#.*", "", line)
        if re.match(r"\s*(0\.0\.0\.0|127\.0\.0\.1|::1?)\s+\S", line):
            raise refusal(
                f"this is a line of a hosts file, which may block the name; {_NOT_A_LIST}", file, number
            )
        yield from (YamlNode(number, word.strip("\"'")) for word in re.findall(r"[^\s,;]+", line))


def plain_list(draft: Draft, entries: list[YamlNode], deep_wildcards: bool) -> Draft:
    """A word that is no host may turn the meaning of those around it, as `deny` does, so it is an error."""
    for node in entries:
        entry = text(node)
        host, port = split_port(entry)
        if re.match(r"[a-z]+://|[\w*][\w*.-]*\.[A-Za-z][\w-]*(:[0-9]+)?/", entry, re.IGNORECASE):
            _allow_url(draft, node.line, entry)
        elif not _HOST.fullmatch(host) or not (port or "." in host or ":" in host):
            cause = f"{quoted(entry)} is not a host (if it is one, give its port); {_NOT_A_LIST}"
            raise refusal(cause, draft.file, node.line)
        elif host.startswith("."):  # This is how Squid writes a domain and all its subdomains.
            draft.allow(node.line, host[1:], [port or "443"])
            draft.allow(node.line, "**" + host, [port or "443"])
        else:
            if host.startswith("*.") and not deep_wildcards:
                draft.note(node.line, '"*." matches one label; for any depth, import with --deep-wildcards')
            draft.allow(node.line, any_depth(host) if deep_wildcards else host, [port or "443"])
    draft.require_rules()
    return draft


def _allow_url(draft: Draft, line: int, url: str) -> None:
    """A list says nothing of methods, so a URL permits all of them, and a lone slash is the whole host."""
    origin, path = re.findall(r"((?:[^/]*//)?[^/]*)(.*)", url)[0]
    if path in ("", "/") or not re.match("https?:|[^:/]*(:[0-9]+)?$", origin, re.IGNORECASE):
        draft.allow_url(line, url.removesuffix("/"))
    else:
        draft.allow_requests(line, url, methods=list(ALL_METHODS))


def smokescreen(file: str, acl: dict[str, YamlNode]) -> Iterator[Draft]:
    services = [(text(mapping(node).get("name")), node) for node in items(acl.get("services"))]
    for name, node in services + ([("default", acl["default"])] if "default" in acl else []):
        draft, service = Draft(file, name), mapping(node)
        own, shared = items(service.get("allowed_domains")), items(acl.get("global_allow_list"))
        for entry in own + shared:
            draft.note(entry.line, _ANY_PORT)
            draft.allow(entry.line, any_depth(text(entry)), WEB_PORTS)
        action = text(service.get("action")).lower()
        if action in ("open", "report"):
            draft.allow(node.line, names.ANY_HOST, WEB_PORTS)
            advice = 'remove the rule "any" to enforce the list, and try that with --observe'
            draft.note(node.line, f'the action "{action}" allows any host; {advice}')
        elif action != "enforce":
            raise refusal(f"the action of {quoted(name)} must be enforce, report or open", file, node.line)
        for entry in items(acl.get("global_deny_list")):
            _global_denial(draft, entry, own, shared, action)
        _note_rest(draft, service, "name", "project", "action", "allowed_domains")
        _note_rest(draft, acl, "version", "services", "default", "global_allow_list", "global_deny_list")
        yield draft


def sandbox_runtime(draft: Draft, settings: dict[str, YamlNode]) -> Draft:
    """Claude Code's settings hold the same keys under `sandbox`."""
    settings = mapping(settings.get("sandbox")) or settings
    network = mapping(settings.get("network")) or settings
    for node in items(network.get("allowedDomains")):
        host, port = split_port(text(node))
        if port is None:
            draft.note(node.line, _ANY_PORT)
        draft.allow(node.line, any_depth(host), [port] if port else WEB_PORTS)
    for node in items(network.get("deniedDomains")):
        host, port = split_port(text(node))
        if port:
            draft.note(node.line, f"deny has no ports, so {quoted(host)} is denied on all, not only {port}")
        draft.deny(node.line, any_depth(host))
    _note_rest(draft, network, "allowedDomains", "deniedDomains", "network")
    if network is not settings:
        _note_rest(draft, settings, "network")
    if items(network.get("allowedDomains")):
        draft.require_rules()
    return draft


def _global_denial(
    draft: Draft, entry: YamlNode, own: list[YamlNode], shared: list[YamlNode], action: str
) -> None:
    """In Smokescreen a service's own list beats the global denials; here `deny` beats every rule."""
    denied = any_depth(text(entry)).lower()

    def touches(nodes: list[YamlNode]) -> bool:
        return any(names.overlap(denied, any_depth(text(node)).lower()) for node in nodes)

    if touches(own):
        if action == "enforce" and not touches(shared):
            return
        draft.note(entry.line, f"the denial of {quoted(denied)} now also beats the service's allowed_domains")
    draft.deny(entry.line, denied)


def _note_rest(draft: Draft, nodes: dict[str, YamlNode], *understood: str) -> None:
    for key, node in nodes.items():
        if key not in understood:
            draft.note(node.key_line, f"left out {quoted(key)}: a contract has no such setting")
