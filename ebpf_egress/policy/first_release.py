"""Tells which stored policies the first release can read.

That release ignores a field that it does not know, so it would read a later policy as a wider one. It does
refuse a version other than 1, so a policy that has anything else is stored as version 2.
"""

import re

import msgspec

from ebpf_egress.model.stored_policy import StoredPolicy

VERSION = 1

_PAYLOAD = dict.fromkeys(("max_bytes", "content_types", "json_schema", "forbid"))
_RULE = {
    **dict.fromkeys(("id", "destination", "part_of", "class", "capabilities", "methods", "payload_class")),
    **dict.fromkeys(("networks", "expires_at", "purpose", "requested_by", "justification")),
    "payload": _PAYLOAD,
    "credential": dict.fromkeys(("name", "header", "prefix", "basic_user", "own_sha256")),
    "budget": {"bytes_out": None},
}
# This has the shape of a stored policy. None stands for any value, and "*" for any key. It never changes.
_POLICY = {
    **dict.fromkeys(("version", "agent", "identity", "capped")),
    "budget": dict.fromkeys(("destinations", "bytes_out", "window", "names", "credentials")),
    "rules": [_RULE],
    "dropped": [_RULE],
    "deny": [dict.fromkeys(("id", "class", "hosts"))],
    "inbound": [{"port": int, "from": None}],
    "payload_classes": {"*": _PAYLOAD},
    "sources": [dict.fromkeys(("name", "sha256"))],
}
# These are a range of ports, and a wildcard beside an encoded slash.
_LATER_DESTINATION = re.compile(r"^(tcp|udp)://.*:(\*|[0-9]+-[0-9]+)$|\*%2F|%2F\*")


def can_read(policy: StoredPolicy) -> bool:
    rules = policy.rules + policy.dropped
    destinations = (text for rule in rules for text in rule.destination + (rule.part_of or ()))
    return _fits(msgspec.to_builtins(policy), _POLICY) and not any(
        map(_LATER_DESTINATION.search, destinations)
    )


def _fits(value: object, shape: object) -> bool:
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, list):
        return isinstance(value, tuple | list) and all(_fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict) or isinstance(value, str):
        return True
    if not isinstance(value, dict) or not ("*" in shape or value.keys() <= shape.keys()):
        return False
    return all(_fits(item, inner) for key, item in value.items() if (inner := shape.get(key, shape.get("*"))))
