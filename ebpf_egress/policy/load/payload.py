"""Reads a contract's payload classes."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from ebpf_egress.config import scalars
from ebpf_egress.config.document import YamlNode
from ebpf_egress.config.fields import Fields
from ebpf_egress.config.sources import Place, quoted, suggestion
from ebpf_egress.policy.matchers.schema import JsonSchema
from ebpf_egress.policy.payloads import BUILT_IN, FORBIDDABLE, PayloadClass

PAYLOAD_KEYS = ("max_bytes", "content_types", "json_schema", "forbid", "redact")

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_OTHER_KEYWORDS = (
    *(
        "$schema",
        "$defs",
        "$comment",
        "$anchor",
        "definitions",
        "title",
        "description",
        "default",
        "examples",
    ),
    *("deprecated", "readOnly", "writeOnly", "then", "else", "minContains", "maxContains"),
)


def read_payload_classes(contract: Fields) -> Iterator[tuple[PayloadClass, Place]]:
    for name, fields in contract.section("payload_classes", None).sections(PAYLOAD_KEYS):
        if name.lower() in BUILT_IN or not re.fullmatch(scalars.SLUG, name):
            fields.complain('give it a name of letters, digits and "-" that is not built in')
        payload = PayloadClass(
            name=name.lower(),
            max_bytes=fields.get("max_bytes", scalars.limit(scalars.size)),
            content_types=tuple(sorted(fields.each("content_types", _content_type))) or None,
            json_schema=_schema(fields) if "json_schema" in fields else None,
            forbid=fields.each("forbid", scalars.one_of(FORBIDDABLE), may_be_empty=True),
            redact=fields.each("redact", scalars.one_of(FORBIDDABLE), may_be_empty=True),
        )
        for word in set(payload.forbid) & set(payload.redact):
            fields.complain(f"{word} cannot be both refused and masked; keep forbid or redact")
        yield payload, fields.place


def _content_type(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9.+-]+/([a-z0-9.+_-]+|\*)", text.lower()):
        raise ValueError("write a media type with no parameters, such as application/json or text/*")
    return text.lower()


def _schema(fields: Fields) -> JsonSchema | None:
    from jsonschema import Draft202012Validator, SchemaError

    node = fields.nodes["json_schema"]
    schema: JsonSchema = _json(node)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        for step in error.absolute_path:
            node = node.value[step]  # type: ignore[index,assignment]
        fields.complain(f"json_schema: {error.message[:200]}", node.line)
        return None
    for cause in _unsafe_keywords(schema, (*Draft202012Validator.VALIDATORS, *_OTHER_KEYWORDS)):
        fields.complain(f"json_schema: {cause}", node.key_line)
    return schema


def _unsafe_keywords(schema: JsonSchema, keywords: tuple[str, ...]) -> Iterator[str]:
    """Report misspelt keywords, which JSON Schema would ignore, and references that it would fetch."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.create_resource(schema)
    resolver = Registry().resolver_with_root(root)
    pending = [root]
    while pending:
        resource = pending.pop()
        pending += resource.subresources()
        part = resource.contents if isinstance(resource.contents, dict) else {}
        for key, value in part.items():
            if key not in keywords and not key.startswith("x-"):
                yield f"unknown keyword {quoted(key)}{suggestion(key, keywords)}"
            elif key == "$schema" and value.rstrip("#") != _DIALECT:
                yield f"the only $schema is {_DIALECT}"
            elif key in ("$ref", "$dynamicRef"):
                try:
                    resolver.lookup(value)
                except (Unresolvable, ValueError, TypeError):
                    yield f"{key} {quoted(value)} must point into this schema, as in #/$defs/name"


def _json(node: YamlNode) -> Any:
    """Convert YAML to JSON values by JSON's own rules for scalars, so that `no` and `010` stay text."""
    if isinstance(node.value, dict):
        return {key: _json(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_json(child) for child in node.value]
    if node.is_null:
        return None
    if node.plain and node.value.lower() in ("true", "false"):
        return node.value.lower() == "true"
    if node.plain and _JSON_NUMBER.fullmatch(node.value) and math.isfinite(float(node.value)):
        return json.loads(node.value)
    return node.value
