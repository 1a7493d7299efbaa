"""Says which entries of the hosts files count for a sandbox."""

from collections.abc import Callable, Iterator, Mapping

from ebpf_egress.policy.decide import guard, reach
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.names import is_address, is_localhost

Hosts = Mapping[str, list[str]]  # This gives each name's addresses.

_LOCALHOST = {"localhost": ["127.0.0.1", "::1"]}  # Some clients know these without any file.


class ListedHosts:
    """The node's file is trusted as DNS is. A sandbox may be able to write its own, which so counts only
    within the `networks` of a rule for the name.
    """

    def __init__(self, node: Callable[[], Hosts]) -> None:
        self.read: Hosts = {}
        """This was last read from the sandbox's own file."""
        self.stated: Hosts = {}
        """Whoever attached it said that its file has these, as a pod's `hostAliases`."""
        self.follows_own = False
        """Its policy has a rule under which an entry of its own file could count."""
        self._node = node

    @property
    def own(self) -> Hosts:
        return {**self.read, **self.stated}

    def entries(self, policy: Policy, now: float) -> Iterator[tuple[str, str]]:
        """Yield each listed name that is in reach, with each of its addresses."""
        with_networks = (rule for rule in policy.rules if rule.networks)
        self.follows_own = any(not is_address(to.host) for rule in with_networks for to in rule.destinations)
        for name, addresses in {**self._node(), **_LOCALHOST}.items():
            if not is_address(name) and reach.name_decision(policy, name, now).allowed:
                yield from ((name, address) for address in addresses)
        for name in self.own:
            yield from ((name, address) for address in self.own_addresses(policy, name, now))

    def passed_over(self, policy: Policy, now: float) -> Iterator[tuple[str, str]]:
        """Yield the entries of its own file that are for a name in reach, and yet do not count."""
        for name, addresses in self.own.items():
            if not is_address(name) and reach.name_decision(policy, name, now).allowed:
                counted = self.own_addresses(policy, name, now)
                yield from ((name, address) for address in addresses if address not in counted)

    def own_addresses(self, policy: Policy, name: str, now: float) -> list[str]:
        """The guard keeps other rules from a private address. A public one must be in every rule's list."""
        listed = self.stated.get(name) or self.read.get(name)
        if not listed or is_address(name) or is_localhost(name):
            return []
        rules = [entry.rule for entry in policy.index.for_host(name) if entry.rule.live(now)]
        found = []
        for address in listed:
            within = [guard.is_in_networks(rule, address) for rule in rules]
            if any(within) and (guard.is_guarded(address) or all(within)):
                found.append(address)
        return found
