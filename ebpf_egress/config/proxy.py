"""Reads `upstream_proxy` and the settings that go with it."""

import re
from collections.abc import Callable
from dataclasses import replace
from ipaddress import ip_address, ip_network
from urllib.parse import unquote

from ebpf_egress.config.fields import Fields
from ebpf_egress.model.proxy import UpstreamProxy

PROXY_KEYS = ("upstream_proxy", "upstream_proxy_auth_file", "no_proxy", "proxy_guards_addresses")

_DEFAULT_PORTS = {"http": 80, "https": 443}
# The user and password end at the last @, so that a password may hold any character without being encoded.
_URL = re.compile(
    r"(?P<scheme>[a-z0-9]+)://(?:(?P<userinfo>.*)@)?(?P<host>\[[^\]]*\]|[^:/\[\]]*)(?::(?P<port>[0-9]+))?/?",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?=.{1,253}\Z)([a-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[a-z0-9_-]{1,63}")


def read_proxy(
    fields: Fields, path: Callable[[str], str], switch: Callable[[str], bool]
) -> UpstreamProxy | None:
    """`path` and `switch` read a file's name and a boolean, as for the other settings."""
    entries = [entry for listed in fields.each("no_proxy", _entries, may_be_empty=True) for entry in listed]
    auth_file = fields.get("upstream_proxy_auth_file", path)
    guards_addresses = bool(fields.get("proxy_guards_addresses", switch))
    if "upstream_proxy" not in fields:
        return None
    node = fields.nodes["upstream_proxy"]
    try:  # `Fields.get` would quote the value, with its password.
        proxy = parse_url(node.value.strip() if isinstance(node.value, str) and not node.cut else "")
    except ValueError as error:
        fields.complain(f"upstream_proxy: {error}", node.key_line)
        return None
    if auth_file and proxy.userinfo:
        fields.complain("upstream_proxy: give the user here or in upstream_proxy_auth_file", node.key_line)
    return replace(
        proxy,
        auth_file=auth_file,
        direct_domains=tuple(entry for entry in entries if "/" not in entry),
        direct_cidrs=tuple(entry for entry in entries if "/" in entry),
        guards_addresses=guards_addresses,
    )


def parse_url(text: str) -> UpstreamProxy:
    """No error that this raises quotes the text."""
    match = _URL.fullmatch(text)
    if not match:
        raise ValueError("write http://HOST:PORT or https://HOST:PORT, with USER:PASSWORD@ before the host")
    scheme, userinfo = match["scheme"].lower(), match["userinfo"]
    if scheme not in _DEFAULT_PORTS:
        raise ValueError("only an http:// or https:// proxy can be used")
    port = int(match["port"] or _DEFAULT_PORTS[scheme])
    if not 0 < port < 65536:
        raise ValueError("the port must be from 1 to 65535")
    try:
        host = str(ip_address(match["host"].strip("[]")))
    except ValueError:
        host = _name(match["host"])
    if userinfo:
        userinfo = unquote(userinfo if ":" in userinfo else f"{userinfo}:")
    return UpstreamProxy(scheme, host, port, userinfo or None)


def _entries(text: str) -> tuple[str, ...]:
    """One value may hold several entries, as the variable NO_PROXY does."""
    return tuple(map(_entry, text.replace(",", " ").split()))


def _entry(text: str) -> str:
    """Give a domain without its leading dot, or a CIDR."""
    if text in ("*", "**"):
        raise ValueError("to use the proxy for no host, remove upstream_proxy")
    if "://" in text or re.fullmatch(r"([^:]*|\[.*\]):[0-9]+", text):
        raise ValueError(f"write {text} without its scheme and port; an entry covers every port")
    if "/" in text or ":" in text or re.fullmatch(r"[0-9.*]+", text):
        try:
            network = ip_network(text.replace("[", "").replace("]", ""), strict=False)
        except ValueError:
            raise ValueError(f"{text} is not an address or a CIDR, such as 10.0.0.0/8") from None
        return str(network)
    return _name(re.sub(r"^\*{0,2}\.", "", text))


def _name(text: str) -> str:
    name = text.lower().removesuffix(".")
    if not name.isascii():
        import idna

        try:
            name = idna.encode(name, uts46=True).decode()
        except idna.IDNAError:
            name = ""
    if not _NAME.fullmatch(name):
        raise ValueError("the host is not a name such as proxy.corp.test, or an address")
    return name
