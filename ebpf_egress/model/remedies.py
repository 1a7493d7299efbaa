"""Says what an operator can do when work that the contract allows has failed all the same."""

from ebpf_egress.model.reasons import Reason

# These are failures and not denials: the event says `allow` and has the reason as its `error`, and the agent
# gets a 502. The value says whether the same request could succeed later.
FAILURES: dict[Reason, bool] = {
    Reason.ORIGIN_UNREACHABLE: True,
    Reason.ORIGIN_TLS_FAILED: False,
    Reason.ORIGIN_WANTS_CERTIFICATE: False,
    Reason.MALFORMED_RESPONSE: False,
    Reason.RESPONSE_UNREADABLE: False,
    Reason.PROXY_UNREACHABLE: True,
    Reason.PROXY_AUTH_FAILED: False,
    Reason.PROXY_REFUSED: False,
}

_TUNNEL = "give the host a tunnel rule, with no path, methods or credential"
_DOCTOR = "run `ebpf-egress doctor`, which names the fault on the node"

# No rule that is merely added mends these. A denial that one would mend has a suggestion instead.
REMEDIES: dict[Reason, str] = {
    Reason.ORIGIN_UNREACHABLE: (
        "try the origin from the node, as with curl; if the only way out is a proxy, set `upstream_proxy`"
    ),
    Reason.PROXY_UNREACHABLE: "mend `upstream_proxy`, the proxy or the route to it",
    Reason.PROXY_AUTH_FAILED: "mend USER:PASSWORD in `upstream_proxy` or `upstream_proxy_auth_file`",
    Reason.PROXY_REFUSED: (
        "have the proxy allow this host and port, or list the host in `no_proxy` if the node can reach it"
    ),
    Reason.UDP_NOT_PROXIED: "no proxy carries UDP; list the host in `no_proxy` if the node can reach it",
    Reason.DESTINATION_IS_PROXY: "unset the client's own proxy settings; the node uses the proxy for it",
    Reason.ADDRESS_UNCHECKED: "if the proxy refuses those addresses, set `proxy_guards_addresses: true`",
    Reason.ADDRESS_SHARED: (
        "have the client look the name up again; if a hosts file gives a tunnel and an inspected name one "
        "address, or the rule is for UDP, inspect both names or neither"
    ),
    Reason.LOOKUP_FAILED: (
        "mend `upstream_dns` or the node's resolv.conf; if the only way out is a proxy, set `upstream_proxy`"
    ),
    Reason.ORIGIN_UNVERIFIED: (
        "if a private CA or an inspecting proxy signed it, add that CA to `upstream_ca`; "
        "otherwise the origin needs a new certificate"
    ),
    Reason.ORIGIN_TLS_FAILED: f"check the rule's scheme and port; for an origin with older TLS, {_TUNNEL}",
    Reason.ORIGIN_WANTS_CERTIFICATE: f"give the rule a `client_cert` credential, or {_TUNNEL}",
    Reason.MALFORMED_RESPONSE: f"mend the origin, or {_TUNNEL}",
    Reason.RESPONSE_UNREADABLE: "have the origin send it plain, or as gzip, deflate, br or zstd",
    Reason.UPGRADE_DECLINED: f"only WebSocket upgrades are inspected: {_TUNNEL}, or a tcp:// rule",
    Reason.SEND_CUT_SHORT: "have the command wait for its peer's answer before it exits",
    Reason.CERTIFICATE_REJECTED: (
        "make the client trust the CA that `ebpf-egress ca` prints (for Chromium's headless shell on Debian, "
        f"install p11-kit-modules), or {_TUNNEL}"
    ),
    Reason.MALFORMED_REQUEST: f"mend the client, or {_TUNNEL}",
    Reason.HELLO_TOO_LONG: "give the host a tcp:// rule, which reads no ClientHello",
    Reason.PAYLOAD_UNREADABLE: "send the body plain or as gzip, deflate, br or zstd, or use the class `any`",
    Reason.RATE_LIMITED: "have the agent keep fewer connections, requests or large bodies open at once",
    Reason.TABLE_FULL: _DOCTOR,
    Reason.SERVICE_DOWN: _DOCTOR,
    Reason.LOG_UNWRITABLE: "free space under `state_dir`; `ebpf-egress status` says why the log fails",
    Reason.CREDENTIAL_UNAVAILABLE: _DOCTOR,
}
