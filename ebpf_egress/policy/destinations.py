"""What a rule points at: a scheme, a host pattern, a port and perhaps a path prefix."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from ebpf_egress.config.sources import quoted, suggestion
from ebpf_egress.model.ports import EVERY_PORT, shared_ports, spell_ports
from ebpf_egress.policy import names, paths

SCHEMES = ("https", "http", "tcp", "udp")
DEFAULT_PORTS = {"https": 443, "http": 80}

_PREFIX_LENGTH = re.compile(r"/[0-9]{1,3}(:[0-9]+)?")
_RAW = re.compile(r"(?P<host>\[[^\]]*\](?:/[0-9]+)?|[^:\[\]]*)(?::(?P<port>[^/]*))?/?")
_WEB = re.compile(r"(?P<host>\[[^\]]*\]|[^:/\[\]]*)(?::(?P<port>[^/]*))?(?P<path>/.*)?")


@dataclass(frozen=True)
class Destination:
    scheme: str
    host: str
    port: int
    path: paths.Segments | None = None
    # If `--allow` kept only part of a destination, this is what the contract said. Narrowing must not make
    # a rule outrank another, or earn it the trust that goes with naming a host exactly.
    part_of: "Destination | None" = None
    # These come from the rule's `exact`, `ignore_case` and `except`, so all its destinations share them.
    exact: bool = False
    ignore_case: bool = False
    excepted: tuple[paths.Segments, ...] = ()
    more_ports: int = 0
    """A tcp:// or udp:// destination may cover this many ports after `port` too."""

    def __str__(self) -> str:
        base, slash, length = self.host.partition("/")
        host = f"[{base}]{slash}{length}" if ":" in base else self.host
        port = "" if self.port == DEFAULT_PORTS.get(self.scheme) else f":{spell_ports(self.ports)}"
        path = "" if self.path is None else paths.spell(self.path)
        if names.is_address(self.host) and _PREFIX_LENGTH.fullmatch(path):
            path += "/"
        return f"{self.scheme}://{host}{port}{path}"

    @property
    def written(self) -> "Destination":
        return self.part_of or self

    @property
    def ports(self) -> range:
        return range(self.port, self.port + self.more_ports + 1)

    @property
    def is_web(self) -> bool:
        return self.scheme in DEFAULT_PORTS

    @property
    def protocol(self) -> str:
        return "udp" if self.scheme == "udp" else "tcp"

    @cached_property
    def rank(self) -> tuple[int, ...]:
        """This key sorts the most specific first: by host, then by path length and literal segments."""
        path = self.written.path or ()
        host = names.specificity(self.written.host)
        literal = sum("*" not in segment for segment in path)
        return tuple(-n for n in (*host, len(path), literal, self.exact, -self.written.more_ports))

    @property
    def limits_paths(self) -> bool:
        return bool(self.path or self.exact or self.excepted)

    def names_path(self, resolved: paths.Segments) -> bool:
        """Say whether a path with no dot or empty segments is this destination's, taken at face value."""
        prefix = self.path or ()
        if self.exact and len(resolved) != len(prefix):
            return False
        if self.ignore_case:
            return paths.starts_with(paths.folded(resolved), paths.folded(prefix))
        return paths.starts_with(resolved, prefix)

    def holds_path(self, segments: paths.Segments) -> bool:
        """Say whether a path stays within this destination's however an origin reads it, `except` aside."""
        prefix = self.path or ()
        if self.ignore_case:
            segments, prefix = paths.folded(segments), paths.folded(prefix)
        return paths.stays_within(segments, prefix, exact=self.exact)

    def is_repository(self, segments: paths.Segments) -> bool:
        """Say whether a path that this destination holds is the very one that its rule wrote."""
        written = self.written.path or ()
        is_one_segment = written[-1:] != ("*",) or paths.stays_within(segments[-1:], ("*",), exact=True)
        return len(segments) == len(written) and is_one_segment

    def excepts(self, segments: paths.Segments) -> bool:
        return any(paths.may_enter(segments, prefix) for prefix in self.excepted)

    def may_reach(self, prefix: paths.Segments) -> bool:
        """Say whether an origin could read one of this destination's paths as inside a prefix."""
        is_excepted = any(paths.folded(prefix[: len(own)]) == paths.folded(own) for own in self.excepted)
        return not is_excepted and paths.may_share(self.path or (), prefix, exact=self.exact)

    def carries(self, scheme: str) -> bool:
        return scheme == self.scheme or (self.scheme == "tcp" and scheme != "udp")

    def covers(self, other: "Destination") -> bool:
        return (
            self.port <= other.port
            and other.port + other.more_ports <= self.port + self.more_ports
            and self.carries(other.scheme)
            and names.covers(self.host, other.host)
            and self.holds_path(other.path or ())
            and (other.exact or not self.exact)
            and (self.ignore_case or not other.ignore_case or not self._has_letters)
            and not any(map(other.may_reach, self.excepted))
        )

    @property
    def _has_letters(self) -> bool:
        return any(segment.lower() != segment.upper() for segment in self.path or ())

    def overlaps(self, other: "Destination") -> bool:
        """Say whether one request could match both. When that is unsure, the answer is yes."""
        mine, theirs = self.path or (), other.path or ()
        if (self.exact and len(theirs) > len(mine)) or (other.exact and len(mine) > len(theirs)):
            return False
        if self.ignore_case or other.ignore_case:
            mine, theirs = paths.folded(mine), paths.folded(theirs)
        if self.excepts(theirs) or other.excepts(mine):
            return False
        pairs = zip(mine, theirs, strict=False)
        return (
            bool(shared_ports(self.ports, other.ports))
            and (self.carries(other.scheme) or other.carries(self.scheme))
            and all(a == b or "*" in a + b for a, b in pairs)
            and names.overlap(self.host, other.host)
        )

    def cut_to(self, other: "Destination") -> "Destination | None":
        """Return the part of this destination that lies within `other`, if it can be written as one."""
        if other.covers(self):
            return self
        ports = shared_ports(self.ports, other.ports)
        if not ports or not (self.carries(other.scheme) or other.carries(self.scheme)):
            return None
        part = replace(
            self,
            scheme=other.scheme if self.scheme == "tcp" else self.scheme,
            host=other.host if names.covers(self.host, other.host) else self.host,
            port=ports.start,
            more_ports=len(ports) - 1,
            path=other.path if self.path is None else max(self.path, other.path or (), key=_path_detail),
            ignore_case=self.ignore_case and not other._has_letters,
        )
        if str(part) != str(self):
            part = replace(part, part_of=parse_destination(str(self.written)))
        if (part.is_web and "/" in part.host) or part.excepts(part.path or ()):
            return None
        return part if self.covers(part) and other.covers(part) else None


