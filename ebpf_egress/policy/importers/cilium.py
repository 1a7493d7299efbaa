"""Imports the egress rules of a CiliumNetworkPolicy."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.sources import quoted
from ebpf_egress.policy.importers.draft import ALL_METHODS, WEB_PORTS, Draft, bracketed, items, mapping, text
from ebpf_egress.policy.load.rule import METHODS

_MAX_RANGE = 64
_HOSTS = ("toFQDNs", "toCIDR", "toCIDRSet")


class _Spec(NamedTuple):
    name: str
    namespace: str
    keys: dict[str, YamlNode]

    def may_share_pods(self, other: "_Spec") -> bool:
        ours, theirs = (
            mapping(mapping(s.keys.get("endpointSelector")).get("matchLabels")) for s in (self, other)
        )
        if self.namespace and other.namespace and self.namespace != other.namespace:
            return False
        return all(text(ours[label]) == text(theirs[label]) for label in ours.keys() & theirs.keys())


def policies(file: str, documents: list[YamlNode]) -> Iterator[Draft]:
    """Yield a draft for each spec, as each may select other pods. Denials bind every pod that they select."""
    specs: list[_Spec] = []
    for document in documents:
        for node in items(mapping(document).get("items")) or [document]:
            resource = mapping(node)
            if text(resource.get("kind")).startswith("Cilium"):
                name, namespace = (
                    text(mapping(resource.get("metadata")).get(k)) for k in ("name", "namespace")
                )
                written = items(resource.get("spec")) + items(resource.get("specs"))
                specs += (_Spec(name, namespace, mapping(spec)) for spec in written)
    denying = [spec for spec in specs if "egressDeny" in spec.keys]
    namespaces: dict[str, set[str]] = {}
    for spec in specs:
        namespaces.setdefault(spec.name, set()).add(spec.namespace)
    for spec in specs:
        is_ambiguous = spec.namespace and len(namespaces[spec.name]) > 1
        draft = Draft(file, f"{spec.namespace}/{spec.name}" if is_ambiguous else spec.name)
        _spec(draft, spec.keys)
        for other in filter(spec.may_share_pods, denying):
            for node in items(other.keys["egressDeny"]):
                _deny(draft, node)
        yield draft


def _spec(draft: Draft, spec: dict[str, YamlNode]) -> None:
    for key, node in spec.items():
        if key not in ("egress", "egressDeny", "description", "labels"):
            draft.note(node.key_line, f"left out {quoted(key)}: a contract covers one agent's egress")
    for node in items(spec.get("egress")):
        rule = mapping(node)
        if others := [key for key in rule if key not in (*_HOSTS, "toPorts")]:
            why = "every run has its own resolver" if _is_dns(rule) else "only names and CIDRs carry over"
            draft.note(node.line, f"left out the rule with {', '.join(others)} on line {node.line}: {why}")
        elif not any(key in rule for key in _HOSTS):
            draft.note(node.line, f"left out the rule on line {node.line}: it names no host")
        else:
            for line, host in _hosts(draft, rule):
                _allow(draft, line, host, items(rule.get("toPorts")))


def _deny(draft: Draft, node: YamlNode) -> None:
    rule = mapping(node)
    sets = [mapping(each) for each in items(rule.get("toCIDRSet"))]
    cidrs = items(rule.get("toCIDR")) + [each["cidr"] for each in sets if "cidr" in each]
    if (
        not cidrs
        or set(rule) - {"toCIDR", "toCIDRSet", "toPorts", "icmps"}
        or not all("cidr" in s for s in sets)
    ):
        advice = "without it the contract would be wider, so write it as CIDRs or remove it"
        draft.refuse(node.line, f"cannot carry over this egressDeny; {advice}")
        return
    for cidr in cidrs:
        draft.deny(cidr.line, text(cidr))
    if set(rule) != {"toCIDR"}:
        draft.note(node.line, f"the egressDeny on line {node.line} now denies its whole CIDRs, on every port")


def _is_dns(rule: dict[str, YamlNode]) -> bool:
    ports = [
        mapping(port) for block in items(rule.get("toPorts")) for port in items(mapping(block).get("ports"))
    ]
    return bool(ports) and all(text(port.get("port")) == "53" for port in ports)


def _hosts(draft: Draft, rule: dict[str, YamlNode]) -> Iterator[tuple[int, str]]:
    for node in items(rule.get("toFQDNs")):
        name = text(mapping(node).get("matchName")) or text(mapping(node).get("matchPattern"))
        yield node.line, "**" if name == "*" else name
    yield from ((node.line, text(node)) for node in items(rule.get("toCIDR")))
    for node in items(rule.get("toCIDRSet")):
        if set(mapping(node)) == {"cidr"}:
            yield node.line, text(mapping(node)["cidr"])
        else:
            draft.note(
                node.line, f"left out the toCIDRSet on line {node.line}: only a plain cidr carries over"
            )


def _allow(draft: Draft, line: int, host: str, blocks: list[YamlNode]) -> None:
    for node in blocks or [YamlNode(line, {})]:
        block = mapping(node)
        layer7 = mapping(block.get("rules"))
        if others := sorted(set(block) - {"ports", "rules"} | set(layer7) - {"http"}):
            draft.note(node.line, f"left out the ports on line {node.line}: {others[0]} does not carry over")
            continue
        requests = items(layer7.get("http"))
        for protocol, port in _ports(draft, node.line, items(block.get("ports"))):
            if not requests:
                draft.allow(line, host, [port], protocol)
            for request in requests if protocol == "tcp" else ():
                _allow_request(
                    draft, f"{'https' if port == '443' else 'http'}://{bracketed(host)}:{port}", request
                )


def _ports(draft: Draft, line: int, nodes: list[YamlNode]) -> Iterator[tuple[str, str]]:
    for node in nodes or [YamlNode(line, {})]:
        entry = mapping(node)
        first = text(entry.get("port")) or "0"
        last = text(entry.get("endPort")) or first
        protocol = text(entry.get("protocol")).lower() or "any"
        protocols = ("tcp", "udp") if protocol == "any" else (protocol,)
        if first == "0":
            draft.note(node.line, "a rule for all ports gets only https on 443 and http on 80")
            yield from (("tcp", port) for port in WEB_PORTS if "tcp" in protocols)
        elif re.fullmatch("[0-9]{1,5}-[0-9]{1,5}", f"{first}-{last}") and int(last) - int(first) < _MAX_RANGE:
            yield from ((p, str(port)) for port in range(int(first), int(last) + 1) for p in protocols)
        else:
            why = f"only numbers and ranges of up to {_MAX_RANGE} carry over"
            draft.note(node.line, f"left out the port {quoted(first)}: {why}")


def _allow_request(draft: Draft, origin: str, node: YamlNode) -> None:
    """Cilium's method and path are regular expressions. Those that say a list and a prefix carry over."""
    request = mapping(node)
    method, path = text(request.get("method")), text(request.get("path"))
    methods = method.strip("^()$").split("|") if method not in ("", ".*") else list(ALL_METHODS)
    prefix = re.fullmatch(r"\^?((?:/(?:[\w~@-]|\\\.)+)*)(?:/\.\*|\(/\.\*\)\?)\$?|\.\*|", path)
    if set(request) - {"method", "path"} or not prefix or not set(methods) <= set(METHODS):
        why = "only methods and a path of the form /prefix/.* carry over"
        draft.note(node.line, f"left out the http rule on line {node.line}: {why}")
        return
    url = origin + (prefix[1] or "").replace("\\", "")
    draft.allow_requests(node.line, url, methods=methods)
