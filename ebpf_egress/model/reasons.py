"""Why something was allowed, denied or ended.

The table is append-only: logs and pinned programs hold these numbers and slugs, so a retired entry keeps
both. `bpf/include/reasons.h` repeats the ones that the kernel gives.
"""

from enum import IntEnum
from functools import cached_property


class Reason(IntEnum):
    ALLOWED = 0
    # Reach
    HOST_NOT_ALLOWED = 1
    ADDRESS_NOT_RESOLVED = 2
    PORT_NOT_ALLOWED = 3
    PROTOCOL_NOT_ALLOWED = 4
    HOST_DENIED = 5
    ADDRESS_GUARD = 6
    RULE_EXPIRED = 7
    RULE_DROPPED = 8
    INBOUND_NOT_ALLOWED = 9
    LOCAL_LISTENER = 10
    SEARCH_DOMAIN_MISS = 11
    # Tunnels and packets
    SERVER_NAME_MISMATCH = 12
    SERVER_NAME_MISSING = 13
    NOT_TLS = 14
    HELLO_TOO_LONG = 15
    UNKNOWN_FLOW = 16
    MALFORMED_PACKET = 17
    FORGED_SOURCE = 18
    # The run and its budget
    RUN_ENDED = 19
    BYTES_EXHAUSTED = 20
    DESTINATIONS_EXHAUSTED = 21
    NAMES_EXHAUSTED = 22
    RULE_BYTES_EXHAUSTED = 23
    WINDOW_OVER = 24
    # The node
    TABLE_FULL = 25
    SERVICE_DOWN = 26
    LOG_UNWRITABLE = 27
    RATE_LIMITED = 28
    # Requests
    SCHEME_NOT_ALLOWED = 29
    PATH_NOT_ALLOWED = 30
    PATH_AMBIGUOUS = 31
    METHOD_NOT_ALLOWED = 32
    CAPABILITY_NOT_ALLOWED = 33
    PAYLOAD_NOT_ALLOWED = 34
    PAYLOAD_TOO_LARGE = 35
    CONTENT_TYPE_NOT_ALLOWED = 36
    SCHEMA_MISMATCH = 37
    SECRET_IN_PAYLOAD = 38
    PAYLOAD_UNREADABLE = 39
    CREDENTIAL_NOT_ALLOWED = 40
    CREDENTIAL_NOT_BUDGETED = 41
    CREDENTIAL_UNAVAILABLE = 42
    HOST_MISMATCH = 43
    MALFORMED_REQUEST = 44
    IDENTITY_MISMATCH = 45
    ORIGIN_UNVERIFIED = 46
    ORIGIN_UNREACHABLE = 47
    # Later additions
    ADDRESS_SHARED = 48
    CERTIFICATE_REJECTED = 49
    ORIGIN_TLS_FAILED = 58
    ORIGIN_WANTS_CERTIFICATE = 59
    MALFORMED_RESPONSE = 60
    UPGRADE_DECLINED = 61
    SEND_CUT_SHORT = 62
    RULE_REQUESTS_EXHAUSTED = 66
    CLASS_BYTES_EXHAUSTED = 67
    CLASS_DESTINATIONS_EXHAUSTED = 68
    RESOURCE_NOT_ALLOWED = 82
    RESPONSE_UNREADABLE = 83
    OPERATION_NOT_ALLOWED = 90
    # The upstream proxy, and DNS
    PROXY_UNREACHABLE = 50
    PROXY_AUTH_FAILED = 51
    PROXY_REFUSED = 52
    DESTINATION_IS_PROXY = 53
    UDP_NOT_PROXIED = 54
    ADDRESS_UNCHECKED = 55
    LOOKUP_FAILED = 56
    RUN_NOT_STARTED = 102

    @cached_property
    def slug(self) -> str:
        return self.name.lower().replace("_", "-")
