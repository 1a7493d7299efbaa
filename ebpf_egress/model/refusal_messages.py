"""Words a refusal for the model or person whose request it was. No message gives a budget's figure."""

from ebpf_egress.model.dimensions import TERMINAL_REASONS
from ebpf_egress.model.reasons import Reason

_ASK = "do not retry or work around it, and tell the run's operator if the task needs it"
_MEND = "do not send it again unchanged"
_LATER = "wait before you send more"
_BROKEN = "the node's operator must mend this"

# Each entry has the cause and then the advice.
_WORDING = {
    Reason.HOST_NOT_ALLOWED: ("the run's contract does not list this host", _ASK),
    Reason.PORT_NOT_ALLOWED: ("the run's contract does not list this port of the host", _ASK),
    Reason.SCHEME_NOT_ALLOWED: ("the run's contract lists this host under another scheme", _ASK),
    Reason.PATH_NOT_ALLOWED: ("the run's contract does not list this path", _ASK),
    Reason.METHOD_NOT_ALLOWED: ("the run's contract does not allow this method here", _ASK),
    Reason.CAPABILITY_NOT_ALLOWED: ("the run's contract does not allow this kind of transfer here", _ASK),
    Reason.HOST_DENIED: ("this host is forbidden to the run", "do not retry or work around it"),
    Reason.ADDRESS_GUARD: ("the host has a private address that no rule opens", _ASK),
    Reason.RULE_EXPIRED: ("the rule that allowed it has expired", _ASK),
    Reason.RULE_DROPPED: ("the run has given up the rule that allowed it", _ASK),
    Reason.OPERATION_NOT_ALLOWED: ("its rule does not allow this operation", _ASK),
    Reason.PATH_AMBIGUOUS: ("its path can be read in more than one way", _MEND),
    Reason.PAYLOAD_NOT_ALLOWED: ("it carries more than its rule allows", _MEND),
    Reason.PAYLOAD_TOO_LARGE: ("its body is larger than its rule allows", _MEND),
    Reason.CONTENT_TYPE_NOT_ALLOWED: ("its rule does not allow this content type", _MEND),
    Reason.SCHEMA_MISMATCH: ("its body does not fit its rule's schema", _MEND),
    Reason.SECRET_IN_PAYLOAD: ("it holds a secret", "remove the secret, and do not encode it another way"),
    Reason.PAYLOAD_UNREADABLE: ("its body cannot be inspected", _MEND),
    Reason.CREDENTIAL_NOT_ALLOWED: ("it carries a credential that its rule does not allow", _MEND),
    Reason.CREDENTIAL_NOT_BUDGETED: ("the run was not given the credential that it needs", _ASK),
    Reason.CREDENTIAL_UNAVAILABLE: ("the node cannot get the credential that it needs", _BROKEN),
    Reason.RESOURCE_NOT_ALLOWED: ("it names a copy source or a grantee outside its rule", _ASK),
    Reason.HOST_MISMATCH: ("its Host header, URL and TLS server name disagree", _MEND),
    Reason.MALFORMED_REQUEST: ("it is not well-formed HTTP", _MEND),
    Reason.IDENTITY_MISMATCH: ("it names another agent or run", _MEND),
    Reason.ORIGIN_UNVERIFIED: ("the origin's certificate cannot be verified", _BROKEN),
    Reason.DESTINATION_IS_PROXY: ("it is addressed to the network's proxy", "use no proxy setting"),
    Reason.ADDRESS_UNCHECKED: ("the node cannot check the host's address behind its proxy", _BROKEN),
    Reason.RATE_LIMITED: ("the run has too much under way at once", _LATER),
    Reason.LOG_UNWRITABLE: ("the node cannot write its audit log", _BROKEN),
    Reason.SERVICE_DOWN: ("a service of the node has failed", _BROKEN),
}
_ENDED = "the run has ended", "only a person can let it carry on"


def refusal_message(reason: Reason, detail: str | None = None) -> str:
    """Give one sentence that says why a request was refused and what to do about it."""
    otherwise = _ENDED if reason in TERMINAL_REASONS else ("the run's contract does not allow it", _ASK)
    cause, advice = _WORDING.get(reason, otherwise)
    return f"ebpf-egress refused this request because {cause} ({_tag(reason, detail)}); {advice}."


def failure_message(reason: Reason) -> str:
    """Give one sentence for a request that was allowed, but did not reach its origin."""
    return f"ebpf-egress allowed this request, but could not deliver it ({reason.slug})."


def _tag(reason: Reason, detail: str | None) -> str:
    return f"{reason.slug}: {detail}" if detail else reason.slug
