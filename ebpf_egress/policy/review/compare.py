"""Finds the respects in which one rule permits more than another."""

import json
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from ipaddress import collapse_addresses
from typing import NamedTuple

from ebpf_egress.config import scalars
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import CAPABILITIES, READ, READ_METHODS, TUNNEL, WRITE, WRITING
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.decide import guard
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.limits import or_infinity
from ebpf_egress.policy.load.merge import share_requests
from ebpf_egress.policy.payloads import BODYLESS, BUILT_IN, PayloadClass
from ebpf_egress.policy.rules import Inbound, Rule
from ebpf_egress.policy.shares import allows_more, spell_rule_share
from ebpf_egress.policy.stored import timestamp


class Gap(NamedTuple):
    """A respect in which the inner rule goes beyond the outer one, and what each says."""

    aspect: str
    outer: str
    inner: str


def in_force(policy: Policy, entry: IndexEntry, now: float) -> bool:
    """Say whether an entry can allow anything: it is unexpired, not denied, and its credential budgeted."""
    credential = entry.rule.credential
    budgeted = credential is None or not credential.unbudgeted(policy.budget.credentials)
    return budgeted and entry.rule.live(now) and not policy.denial(entry.destination.host)


def gaps(outer: IndexEntry, inner: IndexEntry, method: str | None = None) -> list[Gap]:
    """List where `inner` permits more than `outer`, whose destination covers it, for one method or all."""
    return list(_gaps(outer, inner, method))


def permits(rule: Rule) -> str:
    """Describe a rule's permissions in a few words."""
    if rule.opaque:
        return "any traffic"
    words = [str(rule.operations or (_methods(rule) if rule.methods else _capabilities(rule)))]
    words += ["foreign cookies stripped"] if rule.strips_cookies else []
    for to in rule.destinations[:1]:
        words += ["this exact path"] if to.exact and not rule.operations else []
        words += ["in any letter case"] if to.ignore_case else []
        words += [f"except {', '.join(map(paths.spell, to.excepted))}"] if to.excepted else []
    words += [f"payload {rule.payload_class}"] if rule.payload_class != "any" else []
    words += [f"credential {rule.credential}"] if rule.credential else []
    words += [f"then drops {', '.join(rule.then_drop)}"] if rule.then_drop else []
    return "; ".join(words)


def drop_gap(outer: Rule, inner: Rule) -> Gap:
    return Gap("then_drop", *(", ".join(rule.then_drop) or "nothing" for rule in (outer, inner)))


def compete(one: IndexEntry, other: IndexEntry) -> bool:
    """Say whether one request could pass both entries' rules, if their destinations overlap."""
    if one.rule.opaque or other.rule.opaque or share_requests(one.rule, other.rule):
        return True
    # git's fetch is a read on a named host and a write under a wildcard, so it needs no shared capability.
    return all(_fetches_git(entry) and "POST" in (entry.rule.methods or {"POST"}) for entry in (one, other))


def networks_within(inner: Iterable[names.Network], outer: Iterable[names.Network]) -> bool:
    listed = list(outer)
    joined: list[names.Network] = [
        *collapse_addresses(network for network in listed if network.version == 4),
        *collapse_addresses(network for network in listed if network.version == 6),
    ]
    return all(any(names.network_within(network, wide) for wide in joined) for network in inner)


def inbound_within(ports: range, sources: Sequence[names.Network], outer: Sequence[Inbound]) -> bool:
    """Say whether some entries together accept these sources on each of these ports."""
    edges = {ports.start, *(edge for entry in outer for edge in (entry.ports.start, entry.ports.stop))}
    return all(
        networks_within(
            sources, [source for entry in outer if port in entry.ports for source in entry.sources]
        )
        for port in edges
        if port in ports
    )


def _gaps(outer_entry: IndexEntry, inner_entry: IndexEntry, method: str | None) -> Iterator[Gap]:
    outer, inner = outer_entry.rule, inner_entry.rule
    if inner.opaque and not outer.opaque:
        yield Gap("capabilities", permits(outer), permits(inner))
    elif not outer.opaque:
        if outer.operations:
            yield from _operation_gaps(outer_entry, inner_entry)
        else:
            yield from _request_gaps(outer_entry, inner_entry, method)
        if inner.strips_cookies and not outer.strips_cookies and outer.credential != Credential():
            yield Gap("cookies", "deny", "strip")
        if not _payload_within(inner.payload, outer.payload):
            yield Gap("payload", _payload(outer.payload), _payload(inner.payload))
    if not set(outer.then_drop) <= set(inner.then_drop):
        yield drop_gap(outer, inner)
    if not _credential_within(inner, outer):
        yield Gap("credential", _credential(outer), _credential(inner))
    if not networks_within(_networks(inner_entry), _networks(outer_entry)):
        yield Gap(
            "networks", *(", ".join(map(str, _networks(e))) or "none" for e in (outer_entry, inner_entry))
        )
    if allows_more(inner, outer):
        yield Gap("budget", spell_rule_share(outer), spell_rule_share(inner))
    if or_infinity(inner.expires_at) > or_infinity(outer.expires_at):
        yield Gap("expiry", _expiry(outer), _expiry(inner))


