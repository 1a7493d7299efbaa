"""Converts a rule's credential to and from its stored form, and back to the way a contract writes it."""

from dataclasses import replace

import msgspec

from ebpf_egress.model.stored_policy import StoredCredential, StoredSigningScope
from ebpf_egress.policy.credentials import Credential, PathSlot, SigningScope
from ebpf_egress.policy.rules import Rule

StoredCredentials = StoredCredential | tuple[StoredCredential, ...] | str


def encode_credential(credential: Credential) -> StoredCredentials:
    if credential.name:
        parts = tuple(map(_encode_part, credential.injected))
        return parts if credential.others else parts[0]
    if credential.own_sha256 is None:
        return "own"
    return StoredCredential(own_sha256=tuple(sorted(credential.own_sha256)))


def decode_credential(stored: StoredCredentials) -> Credential:
    """Raise ValueError unless the stored form is one that `encode_credential` gives."""
    credential = Credential()
    if isinstance(stored, StoredCredential) and stored.own_sha256 is not None:
        credential = Credential(own_sha256=frozenset(stored.own_sha256))
    elif isinstance(stored, StoredCredential):
        credential = _decode_part(stored)
    elif isinstance(stored, tuple) and stored:
        credential = replace(_decode_part(stored[0]), others=tuple(map(_decode_part, stored[1:])))
    if encode_credential(credential) != stored:
        raise ValueError(f"unknown kind of `credential`: {msgspec.json.encode(stored).decode()}")
    return credential


def written_path_fields(rule: Rule) -> dict[str, object]:
    """Give the keys that a contract writes differently from the stored rule, if a credential is in a path."""
    if rule.credential is None or (slot := rule.credential.path_slot) is None:
        return {}
    destinations = [slot.marked(str(destination)) for destination in rule.destinations]
    parts = [
        msgspec.json.decode(msgspec.json.encode(_encode_part(part))) | ({"path": True} if part.path else {})
        for part in rule.credential.injected
    ]
    return {
        "destination": destinations if destinations[1:] else destinations[0],
        "credential": parts if parts[1:] else parts[0],
    }


def _encode_part(part: Credential) -> StoredCredential:
    stored = StoredCredential(part.name, env=part.env, replaces=part.replaces)
    if part.basic_user is not None:
        return msgspec.structs.replace(stored, basic_user=part.basic_user)
    if part.query:
        return msgspec.structs.replace(stored, query=part.query)
    if part.path:
        return msgspec.structs.replace(stored, path=str(part.path))
    if part.sigv4:
        return msgspec.structs.replace(stored, sigv4=StoredSigningScope(*part.sigv4))
    if part.client_cert:
        return msgspec.structs.replace(stored, client_cert=True)
    return msgspec.structs.replace(stored, header=part.header, prefix=part.prefix)


def _decode_part(stored: StoredCredential) -> Credential:
    part = Credential(
        stored.name,
        basic_user=stored.basic_user,
        query=stored.query,
        path=PathSlot.parse(stored.path) if stored.path else None,
        sigv4=SigningScope(stored.sigv4.service, stored.sigv4.region) if stored.sigv4 else None,
        client_cert=stored.client_cert,
        env=stored.env,
        replaces=stored.replaces,
    )
    return replace(part, header=stored.header, prefix=stored.prefix or "") if stored.header else part
