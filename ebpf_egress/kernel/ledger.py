"""The kernel keeps each run's budget in a ledger, which user space changes only by the control program."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_uint32
from typing import NamedTuple

from ebpf_egress.kernel import libbpf, structs
from ebpf_egress.kernel.control import REASONS, ControlProgram, Debit
from ebpf_egress.kernel.events import KernelDecision
from ebpf_egress.kernel.optional_map import OptionalMap
from ebpf_egress.kernel.shares import UNUSED, ShareEntry, ShareUse, at_most, new_share
from ebpf_egress.kernel.structs import (
    FIRST_CLASS,
    NEVER,
    NO_COUNT_LIMIT,
    NO_LIMIT,
    COperation,
    CRunState,
    CTallyKind,
)
from ebpf_egress.kernel.tallies import Tally, TallyKey, read_key, write_key
from ebpf_egress.model.dimensions import BYTES_OUT, DESTINATIONS, NAMES, WINDOW
from ebpf_egress.model.events import Remaining
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import State

_STATES: dict[int, State] = {
    CRunState.ACTIVE: "active",
    CRunState.COMPLETED: "completed",
    CRunState.EXHAUSTED: "budget_exhausted",
    CRunState.EXPIRED: "expired",
    CRunState.REVOKED: "revoked",
}
_STATE_NUMBERS = {state: number for number, state in _STATES.items()}


class LedgerFields(NamedTuple):
    """These fields of `struct ledger` hold one dimension."""

    used: str | None
    limit: str
    unlimited: int  # This is the largest value of the limit's field, and stands for no limit.


# The kernel does not count the window. It compares the boot clock with a deadline.
DIMENSION_FIELDS = {
    BYTES_OUT.name: LedgerFields("bytes_used", "bytes_limit", NO_LIMIT),
    DESTINATIONS.name: LedgerFields("destinations_used", "destinations_limit", NO_COUNT_LIMIT),
    NAMES.name: LedgerFields("names_used", "names_limit", NO_COUNT_LIMIT),
    WINDOW.name: LedgerFields(None, "deadline", NEVER),
}


class ExhaustingDebit(NamedTuple):
    """This debit did not fit, and so ended the run."""

    to: TallyKey
    bytes_out: int
    destinations: int
    rule: int  # This is the rule's number, or 0.


class LedgerEntry(NamedTuple):
    """This is one run's ledger at one moment. Times are in nanoseconds on the boot clock."""

    state: State
    reason: Reason  # This is ALLOWED while the run is active, and RUN_ENDED after `Ledger.end`.
    used: Mapping[str, int]  # This has each dimension but the window, by name.
    deadline: int | None
    ended_at: int | None
    denials: int
    events_lost: int
    refused: ExhaustingDebit | None
    newest_tally: bytes  # `Ledger.tallies` starts from this key.
    tally_count: int

    def is_due(self, now: int) -> bool:
        """Say whether the deadline has passed. The state shows it only after `Ledger.expire_if_due`."""
        return self.deadline is not None and now >= self.deadline


def new_entry(limits: Mapping[str, int | None]) -> structs.CLedger:
    if limits.keys() != DIMENSION_FIELDS.keys():
        raise ValueError(f"a ledger has limits for {sorted(DIMENSION_FIELDS)}, not for {sorted(limits)}")
    return structs.CLedger(
        **{field.limit: at_most(limits[name], field.unlimited) for name, field in DIMENSION_FIELDS.items()}
    )


def read_entry(held: structs.CLedger) -> LedgerEntry:
    refused = None
    if held.state == CRunState.EXHAUSTED and held.refused.kind:  # A relative's debit may have ended it.
        to = read_key(held.refused)
        destinations = held.refused_first if to.kind == "destination" else 0
        refused = ExhaustingDebit(to, held.refused_bytes, destinations, held.refused_rule)
    return LedgerEntry(
        _STATES[held.state],
        REASONS[held.reason],
        {name: getattr(held, field.used) for name, field in DIMENSION_FIELDS.items() if field.used},
        None if held.deadline == NEVER else held.deadline,
        held.ended_at if held.state else None,
        held.denials,
        held.events_lost,
        refused,
        bytes(held.newest),
        held.contact_tallies + held.denial_tallies,
    )


class _ReportedLimits(NamedTuple):
    """A decision event says how much remains of these limits. None is unlimited."""

    bytes_out: int | None
    destinations: int | None
    deadline: int | None

    @classmethod
    def of(cls, held: structs.CLedger) -> "_ReportedLimits":
        return cls(_limit(held, BYTES_OUT.name), _limit(held, DESTINATIONS.name), _limit(held, WINDOW.name))

    def remaining(self, bytes_used: int, destinations_used: int, now: int) -> Remaining:
        bytes_out, destinations, deadline = self
        return {
            "bytes_out": None if bytes_out is None else bytes_out - bytes_used,
            "destinations": None if destinations is None else destinations - destinations_used,
            "window": None if deadline is None else max(deadline - now, 0) // 1_000_000_000,
        }


