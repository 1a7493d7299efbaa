"""Under `--on-deny explain` and `hold`, unlisted names and ports lead to the broker.

A steered grant for port 0 of an address takes every TCP port there that has no grant of its own.
"""

import socket
from collections.abc import Callable

from ebpf_egress.kernel.tables import FlowPath, Grant, GrantTarget
from ebpf_egress.policy.decide import synthetic
from ebpf_egress.runs.grants import Grants, QuotaFull, ResolvedAddress

MAX_NAMES = 1024  # A sandbox that has looked up more names than this gets NXDOMAIN for new unlisted ones.
TTL = 5.0


def other_ports(answer: ResolvedAddress) -> dict[GrantTarget, Grant]:
    return {GrantTarget(answer.address, 0, 0): Grant(answer.name, path=FlowPath.STEERED)}


def is_search_attempt(name: str) -> bool:
    """A pod tries `db.shop` as `db.shop.default.svc.cluster.local` first, and must then try the rest."""
    before, svc, _ = name.partition(".svc.")
    return bool(svc) and before.count(".") > 1


def admit(
    grants: Grants,
    grants_for: Callable[[ResolvedAddress], dict[GrantTarget, Grant]],
    name: str,
    family: int,
    now: float,
) -> str:
    """Grant an address for an unlisted name and give it, or raise QuotaFull.

    A name gets its own while any is free. HTTP and TLS name their host, so they work at the shared one.
    """
    if grants.name_entries >= MAX_NAMES and not grants.knows(name):
        raise QuotaFull
    *own, shared = synthetic.unlisted_addresses(family)
    holders = {address: grants.names_at(GrantTarget(address, 0, 0)) for address in own}
    held = (address for address in own if name in holders[address])
    free = (address for address in own if not holders[address])
    answer = ResolvedAddress(grants.number(name), next(held, None) or next(free, shared))
    grants.admit(answer, grants_for(answer), now, TTL)
    return answer.address


def host_at(grants: Grants, address: str, port: int) -> str | None:
    """If a connection came to the broker only because its port is unlisted, give its host.

    That is the empty string if several names have the address.
    """
    hosts = grants.names_at(GrantTarget(address, 0, 0))
    if address == synthetic.unlisted_addresses(6 if ":" in address else 4)[-1]:
        return "" if hosts else None  # One name's approval does not list the port for the others.
    if not hosts or grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP)):
        return None
    return hosts[0] if len(hosts) == 1 else ""
