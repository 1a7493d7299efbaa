"""The matcher for a payload class's `json_schema`."""

from dataclasses import dataclass
from typing import ClassVar

from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.messages import TooManyValues, parse_json
from ebpf_egress.policy.matchers.protocol import RequestContent

JsonSchema = dict[str, object] | bool


@dataclass(frozen=True)
class SchemaMatcher:
    """Permits an empty body, or one JSON document that is valid under the schema."""

    schema: JsonSchema
    reads_head: ClassVar[bool] = False
    reads_body: ClassVar[bool] = True

    def refusal(self, content: RequestContent) -> Reason | None:
        if not content.body:
            return None
        # These are slow to import, and few contracts have a schema.
        from jsonschema import Draft202012Validator
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # With a registry of its own, a validator fetches nothing.
        validator = Draft202012Validator(self.schema, registry=Registry())
        try:
            is_valid = validator.is_valid(parse_json(content.body))
        except TooManyValues:
            return Reason.PAYLOAD_TOO_LARGE
        except (ValueError, RecursionError, OverflowError, Unresolvable):
            is_valid = False
        return None if is_valid else Reason.SCHEMA_MISMATCH