def _limit(held: structs.CLedger, dimension: str) -> int | None:
    field = DIMENSION_FIELDS[dimension]
    limit: int = getattr(held, field.limit)
    return None if limit == field.unlimited else limit


class Ledger:
    """This reads and changes the ledgers, rules and tallies of all runs. A run is given by its number.

    A task that has a budget has a ledger too, which is an ancestor of its runs'.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._ledgers = libbpf.pinned_map(folder, "ledgers", c_uint32, structs.CLedger)
        self._rules = libbpf.pinned_map(folder, "rules", structs.CRuleKey, structs.CRule)
        self._tallies = libbpf.pinned_map(folder, "tallies", structs.CTallyKey, structs.CTally)
        self._shares = OptionalMap(folder, "shares", structs.CRuleKey, structs.CShare)
        self._lineages = OptionalMap(folder, "lineages", c_uint32, structs.CLineage)
        self._limits = functools.lru_cache(maxsize=4096)(self._read_limits)

    @classmethod
    def open(cls, pin_dir: str) -> "Ledger":
        """Give a ledger that is ready to debit even when its process has no descriptor left."""
        ledger = cls(pin_dir)
        ledger.remaining(0)
        return ledger

    def connect(self) -> None:
        """Open what is otherwise opened on first use. A daemon calls this once its programs are pinned."""
        self.remaining(0)
        self._shares.open()
        self._lineages.open()

    @functools.cached_property
    def _control(self) -> ControlProgram:
        return ControlProgram(self._folder)

    def create(self, run: int, limits: Mapping[str, int | None], ancestors: Sequence[int] = ()) -> None:
        """Make a run's ledger from a limit for each dimension, by name. None is unlimited.

        The window is given as its deadline, in nanoseconds on the boot clock. Each debit is charged to
        `ancestors` too, which are given nearest first.
        """
        entry = new_entry(limits)
        if ancestors:
            lineage = structs.CLineage()
            lineage.ancestors[: len(ancestors)] = ancestors
            self._lineages.put(c_uint32(run), lineage)
            entry.deadline = min(entry.deadline, (self._held(ancestors[0]) or structs.CLedger()).deadline)
        self._ledgers.put(c_uint32(run), entry, libbpf.NOEXIST)

    def restore(
        self, run: int, limits: Mapping[str, int | None], used: Mapping[str, int], tallies: Iterable[Tally]
    ) -> None:
        """Make a ledger that has already counted this much."""
        entry = new_entry(limits)
        for name, field in DIMENSION_FIELDS.items():
            if field.used:
                setattr(entry, field.used, min(used.get(name, 0), getattr(entry, field.limit)))
        for tally in tallies:
            key = write_key(run, tally.key)
            self._tallies.put(key, structs.CTally(tally.amount, tally.contacted, 0, entry.newest))
            entry.newest = key
            entry.contact_tallies += 1
        self._ledgers.put(c_uint32(run), entry, libbpf.NOEXIST)

    def ended_by(self, run: int) -> int | None:
        """Give the ancestor whose end closed a run's ledger, if one did."""
        lineage = self._lineages.get(c_uint32(run))
        return (lineage.ended_by or None) if lineage else None

    def read(self, run: int) -> LedgerEntry | None:
        held = self._held(run)
        return None if held is None else read_entry(held)

    def changed(self) -> set[int]:
        """Give the runs whose ledgers have changed in any way since the last call."""
        return self._changes.since_last_call()

    @functools.cached_property
    def _changes(self) -> libbpf.MapChanges:
        return libbpf.MapChanges(self._ledgers.fd)

    def runs(self) -> set[int]:
        return {key.value for key in self._ledgers}

    def debit(
        self,
        run: int,
        *,
        name: int = 0,
        address: str | None = None,
        port: int,
        rule: int = 0,
        bytes_out: int,
        requests: int = 0,
    ) -> Debit:
        """Debit bytes before they leave. The destination is a name's number, or else an address."""
        return self._control.debit(run, name, address, port, bytes_out, rule, requests)

    def debit_lookup(self, run: int, name: int, length: int) -> Debit:
        """Debit the lookup of a name. Only the run's first lookup of it costs anything."""
        return self._control.debit_lookup(run, name, length)

    def remaining(self, run: int) -> Remaining:
        """Return the least that a run or an ancestor has left now. A run with no ledger has nothing left."""
        return self._control.remaining(run)

    def remaining_at(self, event: KernelDecision) -> Remaining:
        """Return what was left of the run's budget when a hook made this decision.

        The event has no figures of a child's ancestors, so a child gets what is left now.
        """
        if limits := self._limits(event.run):
            return limits.remaining(event.bytes_used, event.destinations_used, event.at)
        return self.remaining(event.run)

    def end(self, run: int, state: State) -> None:
        """End a run in this state. One that has ended keeps its state, and one past its deadline expires."""
        if state == "active":
            raise ValueError('a run cannot end as "active"')
        self._control.operate(COperation.END, run, state=_STATE_NUMBERS[state])

    def expire_if_due(self, run: int) -> None:
        """End a run as expired if it is active and its deadline has passed."""
        self._control.operate(COperation.END, run, state=CRunState.ACTIVE)

    def add_rule(self, run: int, rule: int, expires: int | None, share: int | None, used: int = 0) -> None:
        """Enter a rule's expiry on the boot clock and its own limit of bytes, unless it is there already."""
        key = structs.CRuleKey(run, rule)
        if self._rules.get(key) is None:
            limit = at_most(share, NO_LIMIT)
            self._rules.put(
                key, structs.CRule(at_most(expires, NEVER), min(used, limit), limit), libbpf.NOEXIST
            )

    def add_share(self, run: int, number: int, share: ShareEntry, used: ShareUse = UNUSED) -> None:
        """Enter the share of a rule or a class, unless it is there already. A rule's goes before the rule."""
        key = structs.CRuleKey(run, number)
        if self._shares.get(key) is None:
            self._shares.put(key, new_share(share, used))

    def share_use(self, run: int, number: int) -> ShareUse:
        """Give what a rule or a class has used."""
        key = structs.CRuleKey(run, number)
        share = self._shares.get(key) or structs.CShare()
        if number >= FIRST_CLASS:
            return ShareUse(share.bytes_used, share.destinations_used)
        rule = self._rules.get(key) or structs.CRule()
        return ShareUse(rule.bytes_used, 0, share.requests_used, share.bytes_used)

    def rules_by_run(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = {}
        for key in self._rules:
            found.setdefault(key.run, set()).add(key.rule)
        return found

    def drop_rule(self, run: int, rule: int) -> None:
        self._control.operate(COperation.SET_EXPIRY, run, rule=rule)

    def tallies(self, entry: LedgerEntry) -> Iterator[Tally]:
        """Yield the tallies that a run had when `entry` was read, newest first."""
        for key, tally in self._tallies_from(structs.CTallyKey.from_buffer_copy(entry.newest_tally)):
            yield Tally(read_key(key), tally.amount, bool(tally.contacted))

    def remove(self, run: int, rules: Iterable[int], classes: int = 0) -> None:
        """Remove a run's ledger, its tallies, the given rules and the shares of this many classes."""
        held = self._held(run)
        self._ledgers.discard(c_uint32(run))  # This goes first, so that no debit finds it without its limits.
        keys = [structs.CRuleKey(run, n) for n in (*rules, *range(FIRST_CLASS, FIRST_CLASS + classes))]
        for key in keys:
            self._rules.discard(key)
        self._shares.discard(keys)
        self._lineages.discard([c_uint32(run)])
        for tally, _ in self._tallies_from(held.newest) if held else ():
            self._tallies.discard(tally)

    def sweep(self, runs: set[int]) -> None:
        """Remove everything that belongs to any other run. A daemon that dies can leave such entries."""
        for run in self.runs() - runs:
            self._ledgers.discard(c_uint32(run))
        for rule in [key for key in self._rules if key.run not in runs]:
            self._rules.discard(rule)
        for tally in [key for key in self._tallies if key.run not in runs]:
            self._tallies.discard(tally)
        self._shares.discard([key for key in self._shares if key.run not in runs])
        self._lineages.discard([key for key in self._lineages if key.value not in runs])

    def _held(self, run: int) -> structs.CLedger | None:
        return self._ledgers.get(c_uint32(run), libbpf.LOCK)

    def _read_limits(self, run: int) -> _ReportedLimits | None:
        if self._lineages.get(c_uint32(run)):
            return None
        return _ReportedLimits.of(self._held(run) or structs.CLedger())

    def _tallies_from(self, key: structs.CTallyKey) -> Iterator[tuple[structs.CTallyKey, structs.CTally]]:
        while key.kind != CTallyKind.NONE and (tally := self._tallies.get(key)) is not None:
            yield key, tally
            key = tally.older
