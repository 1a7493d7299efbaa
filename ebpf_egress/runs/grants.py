"""Keeps one sandbox's names and grants in the kernel, and a copy here. A restart reads them back."""

from collections.abc import Mapping
from typing import NamedTuple

from ebpf_egress.kernel.tables import FlowPath, Grant, GrantTarget, MapContents, Tables
from ebpf_egress.model.ports import PortBlock, blocks_around
from ebpf_egress.policy.decide.synthetic import is_synthetic

NAME_QUOTA = 16384
GRANT_QUOTA = 8192
# Where names share an address and port, the broker must see an inspected one's requests, and a plain TCP
# rule's traffic cannot be asked for a ClientHello.
_PRECEDENCE: dict[int, int] = {FlowPath.TUNNEL: 0, FlowPath.DIRECT: 1, FlowPath.STEERED: 2}


class QuotaFull(Exception):
    """The sandbox's share of a map, or the map, is full."""


class ResolvedAddress(NamedTuple):
    """It is one address of one name, which is given by its number."""

    name: int
    address: str


class Grants:
    """Each grant is in the kernel twice: under its name, and, if it prevails there, under its address.

    A synthetic address has only the second entry. A release that has no synthetic addresses leaves that one
    leading to the broker, whereas it would take the first for a real answer and let connections out to it.
    """

    def __init__(self, tables: Tables, sandbox: int, held: MapContents, quota: int = GRANT_QUOTA) -> None:
        self.epoch = 0  # rises when an answer that was given may no longer be repeated
        self._tables, self._sandbox, self._quota = tables, sandbox, quota
        self.source: Grants | None = None  # A child's names have the numbers that its parent gives them.
        self._numbers = held.names
        self._last_number, self._cleared = max(held.names.values(), default=0), False
        self._names = {number: name for name, number in held.names.items()}
        self._held: dict[
            ResolvedAddress, tuple[float, tuple[GrantTarget, ...]]
        ] = {}  # oldest first, with its TTL's end
        self._by_name: dict[GrantTarget, dict[int, Grant]] = {}  # by name, the last resolved last
        self._by_address: dict[GrantTarget, Grant] = {}
        self._last_name: dict[str, int] = {}
        self._real: dict[ResolvedAddress, str] = {}  # the address that a synthetic one last replaced
        self._count = 0
        for (name, to), grant in held.grants.items():
            if name or is_synthetic(to.address):
                answer = ResolvedAddress(grant.name, to.address)
                self._held[answer] = (0, (*self._held.get(answer, (0, ()))[1], to))
                self._by_name.setdefault(to, {})[grant.name] = grant
                self._count += 1
            if not name:
                self._by_address[to] = grant
            self._last_name[to.address] = grant.name
        # A tunnel outlives its grant. The maps keep no trace of an eviction, but that they are well filled.
        self.may_have_evicted_tunnel = self._count > quota // 2

    @property
    def grant_entries(self) -> int:
        return self._count + len(self._by_address)

    @property
    def name_entries(self) -> int:
        return len(self._numbers)

    def number(self, name: str) -> int:
        if name not in self._numbers:
            if len(self._numbers) >= NAME_QUOTA:
                raise QuotaFull
            if self._cleared:
                raise QuotaFull
            self.adopt({name: self.source.number(name) if self.source else self._last_number + 1})
        return self._numbers[name]

    @property
    def numbers(self) -> Mapping[str, int]:
        return self._numbers

    def adopt(self, numbers: Mapping[str, int]) -> None:
        """Give these names these numbers, which must be free."""
        for name, number in numbers.items():
            try:
                self._tables.put_name(self._sandbox, name, number)
            except OSError:
                raise QuotaFull from None
            self._numbers[name], self._names[number] = number, name
            self._last_number = max(self._last_number, number)

    def knows(self, name: str) -> bool:
        return name in self._numbers

    def name(self, number: int) -> str | None:
        return self._names.get(number)

    def name_at(self, address: str) -> str | None:
        """Give the name that was last resolved to an address."""
        return self._names.get(self._last_name.get(address, 0))

    def names_at(self, to: GrantTarget) -> list[str]:
        """Give every name that has a grant to a target."""
        blocks = blocks_around(to.port) if to.port else [PortBlock(0)]
        targets = (GrantTarget(to.address, block.first, block.tagged(to.protocol)) for block in blocks)
        numbers = dict.fromkeys(number for target in targets for number in self._by_name.get(target, ()))
        return [self._names[number] for number in numbers]

    def real_address(self, name: str, synthetic: str) -> str | None:
        """Give the address that a name's synthetic one replaced. A restart forgets it."""
        return self._real.get(ResolvedAddress(self._numbers.get(name, 0), synthetic))

    def note_real_address(self, answer: ResolvedAddress, real: str) -> None:
        self._real[answer] = real

    def targets(self) -> list[GrantTarget]:
        return list(self._by_name)

    def answers(self) -> list[ResolvedAddress]:
        return list(self._held)

    def admit(
        self, answer: ResolvedAddress, grants: dict[GrantTarget, Grant], now: float, ttl: float
    ) -> None:
        """Grant or renew all that an answer leads to. At quota, the oldest past its TTL makes room."""
        _, before = self._held.get(answer, (0, ()))
        while self._count - len(before) + len(grants) > self._quota:
            stale = next((a for a, (until, _) in self._held.items() if until < now and a != answer), None)
            if stale is None:
                raise QuotaFull
            if any(self._by_name[to][stale.name].path != FlowPath.STEERED for to in self._held[stale][1]):
                self.may_have_evicted_tunnel = True
            self.revise(stale, {})
            if self._last_name.get(stale.address) == stale.name:
                del self._last_name[stale.address]
        until, _ = self._held.pop(answer, (0, ()))
        self._held[answer] = (max(until, now + ttl), before)
        for to in before:
            self._by_name[to][answer.name] = self._by_name[to].pop(answer.name)
        if self._last_name.setdefault(answer.address, answer.name) != answer.name:
            self._last_name[answer.address] = answer.name
            self.epoch += 1
        try:
            self.revise(answer, grants)
        except OSError:
            raise QuotaFull from None

    def revise(self, answer: ResolvedAddress, grants: dict[GrantTarget, Grant]) -> None:
        """Make these the grants of an answer that is held. With none, it is held no longer."""
        until, before = self._held[answer]
        held = dict.fromkeys(before)
        try:
            for to, grant in grants.items():
                if self._by_name.get(to, {}).get(answer.name) != grant:
                    if not is_synthetic(to.address):
                        self._tables.put_grant(self._sandbox, answer.name, to, grant)
                    self._by_name.setdefault(to, {})[answer.name] = grant
                    held[to] = None
                self._choose_for_address(to)
            for to in held.keys() - grants.keys():
                self._tables.remove_grant(self._sandbox, answer.name, to)
                del self._by_name[to][answer.name], held[to]
                self._choose_for_address(to)
                self.epoch += 1
        finally:
            self._count += len(held) - len(before)
            self._held[answer] = (until, tuple(held))
            if not held:
                del self._held[answer]
                self._real.pop(answer, None)

    def clear(self) -> None:
        self._cleared = True
        for to in self._by_address:
            self._tables.remove_grant(self._sandbox, 0, to)
        for to, named in self._by_name.items():
            for name in named:
                self._tables.remove_grant(self._sandbox, name, to)
        for text in self._numbers:
            self._tables.remove_name(self._sandbox, text)

    def _choose_for_address(self, to: GrantTarget) -> None:
        named = self._by_name[to]
        chosen = max(reversed(named.values()), key=lambda grant: _PRECEDENCE[grant.path], default=None)
        if chosen is None:
            self._tables.remove_grant(self._sandbox, 0, to)
            self._by_address.pop(to, None)
            del self._by_name[to]
        elif chosen != self._by_address.get(to):
            self._tables.put_grant(self._sandbox, 0, to, chosen)
            self._by_address[to] = chosen