def parse_destination(text: str) -> Destination:
    scheme, separator, rest = text.strip().partition("://")
    scheme, rest = (scheme.lower(), rest) if separator else ("https", scheme)
    if re.match(r"(https?|tcp|udp):?/", rest, re.IGNORECASE):
        raise ValueError("a scheme comes once, with a colon and two slashes, as in https://a.test")
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme {quoted(scheme)}{suggestion(scheme, SCHEMES)}")
    if re.search(r"\s", rest) or "," in rest.partition("/")[0]:
        raise ValueError("a destination has no spaces or commas; give several as a list")
    if "?" in rest or "#" in rest:
        raise ValueError("a destination has no query or fragment; end it at the path")
    if "@" in rest.partition("/")[0]:
        raise ValueError("a destination has no user name; see `credential`")
    is_web = scheme in DEFAULT_PORTS
    match = (_WEB if is_web else _RAW).fullmatch(rest)
    if not match or ":" in (match["port"] or ""):
        shape = "HOST[:PORT][/PATH]" if is_web else "HOST:PORT, with no path"
        raise ValueError(f"write {scheme}://{shape}, and an IPv6 address in brackets")
    if not is_web and "/" in match["host"] and not re.fullmatch(r"[0-9.]+/[0-9]+|\[.*", match["host"]):
        raise ValueError(f"write {scheme}://HOST:PORT, with no path")
    host = names.normal_pattern(match["host"])
    if match["port"] is None and not is_web:
        raise ValueError(f"the port is missing; write {scheme}://HOST:PORT")
    ports = parse_ports(str(DEFAULT_PORTS[scheme]) if match["port"] is None else match["port"])
    if is_web and len(ports) > 1:
        raise ValueError(f"{scheme}:// takes one port; a range is for tcp:// and udp://")
    if host == names.ANY_HOST and not is_web:
        raise ValueError('"**" is only for https:// and http://')
    path = match["path"] if is_web else None
    if path and names.is_address(host) and _PREFIX_LENGTH.fullmatch(path):
        raise ValueError(f"write a network as tcp://CIDR:PORT; if {path} is a path, end it with a slash")
    prefix = None if path is None else paths.parse_prefix(path)
    return Destination(scheme, host, ports.start, prefix, more_ports=len(ports) - 1)


def parse_ports(text: str) -> range:
    """Read one port, a range such as 50000-50100, or "*"."""
    if text == "*":
        return EVERY_PORT
    if not (ends := re.fullmatch(r"([0-9]+) *[-\u2013] *([0-9]+)", text)):
        return range(parse_port(text), parse_port(text) + 1)
    if ports := range(parse_port(ends[1]), parse_port(ends[2]) + 1):
        return ports
    raise ValueError(f"a range starts at its lower port; write {ends[2]}-{ends[1]}")


def parse_port(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,4}", text) or int(text) > 65535:
        raise ValueError(f"a port is one number from 1 to 65535, not {quoted(text)}")
    return int(text)


def _path_detail(path: paths.Segments) -> tuple[int, int]:
    return len(path), -path.count("*")
