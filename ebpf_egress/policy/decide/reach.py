"""Says what a name or an address may reach, and by which path, before there is any request to judge."""

from collections.abc import Collection, Container, Iterable, Iterator
from enum import Enum
from ipaddress import ip_network
from itertools import pairwise
from typing import NamedTuple

from ebpf_egress.model.ports import PortBlock, blocks_of, shared_ports
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.guard import admits, forms, open_networks, opens_loopback
from ebpf_egress.policy.decide.synthetic import is_synthetic
from ebpf_egress.policy.decide.verdict import Decision, allowed_by, denial, denied_by, refused
from ebpf_egress.policy.destinations import DEFAULT_PORTS
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.index import IndexEntry
from ebpf_egress.policy.limits import or_infinity
from ebpf_egress.policy.names import Network, is_address, network_within, normal_host, parse_address
from ebpf_egress.policy.rules import Rule


class RoutePath(Enum):
    """How a connection leaves: unchecked, with its TLS server name checked, or through the broker."""

    DIRECT = "direct"
    TUNNEL = "tunnel"
    BROKER = "broker"


class Route(NamedTuple):
    protocol: str
    port: int
    path: RoutePath
    rule: Rule
    """This is the most specific rule that permits the route."""
    fallback_rule: Rule
    """This is the rule that expires last. It keeps the route open once `rule` has expired."""
    level: int = 0
    """Above level 0, the route is for the block of ports that starts at `port`."""

    @property
    def block(self) -> PortBlock:
        return PortBlock(self.port, self.level)


class TcpPaths(NamedTuple):
    """The path of each TCP port of one host. A block comes from a `tcp://` range, so it is always direct."""

    single: dict[int, RoutePath]
    blocks: list[PortBlock]

    def get(self, port: int) -> RoutePath | None:
        if any(block.holds(port) for block in self.blocks):
            return RoutePath.DIRECT
        return self.single.get(port)


def name_decision(policy: Policy, host: str, now: float) -> Decision:
    """Decide whether this name may be looked up at all."""
    try:
        host = normal_host(host)
    except ValueError:  # A DNS name can hold any bytes.
        return refused(Reason.HOST_NOT_ALLOWED)
    if entry := policy.denial(host):
        return denied_by(entry)
    matches = policy.index.matching_hosts(host)
    firsts = (next((entry for entry in match.entries if entry.rule.live(now)), None) for match in matches)
    if live := min(filter(None, firsts), default=None):
        return allowed_by(live.rule)
    if matches:
        return refused(Reason.RULE_EXPIRED, min(match.entries[0] for match in matches).rule)
    if dropped := policy.dropped_index.for_host(host):
        return refused(Reason.RULE_DROPPED, dropped[0].rule)
    return refused(Reason.HOST_NOT_ALLOWED)


def routes(policy: Policy, host: str, address: str, now: float, own: Container[str] = ()) -> list[Route]:
    """Return what `host`, resolved to `address`, may reach. `own` holds the node's addresses."""
    if is_denied(policy, host) or is_denied(policy, address) or is_synthetic(address):
        return []
    live = _live(policy, host, now)
    inspected = {entry.destination.port for entry in live if entry.rule.inspects(entry.destination)}
    return _routes((entry for entry in live if _admitted(entry, address, own)), inspected)


def tcp_paths(policy: Policy, host: str, now: float) -> TcpPaths:
    """Return the path of each TCP port of a host. For a name, the address guard is left to the broker."""
    live = _live(policy, host, now)
    if not live or is_denied(policy, host):
        return TcpPaths({}, [])
    if is_address(host):
        live = [entry for entry in live if _admitted(entry, host, ())]
    inspected = {entry.destination.port for entry in live if entry.rule.inspects(entry.destination)}
    found = [route for route in _routes(live, inspected) if route.protocol == "tcp"]
    return TcpPaths({r.port: r.path for r in found if not r.level}, [r.block for r in found if r.level])


def mixed_ports(policy: Policy, now: float, observe: bool) -> set[int]:
    """Return the ports on which some TLS is inspected and some is not. --observe splices unlisted hosts."""
    inspected: set[int] = set()
    opaque = {DEFAULT_PORTS["https"]} if observe else set()
    ranges: set[range] = set()
    for rule in policy.rules:
        if rule.live(now):
            ports = opaque if rule.opaque else inspected
            ports.update(to.port for to in rule.destinations if to.carries("https"))
            ranges.update(to.ports for to in rule.destinations if to.more_ports and to.carries("https"))
    return {port for port in inspected if port in opaque or any(port in ports for ports in ranges)}


