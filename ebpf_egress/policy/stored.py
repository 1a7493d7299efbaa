"""Converts the parts of a policy to and from the form that the audit log and the run records hold."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from ipaddress import ip_network
from typing import Literal

import msgspec

from ebpf_egress.config.sources import PolicyError, quoted, refusal
from ebpf_egress.model.ports import spell_ports
from ebpf_egress.model.stored_policy import (
    VERSION,
    StoredGit,
    StoredInbound,
    StoredMcp,
    StoredPayloadClass,
    StoredPolicy,
    StoredRule,
    StoredRuleBudget,
)
from ebpf_egress.policy import paths
from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.matchers.git import GitAccess
from ebpf_egress.policy.matchers.graphql import GraphqlAccess
from ebpf_egress.policy.matchers.mcp import McpAccess
from ebpf_egress.policy.matchers.operations import OperationMatcher
from ebpf_egress.policy.payloads import BUILT_IN, FORBIDDABLE, PayloadClass
from ebpf_egress.policy.rules import Inbound, Rule
from ebpf_egress.policy.stored_credential import decode_credential, encode_credential


class _FormatVersion(msgspec.Struct):
    """The one field that every format of the stored policy has."""

    version: int


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def parse(data: bytes) -> StoredPolicy:
    """Decode a stored policy. The version comes first, since it explains any other difference."""
    try:
        check_version(msgspec.json.decode(data, type=_FormatVersion).version)
        return msgspec.json.decode(data, type=StoredPolicy)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise unreadable(error) from None


def check_version(version: int) -> None:
    if not 1 <= version <= VERSION:
        raise refusal(
            f"this policy was recorded in format {version}, and this release reads up to {VERSION}; "
            "upgrade ebpf-egress"
        )


def unreadable(cause: Exception) -> PolicyError:
    """Return the error for a stored policy that does not decode, alone or inside an event or a record."""
    return refusal(
        f"this release cannot read a stored policy ({cause}), and will not ignore any part of it; "
        "if a later release wrote it, upgrade ebpf-egress"
    )


def encode_rule(rule: Rule) -> StoredRule:
    destinations, matcher = rule.destinations, rule.operations
    is_narrowed = any(destination.part_of for destination in destinations)
    return StoredRule(
        id=rule.id,
        destination=tuple(map(str, destinations)),
        part_of=tuple(str(destination.written) for destination in destinations) if is_narrowed else None,
        exact=any(destination.exact for destination in destinations),
        except_=tuple(paths.spell(prefix) for to in destinations[:1] for prefix in to.excepted),
        ignore_case=any(destination.ignore_case for destination in destinations),
        class_=rule.class_,
        capabilities=tuple(capability for capability in CAPABILITIES if capability in rule.capabilities),
        methods=None if rule.methods is None else tuple(sorted(rule.methods)),
        git=_encode_git(matcher) if isinstance(matcher, GitAccess) else None,
        graphql=matcher.allowed if isinstance(matcher, GraphqlAccess) else None,
        mcp=StoredMcp(matcher.tools, matcher.resources, matcher.prompts)
        if isinstance(matcher, McpAccess)
        else None,
        then_drop=rule.then_drop,
        cookies="strip" if rule.strips_cookies else "deny",
        payload_class=rule.payload_class,
        payload=None if rule.payload_class in BUILT_IN else encode_payload_class(rule.payload),
        credential=None if rule.credential is None else encode_credential(rule.credential),
        networks=tuple(map(str, rule.networks)),
        budget=StoredRuleBudget(rule.bytes_out, rule.requests, rule.separate) if rule.has_share else None,
        expires_at=None if rule.expires_at is None else timestamp(rule.expires_at),
        purpose=rule.purpose,
        requested_by=rule.requested_by,
        approved_by=rule.approved_by,
        justification=rule.justification,
    )


def decode_rule(rule: StoredRule) -> Rule:
    """Raise ValueError if the rule has a value that this release does not know."""
    written = zip(rule.destination, rule.part_of or rule.destination, strict=True)
    if rule.payload is None:
        _check_known("payload_class", [rule.payload_class], BUILT_IN)
    _check_known("capabilities", rule.capabilities, CAPABILITIES)
    return Rule(
        id=rule.id,
        destinations=tuple(_decode_destination(rule, *pair) for pair in written),
        class_=rule.class_,
        capabilities=frozenset(rule.capabilities),
        methods=None if rule.methods is None else frozenset(rule.methods),
        operations=_decode_matcher(rule),
        then_drop=rule.then_drop,
        strips_cookies=rule.cookies == "strip",
        payload=(
            BUILT_IN[rule.payload_class]
            if rule.payload is None
            else decode_payload_class(rule.payload_class, rule.payload)
        ),
        credential=None if rule.credential is None else decode_credential(rule.credential),
        networks=tuple(map(ip_network, rule.networks)),
        bytes_out=None if rule.budget is None else rule.budget.bytes_out,
        requests=None if rule.budget is None else rule.budget.requests,
        separate=rule.budget is not None and rule.budget.separate,
        expires_at=None if rule.expires_at is None else datetime.fromisoformat(rule.expires_at).timestamp(),
        purpose=rule.purpose,
        requested_by=rule.requested_by,
        approved_by=rule.approved_by,
        justification=rule.justification,
    )


def encode_inbound(inbound: Inbound) -> StoredInbound:
    ports = inbound.ports
    return StoredInbound(
        ports.start if len(ports) == 1 else spell_ports(ports), tuple(map(str, inbound.sources))
    )


def encode_payload_class(payload: PayloadClass) -> StoredPayloadClass:
    return StoredPayloadClass(
        payload.max_bytes, payload.content_types, payload.json_schema, payload.forbid, payload.redact
    )


def decode_payload_class(name: str, payload: StoredPayloadClass) -> PayloadClass:
    _check_known("forbid", payload.forbid, FORBIDDABLE)
    _check_known("redact", payload.redact, FORBIDDABLE)
    return PayloadClass(
        name, payload.max_bytes, payload.content_types, payload.json_schema, payload.forbid, payload.redact
    )


def _encode_git(access: GitAccess) -> StoredGit | Literal["fetch"]:
    return StoredGit(access.push, access.options) if access.push else "fetch"


def _decode_matcher(rule: StoredRule) -> OperationMatcher | None:
    if rule.git:
        return GitAccess(rule.git.push, rule.git.options) if isinstance(rule.git, StoredGit) else GitAccess()
    if rule.mcp:
        return McpAccess(rule.mcp.tools, rule.mcp.resources, rule.mcp.prompts)
    return None if rule.graphql is None else GraphqlAccess(rule.graphql)


def _decode_destination(rule: StoredRule, text: str, written: str) -> Destination:
    destination = parse_destination(text)
    if rule.exact or rule.ignore_case or rule.except_:
        excepted = tuple(map(paths.parse_prefix, rule.except_))
        destination = replace(destination, exact=rule.exact, ignore_case=rule.ignore_case, excepted=excepted)
    return destination if written == text else replace(destination, part_of=parse_destination(written))


def _check_known(field: str, values: Iterable[str], known: Collection[str]) -> None:
    for value in values:
        if value not in known:
            raise ValueError(f"unknown value {quoted(value)} of `{field}`")
