"""Reads one rule, and works out what its fields together permit."""

import re
from dataclasses import replace

from ebpf_egress.config import scalars
from ebpf_egress.config.fields import Fields
from ebpf_egress.policy import names, paths
from ebpf_egress.policy.capabilities import CAPABILITIES, EVERYTHING, READ_METHODS, TUNNEL, WRITING, given_by
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.destinations import Destination, parse_destination
from ebpf_egress.policy.load.credential import read_credential, unmarked
from ebpf_egress.policy.load.operations import MATCHER_KEYS, endpoints, read_matcher
from ebpf_egress.policy.load.shares import with_share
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
    *MATCHER_KEYS,
    "cookies",
    "payload_class",
    "credential",
    "networks",
    "budget",
    "then_drop",
    "purpose",
    "requested_by",
    "approved_by",
    "justification",
    "expires_at",
)
METHODS = (
    *("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "QUERY"),
    *("PROPFIND", "PROPPATCH", "REPORT", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK"),
    *("SEARCH", "M-SEARCH", "NOTIFY", "SUBSCRIBE", "UNSUBSCRIBE", "PURGE", "BAN"),
    *("LIST", "LINK", "UNLINK", "SOURCE", "ACL", "BIND", "REBIND", "UNBIND", "MKCALENDAR"),
    *("MKREDIRECTREF", "UPDATEREDIRECTREF", "ORDERPATCH", "BASELINE-CONTROL", "CHECKIN"),
    *("CHECKOUT", "UNCHECKOUT", "LABEL", "MERGE", "MKACTIVITY", "MKWORKSPACE", "UPDATE", "VERSION-CONTROL"),
)

DEFAULT_METHODS = frozenset({"GET", "HEAD"})
_method = scalars.one_of(METHODS)
capability = scalars.one_of(CAPABILITIES)


def read_rule(fields: Fields, id: str) -> Rule:
    """Read a rule. A payload class that is not built in has only its name, as another file may define it."""
    fields.need("destination")
    credential = read_credential(fields)
    destinations = _destinations(fields, credential)
    if matcher := read_matcher(fields):
        destinations = endpoints(fields, matcher, destinations)
        if matcher.capabilities & WRITING and "justification" not in fields:
            fields.complain(f'it permits writes ({matcher}), so it needs a "justification"')
    methods, capabilities = (
        (matcher.methods, matcher.capabilities) if matcher else _permissions(fields, destinations)
    )
    payload = fields.get("payload_class", scalars.lower_slug) or "any"
    rule = Rule(
        id=id,
        destinations=destinations,
        class_=fields.get("class", scalars.lower_slug) or "unknown",
        capabilities=capabilities,
        methods=methods,
        payload=BUILT_IN.get(payload) or PayloadClass(payload),
        credential=credential,
        networks=fields.each("networks", names.parse_network, may_be_empty=True),
        expires_at=fields.get("expires_at", _expiry),
        purpose=fields.get("purpose", scalars.prose),
        requested_by=fields.get("requested_by", scalars.prose),
        approved_by=fields.get("approved_by", scalars.prose),
        justification=fields.get("justification", scalars.prose),
        operations=matcher,
        then_drop=tuple(sorted(fields.each("then_drop", _drop, may_be_empty=True))),
        strips_cookies=fields.get("cookies", scalars.one_of(("deny", "strip"))) == "strip",
        place=fields.place,
    )
    return with_share(rule, fields)


def plain_rule(id: str, destination: Destination) -> Rule:
    """Return the rule that has a destination and nothing else."""
    if destination.host == names.ANY_HOST:
        raise ValueError("any host must state its capabilities, so it needs a rule in a contract")
    if destination.path is None:
        return Rule(id, (destination,))
    return Rule(id, (destination,), capabilities=given_by(DEFAULT_METHODS), methods=DEFAULT_METHODS)


def _destinations(fields: Fields, credential: Credential | None) -> tuple[Destination, ...]:
    written = fields.each("destination", lambda text: parse_destination(unmarked(text, credential)))
    exact, ignore_case = (bool(fields.get(key, _boolean)) for key in ("exact", "ignore_case"))
    prefixes = fields.each(
        "except", lambda text: _excepted_prefix(unmarked(text, credential)), may_be_empty=True
    )
    excepted = tuple(sorted(prefixes))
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


def _drop(text: str) -> str:
    name, colon, lost = (part.strip() for part in text.partition(":"))
    return scalars.lower_slug(name) + (f":{capability(lost)}" if colon else "")


def _expiry(text: str) -> float:
    """A date alone is the start of that day in UTC. A time of day must have its zone."""
    return scalars.moment(text, assume_utc=":" not in text)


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
    finer = [key for key in ("methods", "payload_class", "credential", "cookies") if key in fields]
    # A tunnel's requests could go down another name's connection, so only tcp:// stays opaque.
    finer += ["then_drop"] if "then_drop" in fields and any(to.scheme != "tcp" for to in destinations) else []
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