def _request_gaps(outer_entry: IndexEntry, inner_entry: IndexEntry, method: str | None) -> Iterator[Gap]:
    outer, inner = outer_entry.rule, inner_entry.rule
    methods = {method} if method else inner.methods or _implied_methods(inner)
    if outer.methods is not None and (methods is None or not methods <= outer.methods):
        yield Gap("methods", _methods(outer), _methods(inner))
    if not inner.http_capabilities <= outer.capabilities:
        yield Gap("capabilities", _capabilities(outer), str(inner.operations or _capabilities(inner)))
    elif (methods is None or "POST" in methods) and _fetches_git(inner_entry) > _fetches_git(outer_entry):
        yield Gap("capabilities", "no git fetch (a wildcard host)", "git fetch")


def _operation_gaps(outer_entry: IndexEntry, inner_entry: IndexEntry) -> Iterator[Gap]:
    outer, inner, to = outer_entry.rule, inner_entry.rule, inner_entry.destination
    if outer.operations and not outer.operations.covers(inner.operations):
        yield Gap("operations", str(outer.operations), str(inner.operations or f"any, by {_methods(inner)}"))
    elif not (
        to.exact or outer_entry.destination.is_repository((to.path or ())[: len(to.written.path or ())])
    ):
        yield Gap("operations", f"the repository {outer_entry.destination}", f"the repository {to}")
    elif not inner.capabilities <= outer.capabilities:
        yield Gap("capabilities", _capabilities(outer), _capabilities(inner))


def _implied_methods(rule: Rule) -> frozenset[str] | None:
    """Return the methods that a rule's capabilities allow, or None for any. git's fetch reads by POST."""
    return None if rule.capabilities & WRITING else READ_METHODS | {"POST"}


def _fetches_git(entry: IndexEntry) -> bool:
    return (WRITE if "*" in entry.destination.written.host else READ) in entry.rule.capabilities


def _networks(entry: IndexEntry) -> tuple[names.Network, ...]:
    if names.is_address(entry.destination.host):
        return guard.open_networks(entry.destination, entry.rule.networks)
    return entry.rule.networks


def _payload_within(inner: PayloadClass, outer: PayloadClass) -> bool:
    if outer.name in BODYLESS:
        return inner.name in ("none", outer.name)
    if inner.name in BODYLESS:
        return not outer.reads_body
    types = inner.content_types
    return (
        or_infinity(inner.max_bytes) <= or_infinity(outer.max_bytes)
        and (outer.content_types is None or (types is not None and all(map(outer.accepts_type, types))))
        and (outer.json_schema is None or _canonical(outer) == _canonical(inner))
        and set(outer.forbid) <= set(inner.forbid)
        and set(outer.redact) <= {*inner.forbid, *inner.redact}
    )


def _canonical(payload: PayloadClass) -> str:
    """Return the schema as text, since Python holds 1 and True equal and JSON Schema does not."""
    return json.dumps(payload.json_schema, sort_keys=True)


def _credential_within(inner_rule: Rule, outer_rule: Rule) -> bool:
    inner, outer = (Credential() if rule.opaque else rule.credential for rule in (inner_rule, outer_rule))
    if inner is None or inner == outer:
        return True
    if outer is None or inner.name or outer.name:
        return False
    return outer.own_sha256 is None or (inner.own_sha256 is not None and inner.own_sha256 <= outer.own_sha256)


def _methods(rule: Rule) -> str:
    return ", ".join(sorted(rule.methods)) if rule.methods else "any that its capabilities imply"


def _capabilities(rule: Rule) -> str:
    return TUNNEL if rule.opaque else ", ".join(c for c in CAPABILITIES if c in rule.capabilities)


def _payload(payload: PayloadClass) -> str:
    if payload.name in BUILT_IN:
        return payload.name
    limits = [] if payload.max_bytes is None else [f"up to {scalars.exact_size(payload.max_bytes)}"]
    limits += payload.content_types or ()
    limits += [f"no {kind}" for kind in payload.forbid]
    limits += [f"{kind} masked" for kind in payload.redact]
    if payload.json_schema is not None:
        limits.append(f"schema {sha256(_canonical(payload).encode()).hexdigest()[:8]}")
    return f"{payload.name} ({', '.join(limits) or 'no limits'})"


def _credential(rule: Rule) -> str:
    credential = Credential() if rule.opaque else rule.credential
    if credential is None:
        return "none"
    if credential.name:
        return credential.described()
    digests = ", ".join(sorted(digest[:8] for digest in credential.own_sha256 or ()))
    return f"the agent's own ({digests})" if digests else "the agent's own"


def _expiry(rule: Rule) -> str:
    return "never" if rule.expires_at is None else timestamp(rule.expires_at)
