"""Reads a rule's `credential`, and the place in its destinations that `{credential}` marks."""

import re
from dataclasses import replace

from ebpf_egress.config import scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.fields import Fields
from ebpf_egress.policy.credentials import PATH_MARK, Credential, PathSlot, SigningScope, credential_name

CREDENTIAL_KEYS = (
    *("name", "header", "prefix", "basic_user", "query", "path", "sigv4", "client_cert"),
    *("env", "replaces", "own_sha256"),
)
MAX_CREDENTIALS = 8

_PLACEMENTS = ({"header", "prefix"}, {"basic_user"}, {"query"}, {"path"}, {"sigv4"}, {"client_cert"})
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer")
# A systemd unit's variables reach commands that run as root, so none may choose the code that they load.
_RESERVED_VARIABLE = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|(BASH_)?ENV|(LD_|PYTHON|EBPF_EGRESS_).*")
_MARKED_SEGMENT = re.compile(rf"([\w.~:@=-]*){re.escape(PATH_MARK)}([\w.~:@=-]*)", re.ASCII)


def read_credential(rule: Fields) -> Credential | None:
    node = rule.nodes.get("credential")
    if node is None:
        return None
    items = node.value if isinstance(node.value, list) else [node]
    if not 0 < len(items) <= MAX_CREDENTIALS:
        rule.complain(f"credential: list 1 to {MAX_CREDENTIALS} credentials", node.key_line)
        return None
    read = [credential for item in items if (credential := _one(rule, item))]
    places = [credential.place for credential in read]
    if len(read) > 1 and not all(credential.name for credential in read):
        rule.complain("credential: each one in a list needs a name, so `own` cannot be one", node.key_line)
    elif twice := next((place for place in places if places.count(place) > 1), None):
        rule.complain(f"credential: two would go in {twice}; give each a place of its own", node.key_line)
    return replace(read[0], others=tuple(read[1:])) if read else None


def unmarked(text: str, credential: Credential | None) -> str:
    """Put "*" in a URL's or a path's segment that `{credential}` marks, as the agent may send any text."""
    if credential is None or (slot := credential.path_slot) is None:
        return text
    pieces = text.split("/")
    at = slot.position + (3 if "://" in text else 1)
    return "/".join("*" if index == at else piece for index, piece in enumerate(pieces))


def _one(rule: Fields, node: YamlNode) -> Credential | None:
    if not isinstance(node.value, dict):
        return rule.read("credential", node, _short_credential)
    fields = rule.within(node, CREDENTIAL_KEYS, "credential")
    keys = set(fields.nodes) & set(CREDENTIAL_KEYS)
    if keys == {"own_sha256"}:
        return Credential(own_sha256=frozenset(fields.each("own_sha256", _digest)))
    placement = keys - {"name", "env", "replaces"}
    if "name" not in keys or not any(placement <= known for known in _PLACEMENTS):
        fields.complain(
            "write {name, header, prefix}, {name, basic_user} or {own_sha256}, "
            "or a name with one of query, path, sigv4 and client_cert"
        )
    credential = Credential(
        fields.get("name", credential_name),
        env=tuple(sorted(fields.each("env", _variable))),
        replaces=tuple(sorted(fields.each("replaces", _replaced_header))),
    )
    if "basic_user" in fields:
        return replace(credential, basic_user=_header_text(fields, "basic_user", forbidden=":"))
    if "query" in fields:
        return replace(credential, query=fields.get("query", _parameter_name))
    if fields.get("path", _true):
        return replace(credential, path=_path_slot(rule, fields))
    if "sigv4" in fields:
        scope = fields.section("sigv4", SigningScope._fields)
        scope.need(*SigningScope._fields)
        words = (scope.get(key, scalars.lower_slug) or "" for key in SigningScope._fields)
        return replace(credential, sigv4=SigningScope(*words))
    if fields.get("client_cert", _true):
        return replace(credential, client_cert=True)
    header = fields.get("header", _header_name) or "Authorization"
    default = "Bearer " if header == "Authorization" else ""
    prefix = _header_text(fields, "prefix") if "prefix" in fields else default
    return replace(credential, header=header, prefix=prefix)


def _path_slot(rule: Fields, fields: Fields) -> PathSlot | None:
    slots = {_slot_in(str(node.value).strip()) for node in rule.items("destination")}
    if len(slots) == 1 and (slot := slots.pop()):
        return slot
    fields.complain(
        f"path: write {PATH_MARK} once in each destination's path, and in the same segment of each, "
        f'as in "https://api.example.test/bot{PATH_MARK}/send"'
    )
    return None


def _slot_in(destination: str) -> PathSlot | None:
    segments = destination.split("://", 1)[-1].split("/")[1:]
    if destination.count(PATH_MARK) == 1:
        for position, segment in enumerate(segments):
            if match := _MARKED_SEGMENT.fullmatch(segment):
                return PathSlot(position, match[1], match[2])
    return None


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


def _replaced_header(text: str) -> str:
    name = _header_name(text.replace("_", "-"))
    if name in ("Content-Type", "Content-Encoding"):
        raise ValueError("a body is judged by this header, so it cannot be removed")
    return name


def _parameter_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.~-]{1,64}", text):
        raise ValueError('a parameter\'s name has letters, digits, "_", "." and "-"')
    return text


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", text):
        raise ValueError('write only the variable\'s name, in letters, digits and "_"')
    if _RESERVED_VARIABLE.fullmatch(text):
        raise ValueError("this variable does not hold a credential, and a placeholder would break it")
    return text


def _true(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on"):
        raise ValueError("write true, or remove the key")
    return True


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("expected the 64 hex digits of a SHA-256")
    return text.lower()