def address_decision(
    policy: Policy, host: str, address: str, now: float, own: Container[str] = ()
) -> Decision:
    by_name = name_decision(policy, host, now)
    if not by_name.allowed:
        return by_name
    if entry := denial(policy, address):
        return denied_by(entry)
    admitted = next((entry for entry in _live(policy, host, now) if _admitted(entry, address, own)), None)
    return allowed_by(admitted.rule) if admitted else refused(Reason.ADDRESS_GUARD, by_name.rule)


def network_routes(policy: Policy, now: float) -> list[tuple[Network, Route]]:
    """Return the routes of the rules that name addresses or CIDRs.

    A network's routes include those of wider networks, so the longest prefix decides. `denied_networks`
    takes precedence over them all.
    """
    found: dict[tuple[Network, Route], None] = {}
    for entry in policy.index.entries:
        destination = entry.destination
        if not is_address(destination.host) or not entry.rule.live(now):
            continue
        for network in open_networks(destination, entry.rule.networks):
            host = str(network.network_address if network.num_addresses == 1 else network)
            sharing = [
                other
                for other in _live(policy, host, now)
                if other.destination.protocol == destination.protocol
                and shared_ports(other.destination.ports, destination.ports)
                and any(
                    network_within(network, n) for n in open_networks(other.destination, other.rule.networks)
                )
            ]
            inspected = {e.destination.port for e in sharing if e.rule.inspects(e.destination)}
            own = (r for r in _routes(sharing, inspected) if max(r.port, 1) in destination.ports)
            found.update(dict.fromkeys((network, route) for route in own))
    return list(found)


def denied_networks(policy: Policy) -> list[Network]:
    named = (ip_network(host) for entry in policy.deny for host in entry.hosts if is_address(host))
    return [form for network in named for form in forms(network)]


def is_denied(policy: Policy, host: str) -> bool:
    return denial(policy, host) is not None


def is_inspected(policy: Policy, host: str, port: int, now: float) -> bool:
    return any(
        entry.destination.port == port and entry.rule.inspects(entry.destination) and entry.rule.live(now)
        for match in policy.index.matching_hosts(host)
        for entry in match.entries
    )


def _live(policy: Policy, host: str, now: float) -> list[IndexEntry]:
    return [entry for entry in policy.index.for_host(host) if entry.rule.live(now)]


def _admitted(entry: IndexEntry, address: str, own: Container[str]) -> bool:
    if is_address(entry.destination.host):
        parsed = parse_address(address)
        return any(parsed in network for network in open_networks(entry.destination, entry.rule.networks))
    return admits(entry.rule, address, own) or opens_loopback(entry.destination, address)


def _routes(entries: Iterable[IndexEntry], inspected: Collection[int]) -> list[Route]:
    found: list[Route] = []
    for (protocol, ports), group in _by_ports(list(entries), inspected).items():
        if protocol == "tcp" and ports.start in inspected:
            path = RoutePath.BROKER
        elif raw := [entry for entry in group if not entry.destination.is_web]:
            path, group = RoutePath.DIRECT, raw
        else:
            path = RoutePath.TUNNEL
        fallback_rule = max((entry.rule for entry in group), key=lambda rule: or_infinity(rule.expires_at))
        found += (
            Route(protocol, b.first, path, group[0].rule, fallback_rule, b.level) for b in blocks_of(ports)
        )
    return found


def _by_ports(
    entries: list[IndexEntry], inspected: Collection[int]
) -> dict[tuple[str, range], list[IndexEntry]]:
    """Group entries by protocol and by ports. A range is cut wherever the rules that apply to it change."""
    cuts = {cut for port in inspected for cut in (port, port + 1)}
    if any(entry.destination.more_ports for entry in entries):
        cuts.update(cut for e in entries for cut in (e.destination.port, e.destination.ports.stop))
    groups: dict[tuple[str, range], list[IndexEntry]] = {}
    for entry in entries:
        for ports in _pieces(entry.destination.ports, cuts):
            groups.setdefault((entry.destination.protocol, ports), []).append(entry)
    return groups


def _pieces(ports: range, cuts: Iterable[int]) -> Iterator[range]:
    inside = sorted(cut for cut in cuts if cut in ports[1:]) if len(ports) > 1 else []
    return (range(*ends) for ends in pairwise([ports.start, *inside, ports.stop]))
