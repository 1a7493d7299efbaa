"""Writes what is sent to the upstream proxy, and tells the proxy's own answers from an origin's."""

import base64
import errno
import re
from collections.abc import Mapping
from http import HTTPStatus

from ebpf_egress.model.proxy import UpstreamProxy, authority
from ebpf_egress.model.reasons import Reason

AUTH_FILE_BYTES = 4096

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([1-5][0-9]{2})[ \r\n]")
_SQUID_ERROR = re.compile(rb"ERR_[A-Z_]{1,40}")
_PROXY_STATUS_ERROR = re.compile(rb";\s*error=([a-z_]{1,40})")  # See RFC 9209.
_AUTH_SCHEMES = re.compile(rb"\b(basic|digest|ntlm|negotiate|bearer)\b", re.IGNORECASE)


class ProxyFailure(OSError):
    """The proxy did not carry a connection or a request. `strerror` is the cause, and names the proxy."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(errno.ECONNREFUSED, cause)
        self.reason, self.cause = reason, cause

    def __str__(self) -> str:
        return self.cause


def authorization(proxy: UpstreamProxy) -> str | None:
    """Give the value of Proxy-Authorization. The file is read each time, so a new password takes effect."""
    pair = proxy.userinfo.encode() if proxy.userinfo else None
    if proxy.auth_file:
        try:
            with open(proxy.auth_file, "rb") as file:
                pair = file.read(AUTH_FILE_BYTES).removeprefix(b"\xef\xbb\xbf").strip()
        except OSError as error:
            cause = f"upstream_proxy_auth_file {proxy.auth_file} cannot be read ({error.strerror})"
            raise ProxyFailure(Reason.PROXY_AUTH_FAILED, cause) from None
        if b":" not in pair or b"\n" in pair:
            cause = f"upstream_proxy_auth_file {proxy.auth_file} must hold one line, USER:PASSWORD"
            raise ProxyFailure(Reason.PROXY_AUTH_FAILED, cause)
    return "Basic " + base64.b64encode(pair).decode() if pair else None


def connect_request(proxy: UpstreamProxy, host: str, port: int) -> bytes:
    target, value = authority(host, port), authorization(proxy)
    credential = f"Proxy-Authorization: {value}\r\n" if value else ""
    return (
        f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nUser-Agent: ebpf-egress\r\n{credential}\r\n".encode()
    )


def check_connect_reply(proxy: UpstreamProxy, head: bytes) -> bool:
    """Say whether this head opens the tunnel, as an interim one does not. Raise if it refuses."""
    match = _STATUS_LINE.match(head)
    if not match:
        raise ProxyFailure(Reason.PROXY_UNREACHABLE, f"the proxy {proxy} does not answer in HTTP")
    status = int(match[1])
    if status < 300:
        return status >= 200
    fields: dict[bytes, bytes] = {}
    for line in head.splitlines()[1:]:
        name, _, value = line.partition(b":")
        fields[name.lower()] = fields.get(name.lower(), b"") + b" " + value
    raise _failure(proxy, status, fields)


def own_answer(proxy: UpstreamProxy, status: int, fields: Mapping[bytes, bytes]) -> ProxyFailure | None:
    """Give the failure if the proxy, and not the origin, answered a forwarded request with an error."""
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED or (status >= 400 and _error_name(fields)):
        return _failure(proxy, status, fields)
    return None


def _failure(proxy: UpstreamProxy, status: int, fields: Mapping[bytes, bytes]) -> ProxyFailure:
    """Only numbers and fixed words are taken from the answer, since it may quote the password."""
    answered = f"the proxy {proxy} answered {status}"
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        offered = {s.decode().title() for s in _AUTH_SCHEMES.findall(fields.get(b"proxy-authenticate", b""))}
        if offered and "Basic" not in offered:
            why = f"it wants {' or '.join(sorted(offered))}, and only Basic authentication is supported"
        elif proxy.userinfo or proxy.auth_file:
            why = "it does not accept the user and password"
        else:
            why = "it wants a user and password"
        return ProxyFailure(Reason.PROXY_AUTH_FAILED, f"{answered}: {why}")
    if name := _error_name(fields):
        answered += f" ({name})"
    if status in (500, 502, 503, 504):  # Squid gives 500 for a name that does not resolve.
        return ProxyFailure(Reason.ORIGIN_UNREACHABLE, f"{answered}: it could not reach the origin")
    return ProxyFailure(Reason.PROXY_REFUSED, answered)


def _error_name(fields: Mapping[bytes, bytes]) -> str | None:
    if match := _SQUID_ERROR.search(fields.get(b"x-squid-error", b"")):
        return match[0].decode()
    match = _PROXY_STATUS_ERROR.search(fields.get(b"proxy-status", b""))
    return match[1].decode() if match else None
