"""Reads one rule, and works out what its fields together permit."""

import re
from dataclasses import replace

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import CAPABILITIES, EVERYTHING, READ_METHODS, TUNNEL, WRITING, given_by
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.payloads import BUILT_IN, PayloadClass
from ebpf_egress.policy.rules import Rule

RULE_KEYS = (
    "destination",
    "exact",
    "except",
    "ignore_case",
    "class",
    "methods",
    "capabilities",
    "payload_class",
    "credential",
    "networks",
    "budget",
    "purpose",
    "requested_by",
    "justification",
    "expires_at",
)
CREDENTIAL_KEYS = ("name", "header", "prefix", "basic_user", "own_sha256")
METHODS = (
    *("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "QUERY"),
    *("PROPFIND", "PROPPATCH", "REPORT", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK"),
)

DEFAULT_METHODS = frozenset({"GET", "HEAD"})
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer")
_method = scalars.one_of(METHODS)
capability = scalars.one_of(CAPABILITIES)


def read_rule(fields: Fields, id: str) -> Rule:
    """Read a rule. A payload class that is not built in has only its name, as another file may define it."""
    fields.need("destination")
    destinations = _destinations(fields)
    methods, capabilities = _permissions(fields, destinations)
    payload = fields.get("payload_class", scalars.lower_slug) or "any"
    return Rule(
        id=id,
        destinations=destinations,
        class_=fields.get("class", scalars.lower_slug) or "unknown",
        capabilities=capabilities,
        methods=methods,
        payload=BUILT_IN.get(payload) or PayloadClass(payload),
        credential=_credential(fields),
        networks=fields.each("networks", names.parse_network, may_be_empty=True),
        bytes_out=fields.section("budget", ("bytes_out",)).get("bytes_out", scalars.limit(scalars.size)),
        expires_at=fields.get("expires_at", scalars.moment),
        purpose=fields.get("purpose", scalars.prose),
        requested_by=fields.get("requested_by", scalars.prose),
        justification=fields.get("justification", scalars.prose),
        place=fields.place,
    )


def plain_rule(id: str, destination: Destination) -> Rule:
    """Return the rule that has a destination and nothing else."""
    if destination.host == names.ANY_HOST:
        raise ValueError("any host must state its capabilities, so it needs a rule in a contract")
    if destination.path is None:
        return Rule(id, (destination,))
    return Rule(id, (destination,), capabilities=given_by(DEFAULT_METHODS), methods=DEFAULT_METHODS)


def credential_name(text: str) -> str:
    if text.lower() in ("no", "none", "false", "off", "yes", "true", "on", "own", "unlimited"):
        raise ValueError("expected the name of a file in credentials_dir; for no credential, leave it out")
    return scalars.slug(text)


def _destinations(fields: Fields) -> tuple[Destination, ...]:
    written = fields.each("destination", parse_destination)
    exact, ignore_case = (bool(fields.get(key, _boolean)) for key in ("exact", "ignore_case"))
    excepted = tuple(sorted(fields.each("except", _excepted_prefix, may_be_empty=True)))
    if ignore_case and not excepted and not any(to.path for to in written):
        fields.complain(
            "ignore_case is about a path, and no destination has one", fields.at("ignore_case").line
        )
    if exact or excepted:
        written = tuple(replace(to, path=to.path or ()) for to in written)
    for prefix in excepted if written else ():
        spelt, line = paths.spell(prefix), fields.at("except").line
        if whole := next((to for to in written if paths.may_enter(to.path or (), prefix)), None):
            fields.complain(f"except: {spelt} leaves nothing of {whole}", line)
        elif not any(paths.may_share(to.path or (), prefix, exact=exact) for to in written):
            fields.complain(f"except: {spelt} is not under {written[0]}; write the path from its root", line)
    return tuple(replace(to, exact=exact, ignore_case=ignore_case, excepted=excepted) for to in written)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no"):
        raise ValueError("write true or false")
    return text.lower() in ("true", "yes")


def _excepted_prefix(text: str) -> paths.Segments:
    if not text.startswith("/") or re.search(r"[\s?#]", text):
        raise ValueError("write a path that starts with a slash, with no host or query")
    return paths.parse_prefix(text)


def _permissions(
    fields: Fields, destinations: tuple[Destination, ...]
) -> tuple[frozenset[str] | None, frozenset[str]]:
    methods = frozenset(fields.each("methods", _method))
    stated = frozenset(fields.each("capabilities", capability))
    finer = [key for key in ("methods", "payload_class", "credential") if key in fields]
    finer += ["exact"] if any(to.exact for to in destinations) else []
    finer += ["except"] if any(to.excepted for to in destinations) else []
    finer += ["a path"] if any(to.path is not None for to in destinations) else []
    if "capabilities" not in fields and any(to.host == names.ANY_HOST for to in destinations):
        message = "a rule for any host must state its capabilities, such as [read-only-fetch]"
        fields.complain(message, fields.at("destination").line)
    if (methods - READ_METHODS or stated & WRITING) and "justification" not in fields:
        writes = ", ".join(sorted(methods - READ_METHODS or stated & WRITING))
        fields.complain(f'it permits writes ({writes}), so it needs a "justification"')
    if TUNNEL in stated and finer:
        message = f"a tunnel is never decrypted, so it cannot have {finer[0]}; remove one of the two"
        fields.complain(message, fields.at("capabilities").line)
    if TUNNEL in stated or not (finer or stated):
        return None, EVERYTHING
    if raw := next((to for to in destinations if not to.is_web), None):
        message = f"{raw} cannot be inspected, so it cannot share a rule with {[*finer, 'capabilities'][0]}"
        fields.complain(
            f"{message}; use https:// or give it a rule of its own", fields.at("destination").line
        )
    if stated:
        return methods or None, stated
    methods = methods or DEFAULT_METHODS
    return methods, given_by(methods)


def _credential(rule: Fields) -> Credential | None:
    node = rule.nodes.get("credential")
    if node is None or not isinstance(node.value, dict):
        return rule.get("credential", _short_credential)
    fields = rule.section("credential", CREDENTIAL_KEYS)
    keys = set(fields.nodes) & set(CREDENTIAL_KEYS)
    if keys == {"own_sha256"}:
        return Credential(own_sha256=frozenset(fields.each("own_sha256", _digest)))
    if "name" not in keys or not (keys <= {"name", "header", "prefix"} or keys == {"name", "basic_user"}):
        fields.complain("write {name, header, prefix}, {name, basic_user} or {own_sha256}")
    name = fields.get("name", credential_name)
    if "basic_user" in fields:
        return Credential(name, basic_user=_header_text(fields, "basic_user", forbidden=":"))
    header = fields.get("header", _header_name) or "Authorization"
    default = "Bearer " if header == "Authorization" else ""
    return Credential(name, header, _header_text(fields, "prefix") if "prefix" in fields else default)


def _short_credential(text: str) -> Credential:
    return Credential() if text.lower() == "own" else Credential(credential_name(text))


def _header_text(fields: Fields, key: str, forbidden: str = "") -> str:
    """Read text exactly as written. It may be empty, and a space at its end counts."""
    node = fields.nodes[key]
    text = node.value
    if (
        isinstance(text, str)
        and not node.is_null
        and re.fullmatch(f"(?:(?![\n{forbidden}])[ -~]){{0,256}}", text)
    ):
        return text
    but = f" but {forbidden!r}" if forbidden else ""
    fields.complain(f'{key}: use up to 256 printable ASCII characters{but}; for none write ""', node.key_line)
    return ""


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError('a header name has letters, digits and "-"')
    if text.lower() in _FRAMING_HEADERS:
        raise ValueError("this header cannot carry a credential")
    return text.title()


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("expected the 64 hex digits of a SHA-256")
    return text.lower()
