"""Hosts and host patterns, each with one normal form.

A pattern is a name, a name with wildcards, an address or a CIDR.
"""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

ANY_HOST = "**"
MAX_NAME = 253

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_GLOB = re.compile(r"[a-z0-9_*-]{1,63}")
# inet_aton reads 2130706433 and 0x7f.1 as addresses, so no name may end in such a label.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


@lru_cache(maxsize=4096)
def normal_host(text: str) -> str:
    """Return a name in lower-case punycode with no trailing dot, or an address in its shortest form."""
    if ":" in text:
        return str(parse_address(text[1:-1] if text[0] + text[-1] == "[]" else text))
    labels = _labels(text)
    if _NUMBER.fullmatch(labels[-1]):
        return str(parse_address(".".join(labels)))
    return _joined(labels, _LABEL)


def is_address(host: str) -> bool:
    """Say whether a normalised host or pattern is an address or CIDR rather than a name."""
    return ":" in host or "/" in host or host.rpartition(".")[2].isdigit()


def is_localhost(host: str) -> bool:
    """Say whether a normalised name always means the loopback address (RFC 6761)."""
    return host == "localhost" or host.endswith(".localhost")


def parse_address(text: str) -> Address:
    try:
        address = ip_address(text)
    except ValueError:
        raise ValueError("not an IP address; write one as 203.0.113.7 or 2001:db8::7") from None
    if isinstance(address, IPv6Address):
        if address.scope_id:
            raise ValueError("an address cannot have a zone")
        return address.ipv4_mapped or address
    return address


def parse_network(text: str) -> Network:
    base, slash, length = text.replace("[", "").replace("]", "").partition("/")
    address = parse_address(base)
    if not slash:
        return ip_network(address)
    if ":" in base and address.version == 4:
        raise ValueError(f"write an IPv4 network as IPv4, starting {address}")
    if not re.fullmatch("[0-9]{1,3}", length) or int(length) > address.max_prefixlen:
        raise ValueError(f"the prefix length must be 0 to {address.max_prefixlen}")
    network = ip_network((address, int(length)), strict=False)
    if network.network_address != address:
        raise ValueError(f"host bits are set; write {network} for the network or {address} for the host")
    return network


def network_within(inner: Network, outer: Network) -> bool:
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


def normal_pattern(text: str) -> str:
    if "/" in text:
        network = parse_network(text)
        return str(network.network_address if network.num_addresses == 1 else network)
    if "*" not in text:
        return normal_host(text)
    labels = _labels(text)
    if labels == [ANY_HOST]:
        return ANY_HOST
    if labels == ["*"]:
        raise ValueError('"*" is one label; any host is "**"')
    if "*" in labels[-1] or _NUMBER.fullmatch(labels[-1]):
        raise ValueError("a wildcard needs a domain after it; for addresses write a CIDR")
    if any("**" in label for label in labels[labels[0] == "**" :]):
        raise ValueError('"**" can only be the whole first label, as in **.example.test')
    return _joined(labels, _GLOB)


def covers(pattern: str, other: str) -> bool:
    """Say whether `pattern` matches the host `other`, or every host that the pattern `other` matches."""
    if pattern == other:
        return True
    if is_address(pattern) or is_address(other):
        both = is_address(pattern) and is_address(other)
        return both and network_within(ip_network(other), ip_network(pattern))
    outer, inner = pattern.split("."), other.split(".")
    if outer[0] == "**":
        outer = outer[1:]
        if len(inner) <= len(outer):
            return False
        inner = inner[len(inner) - len(outer) :]
    elif inner[0] == "**" or len(inner) != len(outer):
        return False
    return all(map(label_matches, outer, inner))


def overlap(one: str, other: str) -> bool:
    """Say whether some host could match both patterns. When that is unsure, the answer is yes."""
    if is_address(one) or is_address(other):
        return covers(one, other) or covers(other, one)
    for a, b in zip(reversed(one.split(".")), reversed(other.split(".")), strict=False):
        if "**" in (a, b):
            return True
        if not (label_matches(a, b) or label_matches(b, a) or _globs_meet(a, b)):
            return False
    return one.count(".") == other.count(".")


def _globs_meet(one: str, other: str) -> bool:
    """Two wildcard labels share a name unless their literal starts, or their literal ends, conflict."""
    if "*" not in one or "*" not in other:
        return False
    (start, *_, end), (other_start, *_, other_end) = one.split("*"), other.split("*")
    starts_agree = start.startswith(other_start) or other_start.startswith(start)
    return starts_agree and (end.endswith(other_end) or other_end.endswith(end))


def label_matches(glob: str, label: str) -> bool:
    """Match each literal piece leftmost. This takes linear time, where a regex could backtrack."""
    if "*" not in glob:
        return glob == label
    first, *middle, last = glob.split("*")
    start, end = len(first), len(label) - len(last)
    if start > end or not label.startswith(first) or not label.endswith(last):
        return False
    for piece in middle:
        start = label.find(piece, start, end)
        if start < 0:
            return False
        start += len(piece)
    return True


def specificity(pattern: str) -> tuple[int, int, int]:
    """Return a key that is greater for a more specific pattern.

    An exact host wins, then more literal characters or a longer prefix, then `*` over `**`.
    """
    if "/" in pattern:
        return (0, int(pattern.partition("/")[2]), 0)
    if "*" not in pattern:
        return (1, 0, 0)
    return (0, len(pattern.replace("*", "")), not pattern.startswith("**"))


def _labels(text: str) -> list[str]:
    if len(text) > 4 * MAX_NAME:
        raise ValueError(f"a name has at most {MAX_NAME} characters")
    if text.isascii():
        return text.lower().removesuffix(".").split(".")
    import idna

    try:
        labels = idna.uts46_remap(text, std3_rules=False).removesuffix(".").split(".")
        return [label if label.isascii() else idna.alabel(label).decode() for label in labels]
    except idna.IDNAError as error:
        raise ValueError(f"not a valid international name: {error}") from None


def _joined(labels: list[str], shape: re.Pattern[str]) -> str:
    name = ".".join(labels)
    if not name:
        raise ValueError("the host is missing")
    if len(name) > MAX_NAME:
        raise ValueError(f"a name has at most {MAX_NAME} characters")
    for label in labels:
        if shape.fullmatch(label):
            continue
        if name.startswith("."):
            raise ValueError(f'a name cannot start with a dot; its subdomains are "**{name}"')
        if not 0 < len(label) < 64:
            raise ValueError("each label of a name has 1 to 63 characters")
        raise ValueError(f"a name cannot contain {next(c for c in label if not shape.fullmatch(c))!r}")
    return name
