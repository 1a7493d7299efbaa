"""Says which of a sandbox's traffic must go to the broker because the node has an upstream proxy."""

from collections.abc import Collection, Iterable, Iterator
from ipaddress import ip_address, ip_network

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.model.proxy import LOOPBACK, UpstreamProxy
from ebpf_egress.policy.decide import reach
from ebpf_egress.policy.decide.reach import Route, RoutePath
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.names import ANY_HOST, Network, is_address, network_within
from ebpf_egress.policy.rules import Rule

MAX_PROXY_ADDRESSES = 256


class ProxyRouting:
    def __init__(self, proxy: UpstreamProxy, own: Collection[str]) -> None:
        """`own` holds the node's addresses, and changes in place."""
        self.proxy = proxy
        self._own = own
        self._addresses: dict[str, None] = dict.fromkeys([proxy.host] if is_address(proxy.host) else [])

    def learn(self, addresses: list[str]) -> bool:
        """Note the proxy's addresses, and say whether any is new. A former one may still lead to it."""
        before = list(self._addresses)
        self._addresses = dict.fromkeys([*before, *addresses][-MAX_PROXY_ADDRESSES:])
        return not set(addresses) <= set(before)

    @property
    def networks(self) -> list[Network]:
        """The proxy listens on these. One that is on the node may listen on all of the node's addresses."""
        is_local = any(address in self._own or ip_address(address).is_loopback for address in self._addresses)
        return [
            ip_network(text) for text in (*self._addresses, *((*LOOPBACK, *self._own) if is_local else ()))
        ]

    def is_proxy(self, host: str, address: str, port: int) -> bool:
        if port != self.proxy.port:
            return False
        return host == self.proxy.host or any(ip_address(address) in network for network in self.networks)

    def name_routes(self, host: str, address: str, routes: list[Route]) -> Iterator[Route]:
        """Yield what becomes of a name's routes to a real address. The broker refuses the proxy's port."""
        carried = self.proxy.carries(host, [address])
        for route in (part for whole in routes for part in self._with_proxy_port(whole)):
            if route.protocol == "tcp" and (carried or self.is_proxy(host, address, route.port)):
                yield route._replace(path=RoutePath.BROKER)
            elif not carried:
                yield route

    def network_routes(self, routes: list[tuple[Network, Route]]) -> list[tuple[Network, Route]]:
        """Give what becomes of the routes of addresses and CIDRs. Of two for one network, the later holds."""
        found, direct = [], self.proxy.direct_networks
        routes = [(network, part) for network, whole in routes for part in self._with_proxy_port(whole)]
        for network, route in sorted(routes, key=lambda entry: entry[0].prefixlen):
            if any(network_within(network, outer) for outer in direct):
                found.append((network, route))
                continue
            if route.protocol == "tcp":
                found.append((network, route._replace(path=RoutePath.BROKER)))
            found += [(inner, route) for inner in direct if network_within(inner, network)]
        for network, route in list(found):
            if route.protocol == "tcp" and route.block == (self.proxy.port, 0):
                steered = route._replace(path=RoutePath.BROKER)
                for own in self.networks:
                    if network_within(own, network) or network_within(network, own):
                        found.append((max(own, network, key=lambda each: each.prefixlen), steered))
        return found

    def require_enforceable(self, policy: Policy, observe: bool) -> None:
        if why := self.objection(policy, observe):
            raise CannotEnforce(why)

    def objection(self, policy: Policy, observe: bool) -> str | None:
        """Say why a run cannot be held to its policy, when it is the proxy that picks each address."""
        if self.proxy.guards_addresses:
            return None
        wide = (rule for rule in policy.rules if any(to.host == ANY_HOST for to in rule.destinations))
        if denied := reach.denied_networks(policy):
            what = f"keep names out of {denied[0]}, which is in `deny`"
        elif rule := next(wide, None):
            what = f'apply the address guard to rule "{rule.id}", which is for any host'
        elif observe:
            what = "apply the address guard under --observe, which lets any host through"
        else:
            return None
        return (
            f"the proxy {self.proxy} resolves names for itself, so this node cannot {what}; "
            "if the proxy refuses those addresses, set `proxy_guards_addresses: true`"
        )

    def warnings(self, rules: Iterable[Rule]) -> Iterator[str]:
        for rule in rules:
            for to in rule.destinations:
                if to.scheme == "udp" and not self._is_direct(to.host):
                    yield (
                        f'rule "{rule.id}": {to} cannot go through the proxy {self.proxy}, '
                        "so it works only at an address or name that is in no_proxy"
                    )

    def _with_proxy_port(self, route: Route) -> list[Route]:
        """Give the proxy's port a route of its own, which the kernel finds before that of its block."""
        if route.level and route.block.holds(self.proxy.port):
            return [route, route._replace(port=self.proxy.port, level=0)]
        return [route]

    def _is_direct(self, pattern: str) -> bool:
        if is_address(pattern):
            return any(network_within(ip_network(pattern), outer) for outer in self.proxy.direct_networks)
        return self.proxy.is_direct_name(pattern)
