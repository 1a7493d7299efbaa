"""A run's figures, read from its ledger for as long as it has one, and afterwards from its record."""

from collections.abc import Iterator

from ebpf_egress.kernel.control import boot_ns
from ebpf_egress.kernel.ledger import ExhaustingDebit, Ledger, LedgerEntry
from ebpf_egress.kernel.tallies import Tally, TallyKey
from ebpf_egress.model.dimensions import DIMENSIONS, Unit
from ebpf_egress.model.events import EventDestination
from ebpf_egress.model.status import (
    BudgetUsage,
    DenialTotal,
    DestinationTotal,
    RefusedDebit,
    ShareUsage,
    Totals,
    Usage,
)
from ebpf_egress.runs import accounts, decisions
from ebpf_egress.runs.run import Run


def budget_usage(run: Run, entry: LedgerEntry | None) -> BudgetUsage:
    """With no entry, nothing has been used."""
    usage = {}
    for name, dimension in DIMENSIONS.items():
        limit = run.policy.budget.limit(dimension)
        if dimension.unit is Unit.SECONDS:
            whole = limit and (int(limit) if limit % 1 == 0 else limit)
            usage[name] = Usage(used=_elapsed(run, entry) if entry else 0.0, limit=whole)
        else:
            usage[name] = Usage(used=entry.used[name] if entry else 0, limit=limit)
    return usage


def headline(run: Run, ledger: Ledger | None) -> tuple[BudgetUsage, int]:
    """Give the budget's use and the number of denials, without reading the tallies."""
    if entry := ledger and ledger.read(run.number):
        return budget_usage(run, entry), entry.denials + run.record.denials
    kept = _kept(run)
    return kept["budget"], kept["denials"]


def shares(run: Run, ledger: Ledger | None) -> list[ShareUsage]:
    if ledger and ledger.read(run.number):
        return accounts.share_usage(run.policy, *accounts.share_uses(run, ledger))
    if run.record.totals:
        return run.record.totals.get("shares", [])
    return accounts.share_usage(run.policy, {}, {})


def watched(run: Run, entry: LedgerEntry, ledger: Ledger) -> Iterator[tuple[str, str, Usage]]:
    """Yield each figure that is worth an alert when it nears its limit, with a name and its dimension.

    A limit that a child has only inherited is watched by the ancestor that it belongs to.
    """
    record = run.record
    for name, usage in budget_usage(run, entry).items():
        if not run.above or name in record.own_limits:
            yield name, name, usage
    payer = run.above if record.task_ledger and run.above else run
    if payer is not run and (task := ledger.read(payer.number)):
        for name, dimension in DIMENSIONS.items():
            if (limit := payer.policy.budget.limit(dimension)) is not None:
                left = max((task.deadline or 0) - (task.ended_at or boot_ns()), 0) / 1e9
                used = round(limit - left, 3) if dimension.unit is Unit.SECONDS else task.used[name]
                yield f"task's {name}", name, Usage(used=used, limit=limit)
    if not record.within:
        for share in accounts.share_usage(payer.policy, *accounts.share_uses(payer, ledger)):
            if share["separate"] or share["kind"] == "class":
                yield f"{share['kind']} {share['name']}'s", f"{share['kind']}_bytes_out", share["bytes_out"]


def detailed(run: Run, ledger: Ledger | None) -> Totals:
    entry = ledger and ledger.read(run.number)
    if not ledger or not entry:
        return _kept(run)
    destinations, denied = [], [row.copy() for row in run.record.denied]
    for tally in ledger.tallies(entry):
        if tally.key.kind == "denial":
            row = run.denials.kernel_rows.get(tally.key) or _unseen_denial(run, tally.key)
            denied.append(row | {"count": tally.amount})
        elif tally.contacted and tally.key.kind != "class":
            destinations.append(_destination(run, tally))
    return Totals(
        budget=budget_usage(run, entry),
        shares=shares(run, ledger),
        denials=entry.denials + run.record.denials,
        destinations=sorted(destinations, key=lambda row: -row["bytes_out"]),
        denied=sorted(denied, key=lambda row: -row["count"]),
        refused=entry.refused and _refused(run, entry.refused),
    )


def _kept(run: Run) -> Totals:
    return run.record.totals or Totals(budget=budget_usage(run, None), denials=0, destinations=[], denied=[])


def _elapsed(run: Run, entry: LedgerEntry) -> float:
    until = entry.ended_at or boot_ns()
    if entry.deadline is not None:
        until = min(until, entry.deadline)
    return round(max(until - run.record.started_boot, 0) / 1e9, 3)


def _destination(run: Run, tally: Tally) -> DestinationTotal:
    key = tally.key
    host, counted = decisions.name_of(run, key.name), key.kind == "destination"
    row = DestinationTotal(host=host, ip=key.address, port=key.port, bytes_out=tally.amount, counted=counted)
    return row | {"inbound": True} if key.kind == "inbound" else row


def _refused(run: Run, debit: ExhaustingDebit) -> RefusedDebit:
    row = RefusedDebit(
        host=decisions.name_of(run, debit.to.name),
        ip=debit.to.address,
        port=debit.to.port,
        bytes_out=debit.bytes_out,
        destinations=debit.destinations,
        rule=run.rule_id(debit.rule),
    )
    return row | {"inbound": True} if debit.to.kind == "inbound" else row


def _unseen_denial(run: Run, key: TallyKey) -> DenialTotal:
    """Describe a denial whose event this daemon did not see. A ClientHello's SNI was in that event alone."""
    host = None if key.layer == "tls" else decisions.name_at(run, key.address)
    decision = decisions.explain(run, key.reason, host, key.address, key.port, key.protocol)
    return DenialTotal(
        host=host,
        ip=decisions.true_destination(run, EventDestination(host, key.address)).ip,
        port=key.port or None,
        protocol=decisions.protocol_name(key.protocol),
        layer=key.layer,
        reason=decision.reason.slug,
        count=0,
    )
