"""What a run's ledger gives cause to say, short of its end."""

from ebpf_egress.kernel import structs
from ebpf_egress.runs import status
from ebpf_egress.runs.clock import uptime
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run

NEARLY = 0.8
SUMMARY_SECONDS = 60


def check(registry: Registry, run: Run, entry: structs.Ledger | None = None) -> None:
    entry = entry or registry.ledger.read(run.number)
    if entry is None:
        return
    count_losses(registry, run, entry)
    for dimension, figure in status.budget(run, entry).items():
        used, limit = figure["used"], figure["limit"]
        if limit and used >= NEARLY * limit and dimension not in run.record.alerted:
            run.record.alerted.append(dimension)
            run.unsaved = True
            message = f"{used / limit:.0%} of the {dimension} budget is used"
            registry.journal.emit(
                run.event("alert", kind="budget", dimension=dimension, message=message, **figure)
            )


def count_losses(registry: Registry, run: Run, entry: structs.Ledger | None = None) -> None:
    """Decisions that found the ring buffer full, or came after the run's quota of distinct denials."""
    entry = entry or registry.ledger.read(run.number)
    lost = entry.events_lost - run.record.events_lost if entry else 0
    if lost or run.denials.unlisted:
        registry.journal.emit(run.event("events_lost", count=lost + run.denials.unlisted))
        run.record.events_lost += lost
        run.denials.unlisted, run.unsaved = 0, True


def summarise(registry: Registry, run: Run, entry: structs.Ledger) -> None:
    """Repeats and bytes make no events of their own, so a run that has any tells its totals once a minute."""
    when, *told = run.summarised
    figures = [entry.bytes_used, entry.denials + run.record.denials]
    if uptime() - when >= SUMMARY_SECONDS and figures != told:
        run.summarised = (uptime(), figures[0], figures[1])
        record = run.record
        record.totals, run.unsaved = status.totals(run, registry.ledger), True
        registry.journal.emit(run.event("summary", state=record.state, reason=record.reason, **record.totals))
