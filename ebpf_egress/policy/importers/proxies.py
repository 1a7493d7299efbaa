"""Imports allowlists of hosts: plain lists, Smokescreen's ACL and sandbox-runtime's settings."""

import re
from collections.abc import Iterator

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import quoted, refusal
from ebpf_egress.policy import names
from ebpf_egress.policy.importers.draft import WEB_PORTS, Draft, any_depth, items, mapping, split_port, text

_ANY_PORT = "a host with no port could use any port; here it gets https on 443 and http on 80"


def plain_lines(content: str) -> Iterator[YamlNode]:
    for number, line in enumerate(content.splitlines(), 1):
        line = re.sub(r"^\s*- |(^|\s)#.*", "", line)
        yield from (YamlNode(number, word.strip("\"'")) for word in re.findall(r"[^\s,;]+", line))


def plain_list(draft: Draft, entries: list[YamlNode], deep_wildcards: bool) -> Draft:
    for node in entries:
        entry = text(node)
        host, port = split_port(entry)
        if "://" in entry or re.search(r"[A-Za-z].*/", entry.partition(":")[0]):
            draft.allow_url(node.line, entry)
        elif host.startswith("."):  # This is how Squid writes a domain and all its subdomains.
            draft.allow(node.line, host[1:], [port or "443"])
            draft.allow(node.line, "**" + host, [port or "443"])
        elif "." not in host and ":" not in host and port is None:
            draft.note(node.line, f"left out {quoted(entry)}: not a host name; if it is one, give its port")
        else:
            if host.startswith("*.") and not deep_wildcards:
                draft.note(node.line, '"*." matches one label; for any depth, import with --deep-wildcards')
            draft.allow(node.line, any_depth(host) if deep_wildcards else host, [port or "443"])
    return draft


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
