"""The matcher for a payload class's `json_schema`."""

import json
from dataclasses import dataclass
from typing import ClassVar, NoReturn

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.protocol import RequestContent

JsonSchema = dict[str, object] | bool

# Once parsed, a JSON body may take thirty times as much memory.
SCHEMA_BODY_BYTES = 4 << 20


@dataclass(frozen=True)
class SchemaMatcher:
    """Permits an empty body, or one JSON document that is valid under the schema."""

    schema: JsonSchema
    reads_head: ClassVar[bool] = False
    reads_body: ClassVar[bool] = True

    def refusal(self, content: RequestContent) -> Reason | None:
        if len(content.body) > SCHEMA_BODY_BYTES:
            return Reason.PAYLOAD_TOO_LARGE
        return Reason.SCHEMA_MISMATCH if content.body and not self._is_valid(content.body) else None

    def _is_valid(self, body: bytes) -> bool:
        # These are slow to import, and few contracts have a schema.
        from jsonschema import Draft202012Validator
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        try:
            document = json.loads(body, object_pairs_hook=_without_repeats, parse_constant=_refuse)
            # With a registry of its own, a validator fetches nothing.
            return Draft202012Validator(self.schema, registry=Registry()).is_valid(document)
        except (ValueError, RecursionError, OverflowError, Unresolvable):
            return False


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated key, since only one of its values would be checked and both would be sent."""
    members = dict(pairs)
    return members if len(members) == len(pairs) else _refuse("a repeated key")


def _refuse(what: str) -> NoReturn:
    raise ValueError(what)
