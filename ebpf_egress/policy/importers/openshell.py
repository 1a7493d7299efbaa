"""Imports the endpoints of an OpenShell policy, policy preset or provider profile."""

import re

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import quoted
from ebpf_egress.policy.importers.draft import ALL_METHODS, Draft, bracketed, items, mapping, text

_ACCESS = {
    "read-only": ("GET", "HEAD", "OPTIONS"),
    "read-write": ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"),
    "full": ALL_METHODS,
}
_OPERATIONS = {"read-only": ["query"], "read-write": ["query", "mutation"], "full": ["query", "mutation"]}
# Any other key might restrict its endpoint in a way that a rule would not.
_UNDERSTOOD = ("host", "port", "ports", "protocol", "tls", "enforcement", "access", "rules", "path")


def is_policy(record: dict[str, YamlNode]) -> bool:
    return "network_policies" in record or any("host" in mapping(n) for n in items(record.get("endpoints")))


def policy(file: str, record: dict[str, YamlNode]) -> Draft:
    draft = Draft(file, text(mapping(record.get("preset")).get("name")) or text(record.get("id")))
    for group in [mapping(node) for node in mapping(record.get("network_policies")).values()] or [record]:
        if binaries := group.get("binaries"):
            message = (
                'left out "binaries": a contract covers the whole sandbox, so any program gets this reach'
            )
            draft.note(binaries.key_line, message)
        for node in items(group.get("endpoints")):
            _endpoint(draft, node)
    draft.require_rules()
    return draft


def _endpoint(draft: Draft, node: YamlNode) -> None:
    endpoint = mapping(node)
    host, protocol = text(endpoint.get("host")), text(endpoint.get("protocol")).lower()
    ports = [text(port) for key in ("port", "ports") for port in items(endpoint.get(key))]
    access, path = text(endpoint.get("access")).lower(), text(endpoint.get("path"))
    is_opaque = not (protocol or access or path or "rules" in endpoint)

    def leave_out(why: str) -> None:
        draft.note(node.line, f"left out the endpoint on line {node.line}: {why}")

    if others := [key for key in endpoint if key not in _UNDERSTOOD]:
        leave_out(f"{quoted(others[0])} does not carry over")
    elif not host or not ports:
        leave_out("it needs a host and a port")
    elif is_opaque or (access == "full" and not (protocol or path)):
        draft.allow(node.line, host, ports)
    elif protocol == "graphql" and access in _OPERATIONS and re.fullmatch(r"(/[\w.-]+)+", path):
        for origin in _origins(host, ports):
            draft.allow_requests(node.line, origin + path, graphql=_OPERATIONS[access])
    elif protocol not in ("", "rest") or ("rules" in endpoint and (path or access)):
        leave_out("only REST rules, and GraphQL with a path and an access level, carry over")
    elif "rules" in endpoint:
        for rule in items(endpoint["rules"]):
            _rule(draft, rule, _origins(host, ports))
    elif access in _ACCESS:
        _allow(draft, node.line, _origins(host, ports), list(_ACCESS[access]), path or "**")
    else:
        leave_out(f"its access is not one of {', '.join(_ACCESS)}")


def _origins(host: str, ports: list[str]) -> list[str]:
    return [f"{'http' if port == '80' else 'https'}://{bracketed(host)}:{port}" for port in ports]


def _rule(draft: Draft, node: YamlNode, origins: list[str]) -> None:
    allow = mapping(mapping(node).get("allow"))
    method = text(allow.get("method")).upper()
    if (
        set(mapping(node)) != {"allow"}
        or set(allow) != {"method", "path"}
        or method not in ("*", *ALL_METHODS)
    ):
        draft.note(node.line, f"left out the rule on line {node.line}: only a method and a path carry over")
    else:
        _allow(
            draft, node.line, origins, list(ALL_METHODS) if method == "*" else [method], text(allow["path"])
        )


def _allow(draft: Draft, line: int, origins: list[str], methods: list[str], glob: str) -> None:
    """Allow the part of a path's glob that a prefix or an exact path can say."""
    is_prefix = glob == "**" or glob.endswith("/**")
    path = glob.removesuffix("**").rstrip("/") if is_prefix else glob
    if is_prefix and path:
        path += "/*"  # The glob needs something below its folder.
    if path.startswith("/**/"):
        path = "/*/*" + path.removeprefix("/**")
        draft.note(line, f"{quoted(glob)} is narrowed to two segments, such as an owner and a repository")
    if not is_prefix and re.search(r"[^*/]\*$", path):
        path = path.removesuffix("*")
    if not re.fullmatch(r"/|(/(\*|[^*?\[\]{}/]+))*", path):
        why = "a * must be a whole segment; for a token in the path, see {credential} in the manual"
        draft.note(line, f"left out {quoted(glob)}: {why}")
        return
    for origin in origins:
        if is_prefix:
            draft.allow_requests(line, origin + (path or "/"), methods=methods)
        else:
            draft.allow_requests(line, origin + path, methods=methods, exact=True)
