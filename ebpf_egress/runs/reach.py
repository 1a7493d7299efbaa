"""Turns a run's policy into the kernel's rules, grants and networks."""

import contextlib
import math
import socket
from collections.abc import Callable, Collection
from ipaddress import ip_address, ip_network
from itertools import product

from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.kernel.tables import (
    PROTOCOLS,
    FlowPath,
    Grant,
    GrantTarget,
    MapContents,
    NetworkList,
    Tables,
    network_keys,
    source_entry,
)
from ebpf_egress.model.ports import PortBlock, blocks_of
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide import guard, reach, synthetic
from ebpf_egress.policy.names import Network, covers, parse_address
from ebpf_egress.policy.rules import Rule
from ebpf_egress.policy.shares import is_metered
from ebpf_egress.runs import accounts, unlisted
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.coalescing import OBSERVED_WEB_PORTS, CoalescingCheck
from ebpf_egress.runs.grants import Grants, QuotaFull, ResolvedAddress
from ebpf_egress.runs.listed_hosts import Hosts, ListedHosts
from ebpf_egress.runs.proxy_routing import ProxyRouting
from ebpf_egress.runs.run import Run

NETWORK_QUOTA = 65536
RECENT_NAMES = 8


class KernelReach:
    """It belongs to a sandbox, and follows whichever run is there now."""

    def __init__(
        self,
        tables: Tables,
        ledger: Ledger,
        sandbox: int,
        run: Run,
        held: MapContents,
        *,
        own: Collection[str],
        quota: int,
        routing: ProxyRouting | None = None,
        node_hosts: Callable[[], Hosts] = dict,
    ) -> None:
        """`own` holds the node's addresses."""
        self.grants = Grants(tables, sandbox, held, quota)
        self.coalescing = CoalescingCheck(run, self.grants)
        self.has_network_rules = False
        self.sources: dict[Network, str] = {}  # This has the source address for each of its routes.
        self.routing, self.hosts = routing, ListedHosts(node_hosts)
        self._tables, self._ledger, self._sandbox = tables, ledger, sandbox
        self._own = own
        self._networks = held.networks

    @property
    def network_entries(self) -> int:
        return len(self._networks)

    def admit(self, run: Run, host: str, address: str, now: float, ttl: float) -> bool:
        """Grant what `host` at `address` may reach. Give False if that is nothing, or raise QuotaFull."""
        if synthetic.is_synthetic(address):
            return False
        answer = ResolvedAddress(self.grants.number(host), address)
        try:
            grants = self._grants_for(run, answer)
        except OSError:
            raise QuotaFull from None
        if grants:
            self.grants.admit(answer, grants, now, ttl)
        return bool(grants)

    def must_withhold(self, run: Run, host: str, address: str) -> bool:
        """Say whether `host` may reach this address, but a client that knew so could go round the broker."""
        ports = self.coalescing.clashing_ports(host, address)
        return any(self.may_dial(run, host, address, port) for port in ports)

    def admit_synthetic(self, run: Run, host: str, real: str, now: float, ttl: float) -> str:
        """Grant a synthetic address in place of one that is withheld, and give it, or raise QuotaFull."""
        answer = ResolvedAddress(self.grants.number(host), self.coalescing.synthetic_address(host, real))
        self.grants.admit(answer, self._grants_for(run, answer), now, ttl)
        self.grants.note_real_address(answer, real)
        return answer.address

    def admit_unlisted(self, run: Run, name: str, family: int, now: float) -> str:
        return unlisted.admit(self.grants, lambda answer: self._grants_for(run, answer), name, family, now)

    def may_reach(self, run: Run, host: str, address: str) -> bool:
        routes = reach.routes(run.policy, host, address, run.now(), self._own)
        return bool(routes) or self._allowed_in_observe_mode(run, host, address)

    def relayed_host(self, run: Run, address: str, port: int) -> str | None:
        """Give the host of a steered connection that a `tcp://` rule covers, and that may be any protocol."""
        dropping = [to.host for rule in run.policy.dropping_rules if rule.opaque for to in rule.destinations]
        if not (self.routing or dropping) or synthetic.is_synthetic(address):
            return self.coalescing.relayed_host(address, port)
        hosts = self.grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP))
        paths = {host: self.coalescing.paths(host).get(port) for host in hosts}
        paths[address] = reach.tcp_paths(run.policy, address, run.now()).get(port)
        if reach.RoutePath.BROKER in paths.values():
            return None
        direct = [host for host, path in paths.items() if path is reach.RoutePath.DIRECT]
        # Names that share an address cannot be told apart, so the one with a `then_drop` is assumed.
        return max(direct, key=lambda host: any(covers(pattern, host) for pattern in dropping), default=None)

    def names_at(self, address: str, port: int) -> tuple[str, ...]:
        """Give the names that were last resolved to an address, the latest first."""
        return tuple(
            self.grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP))[: -RECENT_NAMES - 1 : -1]
        )

    def may_dial(self, run: Run, host: str, address: str, port: int) -> bool:
        routes = reach.routes(run.dialling_policy, host, address, run.now(), self._own)
        return any(
            r.protocol == "tcp" and r.block.holds(port) for r in routes
        ) or self._allowed_in_observe_mode(run, host, address)

    def sync(self, run: Run) -> None:
        """Bring the kernel in line with the run's policy. Rules go last: an open flow whose rule is dropped
        then finds any other that permits it.
        """
        self.coalescing = CoalescingCheck(run, self.grants)
        run.behind_proxy = self.routing is not None
        try:
            for rule in (*run.policy.rules, *run.denials.once):
                if is_metered(run.policy.budget, rule):
                    self._enter(run, rule)
            while run.rules_carried:  # An open flow outlives its grant, so no grant may name its rule.
                if carried := run.policy.rule(run.rule_id(run.rules_carried.pop()) or ""):
                    self._enter(run, carried)
            self._sync_networks(run)
            for answer in self.grants.answers():
                self.grants.revise(answer, self._grants_for(run, answer))
            self._admit_listed(run)
        finally:
            for number in run.rules_entered:
                kept = run.policy.rule(run.record.rule_ids[number - 1])
                if kept is None or not kept.opaque:
                    self._ledger.drop_rule(run.number, number)
            self.grants.epoch += 1
        now = run.now()
        run.next_expiry = min(
            (r.expires_at for r in run.policy.rules if r.expires_at and r.live(now)), default=None
        )

    def take_own_hosts(self, run: Run, hosts: Hosts) -> bool:
        """Grant what the sandbox's own hosts file adds, and say whether that has changed."""
        changed, self.hosts.read = hosts != self.hosts.read, hosts
        if changed:
            self._admit_listed(run)
        return changed

    def _admit_listed(self, run: Run) -> None:
        """No client asks for these again, so they are never evicted, and none can be withheld."""
        self.hosts.stated = run.record.hosts
        refused = [*self.hosts.passed_over(run.policy, run.now())]
        with contextlib.suppress(QuotaFull):
            for host, address in self.hosts.entries(run.policy, run.now()):
                decision = reach.address_decision(run.policy, host, address, run.now(), self._own)
                if decision.allowed:
                    self.admit(run, host, address, uptime(), math.inf)
                elif decision.reason is Reason.ADDRESS_GUARD:
                    refused.append((host, address))
        run.guarded_hosts = {ip: host for host, ip in refused if not parse_address(ip).is_loopback}

    def clear(self) -> None:
        self.grants.clear()
        for key in self._networks:
            self._tables.remove_network(key)

    def _grants_for(self, run: Run, answer: ResolvedAddress) -> dict[GrantTarget, Grant]:
        grants, address = self._listed_grants(run, answer), answer.address
        if not run.record.recovery.explains or address in self._own or ip_address(address).is_loopback:
            return grants
        return grants | unlisted.other_ports(answer) if grants or synthetic.is_synthetic(address) else {}

    def _listed_grants(self, run: Run, answer: ResolvedAddress) -> dict[GrantTarget, Grant]:
        name, address = answer
        host = self.grants.name(name) or ""
        if synthetic.is_synthetic(address):
            steered = Grant(name, path=FlowPath.STEERED)
            paths = self.coalescing.paths(host)
            blocks = (*map(PortBlock, paths.single), *paths.blocks)
            return {GrantTarget(address, b.first, b.tagged(socket.IPPROTO_TCP)): steered for b in blocks}
        grants = {}
        if self._allowed_in_observe_mode(run, host, address):
            grants[GrantTarget(address, 0, 0)] = Grant(name, path=FlowPath.DIRECT)
            for port in OBSERVED_WEB_PORTS:
                grants[GrantTarget(address, port, socket.IPPROTO_TCP)] = Grant(name, path=FlowPath.STEERED)
        routes = reach.routes(run.policy, host, address, run.now(), self._own)
        for route in self.routing.name_routes(host, address, routes) if self.routing else routes:
            grants[GrantTarget(address, route.port, route.block.tagged(PROTOCOLS[route.protocol]))] = (
                self._grant(run, name, route)
            )
        return grants

    def _allowed_in_observe_mode(self, run: Run, host: str, address: str) -> bool:
        return (
            run.record.observe
            and not guard.is_guarded(address)
            and not synthetic.is_synthetic(address)
            and address not in self._own
            and not reach.is_denied(run.policy, host)
            and not reach.is_denied(run.policy, address)
        )

    def _grant(self, run: Run, name: int, route: reach.Route) -> Grant:
        if route.path is reach.RoutePath.BROKER or route.rule.then_drop or route.fallback_rule.then_drop:
            return Grant(name, path=FlowPath.STEERED)  # It names no rule, since the broker judges for itself.
        path = FlowPath.TUNNEL if route.path is reach.RoutePath.TUNNEL else FlowPath.DIRECT
        return Grant(name, self._enter(run, route.rule), self._enter(run, route.fallback_rule), path)

    def _enter(self, run: Run, rule: Rule) -> int:
        """Rules enter the kernel on first use, so a contract's size costs a run's start nothing."""
        expires = None if rule.expires_at is None else run.boot_time(rule.expires_at)
        return accounts.enter_rule(self._ledger, run, rule, expires)

    def _sync_networks(self, run: Run) -> None:
        wanted: dict[bytes, Grant] = {}

        def want(listed: int, port: int, network: Network, grant: Grant) -> None:
            wanted.update(dict.fromkeys(network_keys(self._sandbox, listed, port, network), grant))

        for network in reach.denied_networks(run.policy):
            want(NetworkList.DENY, 0, network, Grant())
        if run.record.observe:
            proxy = self.routing.networks if self.routing else []
            for network in (*guard.GUARDED, *map(ip_network, self._own), *proxy):
                want(NetworkList.GUARD, 0, network, Grant())
        for network, source in self.sources.items():
            want(NetworkList.SOURCE, 0, network, source_entry(source))
        for inbound in run.policy.inbound:
            for network, block in product(inbound.sources, blocks_of(inbound.ports)):
                want(block.tagged(NetworkList.INBOUND), block.first, network, Grant())
        routes = reach.network_routes(run.policy, run.now())
        for network, route in self.routing.network_routes(routes) if self.routing else routes:
            want(
                route.block.tagged(PROTOCOLS[route.protocol]), route.port, network, self._grant(run, 0, route)
            )
        for pool in synthetic.NETWORKS:  # Neither a wide network nor --observe lets packets out to these.
            if run.record.observe or any(pool.overlaps(network) for network, _ in routes):
                want(NetworkList.DENY, 0, pool, Grant())
        if len(wanted) > NETWORK_QUOTA:
            raise QuotaFull

        self.has_network_rules = bool(routes)
        for key, grant in wanted.items():
            if self._networks.get(key) != grant:
                self._tables.put_network(key, grant)
                self._networks[key] = grant
        for key in self._networks.keys() - wanted.keys():
            self._tables.remove_network(key)
            del self._networks[key]
