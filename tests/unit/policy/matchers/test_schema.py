from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.matchers.messages import MAX_JSON_VALUES
from ebpf_egress.policy.matchers.protocol import RequestContent
from ebpf_egress.policy.matchers.schema import SchemaMatcher
from ebpf_egress.policy.request import RequestFacts


def refusal(schema, body):
    return SchemaMatcher(schema).refusal(RequestContent(RequestFacts("https", "a.test", 443, "POST"), body))


def test_a_request_with_no_body_is_not_held_to_the_schema():
    assert (refusal(False, b""), refusal(False, b"7")) == (None, Reason.SCHEMA_MISMATCH)


def test_a_body_is_parsed_only_up_to_a_number_of_values():
    assert refusal(True, b'["' + b'a, \\"[' * MAX_JSON_VALUES + b'"]') is None
    assert refusal(True, b"[" + b"7," * MAX_JSON_VALUES + b"7]") is Reason.PAYLOAD_TOO_LARGE
