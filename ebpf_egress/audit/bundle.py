"""Makes and checks a bundle: an in-toto statement about one run's records, in a signed DSSE envelope."""

import base64
import hashlib
import json
from collections.abc import Sequence
from typing import Literal

import msgspec

from ebpf_egress.audit.log import keys, records
from ebpf_egress.errors import EgressError
from ebpf_egress.model.events import Endorsement, Narrowed, Reauthorized, RunStarted, TotalsEvent, Widened
from ebpf_egress.model.evidence import ChainCheck
from ebpf_egress.model.reconciliation import Reconciliation

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:ebpf-egress:run-evidence:v1"
MAX_RECORD_BYTES = 256 << 20
MAX_FILE_BYTES = 3 * MAX_RECORD_BYTES


class BundleRefused(EgressError):
    """The file is not what the holder of a trusted key signed."""


class RunEvidence(msgspec.Struct, kw_only=True):
    """Policies and totals are repeated from the records, so that a reader need not look for them."""

    run_id: str
    agent: str
    node: str
    made_at: str
    until: str | None
    log_head: str
    chain: ChainCheck
    policies: list[dict[str, object]]
    totals: dict[str, object] | None
    reconciliation: dict[str, object]
    endorsements: list[Endorsement]
    records: list[str]  # These are the lines as stored, so each can be checked against its hash.


class _Subject(msgspec.Struct):
    name: str
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename={"type": "_type", "predicate_type": "predicateType"}):
    type: str
    subject: list[_Subject]
    predicate_type: str
    predicate: RunEvidence


class _Signature(msgspec.Struct, forbid_unknown_fields=True):
    keyid: str
    sig: str


class _Envelope(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    payload_type: Literal["application/vnd.in-toto+json"]
    payload: str
    signatures: list[_Signature]


class _Endorsed(msgspec.Struct):
    endorsements: list[Endorsement]


class _Unverified(msgspec.Struct):
    """Only this much is read of a statement before its signature has been checked."""

    predicate: _Endorsed


def gather(
    lines: Sequence[bytes],
    reconciliation: Reconciliation,
    chain: ChainCheck,
    head: str,
    now: str,
    until: str | None,
) -> RunEvidence:
    policies: list[dict[str, object]] = []
    totals = None
    for line in lines:
        header = records.parse_header(line)
        name = header.name if header else ""
        if name in (RunStarted.name, Narrowed.name, Widened.name, Reauthorized.name):
            record = msgspec.json.decode(line)
            policies.append({key: record.get(key) for key in ("seq", "ts", "event", "policy_hash", "policy")})
        elif name in ("summary", "run_ended"):
            record = msgspec.json.decode(line)
            totals = {key: record[key] for key in TotalsEvent.__struct_fields__ if key in record}
    return RunEvidence(
        run_id=reconciliation["run_id"],
        agent=reconciliation["agent"],
        node=chain["node"],
        made_at=now,
        until=until,
        log_head=head,
        chain=chain,
        policies=policies,
        totals=totals,
        reconciliation=dict(reconciliation),
        endorsements=[],
        records=[line.decode(errors="backslashreplace").rstrip("\n") for line in lines],
    )


def signed(evidence: RunEvidence, key: keys.SigningKey) -> bytes:
    evidence.endorsements = key.endorsements
    subject = _Subject(f"{evidence.node}/{evidence.run_id}", {"sha256": _digest(evidence)})
    payload = records.encode(_Statement(STATEMENT_TYPE, [subject], PREDICATE_TYPE, evidence))
    signature = _Signature(_key_id(key.public), key.sign(_pre_authentication_encoding(payload)))
    envelope = _Envelope("application/vnd.in-toto+json", base64.b64encode(payload).decode(), [signature])
    return msgspec.json.encode(envelope)


def verified(data: bytes, trusted: frozenset[str]) -> RunEvidence:
    """Give what a bundle says, or raise BundleRefused."""
    try:
        # Through `json`, a file that an editor gave a BOM or saved as UTF-16 still reads.
        envelope = msgspec.convert(json.loads(data, object_pairs_hook=_no_repeats), _Envelope)
        payload = _decoded(envelope.payload)
        trusted = keys.endorsed(
            trusted, msgspec.json.decode(payload, type=_Unverified).predicate.endorsements
        )
        for signature in envelope.signatures:
            _decoded(signature.sig)
    except (*records.NOT_JSON, ValueError) as error:
        raise BundleRefused(f"it is not a bundle, or has been changed: {error}") from None
    by_id = {_key_id(key): key for key in trusted}
    ours = [(by_id[each.keyid], each.sig) for each in envelope.signatures if each.keyid in by_id]
    if not ours:
        raise BundleRefused("it is not signed by that key, or by one that the key endorsed")
    if not all(keys.is_signed(key, sig, _pre_authentication_encoding(payload)) for key, sig in ours):
        raise BundleRefused("its content does not match its signature")
    try:
        statement = msgspec.json.decode(payload, type=_Statement)
    except records.NOT_JSON as error:
        raise BundleRefused(f"it is signed, but this release cannot read it: {error}") from None
    if (statement.type, statement.predicate_type) != (STATEMENT_TYPE, PREDICATE_TYPE):
        raise BundleRefused(f"it is signed, but is a {statement.predicate_type}; upgrade to read it")
    evidence = statement.predicate
    if [subject.digest.get("sha256") for subject in statement.subject] != [_digest(evidence)]:
        raise BundleRefused("its records are not the ones that it names as its subject")
    if not evidence.chain["ok"]:
        raise BundleRefused(
            f"it is signed, but says of the log that it came from: {evidence.chain['message']}"
        )
    return evidence


def _digest(evidence: RunEvidence) -> str:
    """This is also the digest of what `log --run RUN --json` printed at the time."""
    digest = hashlib.sha256()
    for line in evidence.records:
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def _pre_authentication_encoding(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def _key_id(public: str) -> str:
    """Give the id that securesystemslib and in-toto give this key, since they look a signature up by it."""
    key = {"keytype": "ed25519", "keyval": {"public": base64.b64decode(public).hex()}, "scheme": "ed25519"}
    return hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).hexdigest()


def _decoded(text: str) -> bytes:
    """The last character of base64 has spare bits, which could be changed without changing what it means."""
    data = base64.b64decode(text, validate=True)
    if base64.b64encode(data).decode() != text:
        raise ValueError("its base64 is not as it was written")
    return data


def _no_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Another reader might take the other of two values."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key occurs twice")
    return found
