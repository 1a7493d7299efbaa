"""A policy as JSON: the form in the audit log and the run store. It spells things as a contract does."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from ipaddress import ip_network
from typing import Any

from ebpf_egress.config.sources import refusal
from ebpf_egress.policy.capabilities import CAPABILITIES
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass
from ebpf_egress.policy.rules import Budget, Deny, Inbound, Rule

VERSION = 1

Json = dict[str, Any]


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def encode(policy: Mapping[str, Any]) -> Json:
    budget = policy["budget"]
    return {
        "version": VERSION,
        "agent": policy["agent"],
        "identity": policy["identity"],
        "budget": asdict(budget) | {"credentials": list(budget.credentials)},
        "rules": [encode_rule(rule) for rule in policy["rules"]],
        "deny": [{"id": d.id, "class": d.class_, "hosts": list(d.hosts)} for d in policy["deny"]],
        "inbound": [{"port": i.port, "from": list(map(str, i.sources))} for i in policy["inbound"]],
        "payload_classes": {name: _encode_payload(p) for name, p in policy["payload_classes"].items()},
        "sources": [{"name": name, "sha256": digest} for name, digest in policy["sources"]],
        "dropped": [encode_rule(rule) for rule in policy["dropped"]],
        "capped": list(policy["capped"]),
    }


def decode(value: Mapping[str, Any]) -> Json:
    """The arguments of Policy."""
    if value.get("version") != VERSION:
        raise refusal(f"this policy was recorded in format {value.get('version')}; we read format {VERSION}")
    budget = value["budget"]
    return {
        "agent": value["agent"],
        "identity": value["identity"],
        "budget": Budget(**{**budget, "credentials": tuple(budget["credentials"])}),
        "rules": tuple(map(_decode_rule, value["rules"])),
        "deny": tuple(Deny(tuple(d["hosts"]), d["id"], d["class"]) for d in value["deny"]),
        "inbound": tuple(Inbound(i["port"], tuple(map(ip_network, i["from"]))) for i in value["inbound"]),
        "payload_classes": {name: _decode_payload(name, p) for name, p in value["payload_classes"].items()},
        "sources": tuple((source["name"], source["sha256"]) for source in value["sources"]),
        "dropped": tuple(map(_decode_rule, value["dropped"])),
        "capped": tuple(value["capped"]),
    }


def encode_rule(rule: Rule) -> Json:
    parts = [str(to.written) for to in rule.destinations]
    fields = {
        "id": rule.id,
        "destination": list(map(str, rule.destinations)),
        "part_of": parts if any(to.part_of for to in rule.destinations) else None,
        "class": rule.class_,
        "capabilities": [capability for capability in CAPABILITIES if capability in rule.capabilities],
        "methods": None if rule.methods is None else sorted(rule.methods),
        "payload_class": rule.payload_class,
        "payload": None if rule.payload_class in BUILT_IN else _encode_payload(rule.payload),
        "credential": rule.credential and _encode_credential(rule.credential),
        "networks": list(map(str, rule.networks)) or None,
        "budget": None if rule.bytes_out is None else {"bytes_out": rule.bytes_out},
        "expires_at": None if rule.expires_at is None else timestamp(rule.expires_at),
        "purpose": rule.purpose,
        "requested_by": rule.requested_by,
        "justification": rule.justification,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _decode_rule(value: Json) -> Rule:
    name = value["payload_class"]
    written: list[str] = value.get("part_of") or value["destination"]
    return Rule(
        id=value["id"],
        destinations=tuple(map(_decode_destination, value["destination"], written)),
        class_=value["class"],
        capabilities=frozenset(value["capabilities"]),
        methods=frozenset(value["methods"]) if "methods" in value else None,
        payload=BUILT_IN.get(name) or _decode_payload(name, value["payload"]),
        credential=_decode_credential(value["credential"]) if "credential" in value else None,
        networks=tuple(map(ip_network, value.get("networks", ()))),
        bytes_out=value.get("budget", {}).get("bytes_out"),
        expires_at=datetime.fromisoformat(value["expires_at"]).timestamp() if "expires_at" in value else None,
        purpose=value.get("purpose"),
        requested_by=value.get("requested_by"),
        justification=value.get("justification"),
    )


def _decode_destination(text: str, written: str) -> Destination:
    destination = parse_destination(text)
    return destination if written == text else replace(destination, part_of=parse_destination(written))


def _encode_credential(credential: Credential) -> Json | str:
    if credential.basic_user is not None:
        return {"name": credential.name, "basic_user": credential.basic_user}
    if credential.name:
        return {"name": credential.name, "header": credential.header, "prefix": credential.prefix}
    return "own" if credential.own_sha256 is None else {"own_sha256": sorted(credential.own_sha256)}


def _decode_credential(value: Json | str) -> Credential:
    if isinstance(value, str):
        return Credential()
    if "own_sha256" in value:
        return Credential(own_sha256=frozenset(value["own_sha256"]))
    return Credential(**value)


def _encode_payload(payload: PayloadClass) -> Json:
    return {
        "max_bytes": payload.max_bytes,
        "content_types": None if payload.content_types is None else list(payload.content_types),
        "json_schema": payload.json_schema,
        "forbid": list(payload.forbid),
    }


def _decode_payload(name: str, value: Json) -> PayloadClass:
    types = None if value["content_types"] is None else tuple(value["content_types"])
    return PayloadClass(name, value["max_bytes"], types, value["json_schema"], tuple(value["forbid"]))
