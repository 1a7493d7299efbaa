"""Names the header, field or kind of secret for which a request was denied, and never gives its value."""

from collections.abc import Sequence
from itertools import pairwise

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.messages import parse_json
from ebpf_egress.policy.matchers.protocol import RequestContent, head_bytes
from ebpf_egress.policy.matchers.schema import JsonSchema
from ebpf_egress.policy.matchers.secrets import AWS_SECRET, SHAPES, holds_secret
from ebpf_egress.policy.rules import Rule

_NAME_SHOWN = 40
_NAMED_BYTES = 64 << 10  # One search holds the interpreter's lock, so only this much is searched for a kind.
_KINDS = {
    (b"-----BEGIN", b"PuTTY-", b"AGE-"): "a private key",
    (b"AIza", b"ya29."): "a Google credential",
    (b"gh", b"github_"): "a GitHub token",
    (b"glpat-",): "a GitLab token",
    (b"xox",): "a Slack token",
    (b"sk_live_", b"rk_live_"): "a Stripe key",
    (b"sk-",): "a model API's key",
    (b"npm_", b"pypi-", b"hf_"): "a package registry's token",
    (b"hvs.",): "a Vault token",
    (b"SG.",): "a SendGrid key",
    (b"eyJ",): "a JSON Web Token",
}


def content_detail(reason: Reason, rule: Rule | None, content: RequestContent) -> str | None:
    """Give the detail of a denial by one of the rule's body matchers."""
    if reason is Reason.SECRET_IN_PAYLOAD:
        return _secret(content)
    if reason is Reason.SCHEMA_MISMATCH and rule and rule.payload.json_schema is not None:
        return _field(rule.payload.json_schema, content.body)
    return None


def _secret(content: RequestContent) -> str | None:
    facts, values = content.facts, content.credentials
    places = [("the URL", _bytes(f"{facts.path}?{facts.query}"))]
    for name, value in facts.headers:
        place = "a header" if holds_secret(_bytes(name), values) else f"the header {name[:_NAME_SHOWN]}"
        places.append((place, head_bytes(b"", [(_bytes(name), _bytes(value))])))
    for place, data in (*places, ("the body", content.body)):
        if holds_secret(data, values):
            return f"{_kind(data[:_NAMED_BYTES], values)} in {place}"
    return None


def _kind(data: bytes, values: Sequence[bytes]) -> str:
    if any(value in data for value in values):
        return "an injected credential"
    if match := SHAPES.search(data):
        return next((kind for starts, kind in _KINDS.items() if match[0].startswith(starts)), "a token")
    return "an AWS secret key" if AWS_SECRET.search(data) else "a secret"


def _field(schema: JsonSchema, body: bytes) -> str | None:
    """The field is named in the schema's own words, since a key of the document could be a secret."""
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        error = next(Draft202012Validator(schema, registry=Registry()).iter_errors(parse_json(body)), None)
    except (ValueError, RecursionError, OverflowError, Unresolvable):
        return "the body cannot be read as JSON"
    if error is None:
        return None
    steps = list(error.absolute_schema_path)
    field = ".".join(str(name) for before, name in pairwise(steps) if before == "properties")
    return f"{f'the field {field}' if field else 'the body'} fails {error.validator or 'the schema'}"


def _bytes(text: str) -> bytes:
    return text.encode("ascii", "surrogateescape")
