"""Finds the rules for a host and path in time that does not grow with the number of rules."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from ipaddress import ip_network
from typing import Generic, NamedTuple, TypeVar

from ebpf_egress.model.ports import shared_ports
from ebpf_egress.policy import names
from ebpf_egress.policy.destinations import Destination
from ebpf_egress.policy.paths import Segments
from ebpf_egress.policy.payloads import BODYLESS, PayloadClass
from ebpf_egress.policy.rules import Rule

T = TypeVar("T")


class _Label(Generic[T]):
    """A node in the tree of wildcard patterns, which is read from the last label to the first."""

    __slots__ = ("children", "ends", "globs", "value")

    def __init__(self) -> None:
        self.children: dict[str, _Label[T]] = {}
        # Wildcard labels are keyed by their literal start and end, and `ends` has the lengths of those.
        self.globs: dict[tuple[str, str], list[str]] = {}
        self.ends: set[tuple[int, int]] = set()
        self.value: T | None = None

    def child(self, label: str) -> "_Label[T]":
        if label not in self.children:
            self.children[label] = _Label()
            if "*" in label and label != "**":
                start, *_, end = label.split("*")
                self.globs.setdefault((start, end), []).append(label)
                self.ends.add((len(start), len(end)))
        return self.children[label]

    def collect(self, labels: list[str], left: int, found: list[T]) -> None:
        if not left:
            if self.value is not None:
                found.append(self.value)
            return
        if (below := self.children.get("**")) and below.value is not None:
            found.append(below.value)
        label = labels[left - 1]
        if "*" not in label and label in self.children:
            self.children[label].collect(labels, left - 1, found)
        for start, end in self.ends if label != "**" else ():
            for glob in self.globs.get((label[:start], label[len(label) - end :]), ()):
                if names.label_matches(glob, label):
                    self.children[glob].collect(labels, left - 1, found)


class HostTable(Generic[T]):
    """A mapping from host patterns to values, which is searched by host."""

    def __init__(self, values: dict[str, T]) -> None:
        self._exact: dict[str, T] = {}
        self._wildcards: _Label[T] = _Label()
        self._networks: dict[tuple[int, int], dict[int, T]] = {}
        for pattern, value in values.items():
            if "/" in pattern:
                network = ip_network(pattern)
                table = self._networks.setdefault((network.max_prefixlen, network.prefixlen), {})
                table[int(network.network_address) >> (network.max_prefixlen - network.prefixlen)] = value
            elif "*" in pattern:
                node = self._wildcards
                for label in reversed(pattern.split(".")):
                    node = node.child(label)
                node.value = value
            else:
                self._exact[pattern] = value

    def matching(self, host: str) -> list[T]:
        """Return the values of the patterns that match a host, or that cover a pattern."""
        found = [self._exact[host]] if host in self._exact else []
        if not names.is_address(host):
            if self._wildcards.children:
                labels = host.split(".")
                self._wildcards.collect(labels, len(labels), found)
        elif self._networks:
            try:
                network = ip_network(host)
            except ValueError:  # A name from the wire, such as "x.7", can look like an address.
                return found
            for (bits, length), table in self._networks.items():
                if bits == network.max_prefixlen and length <= network.prefixlen:
                    value = table.get(int(network.network_address) >> (bits - length))
                    found += [] if value is None else [value]
        return found


class IndexEntry(NamedTuple):
    """One destination of one rule. The most specific sort first, and a tunnel after its equals."""

    order: tuple[tuple[int, ...], bool, str, int]
    rule: Rule
    destination: Destination


class PathTree:
    """The entries for one host pattern, port and scheme, in a tree of path segments."""

    __slots__ = ("children", "entries", "example")

    def __init__(self, example: IndexEntry) -> None:
        self.children: dict[str, PathTree] = {}
        self.entries: list[IndexEntry] = []
        self.example = example  # This is any one entry at or below this node.

    def add(self, entry: IndexEntry) -> None:
        node = self
        for segment in _keys(entry.destination.path or ()):
            if segment not in node.children:
                node.children[segment] = PathTree(entry)
            node = node.children[segment]
        node.entries.append(entry)

    def walk(self, segments: Segments) -> tuple[list[IndexEntry], tuple[int, IndexEntry]]:
        """Return the entries whose prefix may start the path, then the deepest match and an entry there."""
        found, level, depth = list(self.entries), [self], 0
        for segment in segments:
            keys = (segment.lower(), "*") if segment != "*" else ("*",)
            below = [node.children[key] for node in level for key in keys if key in node.children]
            if not below:
                break
            level, depth = below, depth + 1
            for node in level:
                found += node.entries
        return found, (depth, level[0].example)

    def depth_of(self, segments: list[str]) -> int:
        """Count the first segments of a path that the start of some entry's prefix may match."""
        level, depth = [self], 0
        for segment in segments:
            below: list[PathTree] = []
            for node in level:
                if node.children and segment:
                    below += filter(None, (node.children.get(segment.lower()), node.children.get("*")))
            if not below:
                break
            level, depth = below, depth + 1
        return depth

    def touching(self, prefix: Segments) -> Iterator[IndexEntry]:
        """Yield the entries whose prefix agrees with this one as far as both go."""
        pending, prefix = [(self, 0)], _keys(prefix)
        while pending:
            node, depth = pending.pop()
            yield from node.entries
            keys = node.children if depth >= len(prefix) or prefix[depth] == "*" else (prefix[depth], "*")
            pending += ((node.children[key], depth + 1) for key in keys if key in node.children)


