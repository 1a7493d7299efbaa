"""Finds the addresses at which a client could send an inspected name's requests down another name's tunnel.

A client may reuse an HTTP/2 connection for any name that has the same address and that the certificate covers
(connection coalescing, RFC 9113 section 9.1.1). A tunnel's certificate cannot be seen, so a sandbox is never
given one address for two names if only one of them is inspected on a port that both may reach.
"""

import socket
from collections.abc import Iterator
from functools import cached_property

from ebpf_egress.kernel.tables import GrantTarget
from ebpf_egress.policy.decide import reach, synthetic
from ebpf_egress.policy.decide.reach import RoutePath
from ebpf_egress.runs.grants import Grants, QuotaFull
from ebpf_egress.runs.run import Run

OBSERVED_WEB_PORTS = (80, 443)


class CoalescingCheck:
    """It answers for one sandbox, under its run's policy as that was when the check was made."""

    def __init__(self, run: Run, grants: Grants) -> None:
        self._policy, self._observe, self._now = run.policy, run.record.observe, run.now()
        self._grants, self._explains = grants, run.record.recovery.explains
        self._paths: dict[str, reach.TcpPaths] = {}

    @cached_property
    def shared(self) -> frozenset[tuple[str, int]]:
        """These addresses and ports belong to an inspected name and to another kind of name at once.

        No lookup brings that about, but a change of policy or an upgrade can. --observe lets it be.
        """
        if self._observe or not self._mixed_ports:
            return frozenset()
        return frozenset(
            (address, port)
            for address, port, protocol in self._grants.targets()
            if protocol == socket.IPPROTO_TCP
            and port in self._mixed_ports
            and len({path is RoutePath.BROKER for path in self._paths_at(address, port)}) > 1
        )

    def paths(self, host: str) -> reach.TcpPaths:
        """Give the path of each TCP port that a name may reach."""
        if host not in self._paths:
            observed = OBSERVED_WEB_PORTS if self._observe and not reach.is_denied(self._policy, host) else ()
            by_rule = reach.tcp_paths(self._policy, host, self._now)
            unruled = (port for port in observed if not by_rule.get(port))
            self._paths[host] = by_rule._replace(
                single=dict.fromkeys(unruled, RoutePath.TUNNEL) | by_rule.single
            )
        return self._paths[host]

    def clashing_ports(self, host: str, address: str) -> list[int]:
        """Give the ports on which a name must not be given this real address."""
        if not self._mixed_ports:
            return []
        return [
            port
            for port in self._mixed_ports
            if (path := self.paths(host).get(port))
            and self._clashes(host, address, port, path is RoutePath.BROKER)
        ]

    def synthetic_address(self, host: str, real: str) -> str:
        """Choose what to answer in place of a real address, or raise QuotaFull.

        Names may share one if the broker can tell their connections apart, which it cannot under `tcp://`.
        """
        paths = self.paths(host)
        inspected = any(paths.get(port) is RoutePath.BROKER for port in (443, *self._mixed_ports))
        for address in synthetic.choices(real, self._grants.number(host), inspected):
            if self._explains and address in synthetic.unlisted_addresses(6 if ":" in address else 4):
                continue
            if paths.blocks and self._grants.name_at(address) not in (None, host):
                continue
            if all(
                other is path and path is not RoutePath.DIRECT and (address, port) not in self.shared
                for port, path in paths.single.items()
                for other in self._paths_at(address, port, but=host)
            ):
                return address
        raise QuotaFull

    def relayed_host(self, address: str, port: int) -> str | None:
        """Give the name that a synthetic address stands for, if a `tcp://` rule covers this port of it."""
        if not synthetic.is_synthetic(address):
            return None
        hosts = self._grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP))
        return hosts[0] if len(hosts) == 1 and self.paths(hosts[0]).get(port) is RoutePath.DIRECT else None

    @cached_property
    def _mixed_ports(self) -> set[int]:
        return reach.mixed_ports(self._policy, self._now, self._observe)

    def _clashes(self, host: str, address: str, port: int, inspected: bool) -> bool:
        if (address, port) in self.shared or (inspected and self._grants.may_have_evicted_tunnel):
            return True
        others = set(self._paths_at(address, port, but=host))
        if by_address := reach.tcp_paths(self._policy, address, self._now).get(port):
            others.add(by_address)
        return any((other is RoutePath.BROKER) != inspected for other in others)

    def _paths_at(self, address: str, port: int, but: str | None = None) -> Iterator[RoutePath]:
        """Yield the path of each name that was given this address, and that may still reach this port."""
        for host in self._grants.names_at(GrantTarget(address, port, socket.IPPROTO_TCP)):
            if host != but and (path := self.paths(host).get(port)):
                yield path