class HostEntries:
    """The entries for one host pattern."""

    __slots__ = ("bodyless", "entries", "excepting", "ports", "ranges", "reads_whole_url")

    def __init__(self) -> None:
        self.entries: list[IndexEntry] = []
        self.ports: dict[int, dict[str, PathTree]] = {}
        self.ranges: dict[range, dict[str, PathTree]] = {}
        # These say what the rules ask of a URL, beyond a prefix.
        self.excepting: list[Destination] = []
        self.bodyless: dict[str, PayloadClass] = {}
        self.reads_whole_url = False

    def add(self, entry: IndexEntry) -> None:
        _, rule, destination = entry
        self.entries.append(entry)
        if destination.more_ports:
            schemes = self.ranges.setdefault(destination.ports, {})
        else:
            schemes = self.ports.setdefault(destination.port, {})
        schemes.setdefault(destination.scheme, PathTree(entry)).add(entry)
        if destination.excepted:
            self.excepting.append(destination)
        if rule.payload.name in BODYLESS:
            self.bodyless[rule.payload.name] = rule.payload
        self.reads_whole_url |= bool(rule.operations or (rule.credential and rule.credential.signs))

    def trees_at(self, port: int) -> Collection[PathTree]:
        if not self.ranges:
            return self.ports[port].values() if port in self.ports else ()
        return self.trees_within(range(port, port + 1))

    def trees_within(self, ports: range) -> list[PathTree]:
        """Return the trees of the entries that have any of these ports."""
        single = ports if len(ports) < len(self.ports) else self.ports
        found = [self.ports[port] for port in single if port in ports and port in self.ports]
        found += (schemes for others, schemes in self.ranges.items() if shared_ports(ports, others))
        return [tree for schemes in found for tree in schemes.values()]


class RuleIndex:
    def __init__(self, rules: Iterable[Rule]) -> None:
        pairs = ((rule, destination) for rule in rules for destination in rule.destinations)
        self.entries = sorted(
            IndexEntry((to.rank, rule.opaque, rule.id, n), rule, to) for n, (rule, to) in enumerate(pairs)
        )
        hosts: dict[str, HostEntries] = {}
        for entry in self.entries:
            hosts.setdefault(entry.destination.host, HostEntries()).add(entry)
        self._hosts = hosts
        self.matching_hosts = HostTable(hosts).matching

    def for_host(self, host: str) -> list[IndexEntry]:
        return sorted(entry for group in self.matching_hosts(host) for entry in group.entries)

    def covering(self, destination: Destination) -> Iterator[IndexEntry]:
        for group in self.matching_hosts(destination.host):
            for tree in group.trees_at(destination.port):
                if tree.example.destination.carries(destination.scheme):
                    for entry in tree.walk(destination.path or ())[0]:
                        if entry.destination.covers(destination):
                            yield entry

    def overlapping(self, destination: Destination) -> Iterator[IndexEntry]:
        host = destination.host
        if "/" in host:
            network = ip_network(host)
            first = bisect_left(self._addresses, (network.version, int(network[0]), network.prefixlen + 1))
            last = bisect_left(self._addresses, (network.version, int(network[-1]) + 1))
            hosts = self.matching_hosts(host) + [
                self._hosts[inner] for *_, inner in self._addresses[first:last]
            ]
        elif "*" in host:
            hosts = self._by_ends.near(host)
        else:
            hosts = self.matching_hosts(host)
        for group in hosts:
            for tree in group.trees_within(destination.ports):
                for entry in tree.touching(destination.path or ()):
                    if entry.destination.overlaps(destination):
                        yield entry

    @cached_property
    def _addresses(self) -> list[tuple[int, int, int, str]]:
        networks = {host: ip_network(host) for host in filter(names.is_address, self._hosts)}
        return sorted((n.version, int(n[0]), n.prefixlen, host) for host, n in networks.items())

    @cached_property
    def _by_ends(self) -> "_EndsTable[HostEntries]":
        return _EndsTable({host: group for host, group in self._hosts.items() if not names.is_address(host)})


class _EndsTable(Generic[T]):
    """Finds the host patterns that may overlap a wildcard one, by the literal text at their two ends."""

    def __init__(self, values: dict[str, T]) -> None:
        self._values = values
        self._sides = [sorted((_literal_ends(host)[side], host) for host in values) for side in (0, 1)]

    def near(self, pattern: str) -> list[T]:
        """Both ends must agree, so it is enough to search by the one that leaves fewer patterns."""
        spans = [
            (rows, _agreeing(rows, text))
            for rows, text in zip(self._sides, _literal_ends(pattern), strict=True)
        ]
        rows, found = min(spans, key=lambda side: sum(map(len, side[1])))
        return [self._values[rows[position][1]] for span in found for position in span]


def _literal_ends(pattern: str) -> tuple[str, str]:
    """Return what comes before a pattern's first wildcard, and, backwards, what follows its last."""
    return pattern.partition("*")[0], pattern.rpartition("*")[2][::-1]


def _agreeing(rows: list[tuple[str, str]], text: str) -> list[range]:
    """Return the positions of the sorted rows whose key is a start of `text`, or starts with it."""
    bounds = [(text[:length], text[:length] + "\0") for length in range(len(text))] + [(text, text + "\x7f")]
    return [range(bisect_left(rows, (low,)), bisect_left(rows, (high,))) for low, high in bounds]


def _keys(prefix: Segments) -> Segments:
    """Return the keys of a prefix in a tree. They ignore case, and each wildcard segment is "*"."""
    return tuple("*" if "*" in segment else segment.lower() for segment in prefix)
