"""A run's lifecycle as a pure function: `step(lifecycle, stimulus)` gives the next one, and what to do.

    NEW ──► STARTING ──► ACTIVE ──► ENDING ──► ENDED ──► RELEASING ──► CLOSED
     │       ▲   │                   ▲  └──────────────────────────────► ▲
     ▼       │   ▼                   │
    PENDING ─┘  ABANDONING           └── PENDING, if it is ended before it is claimed

The manager carries out the effects, and reports what came of them as further stimuli. A daemon that takes
over makes the same call, with `Recovered`. A stimulus that does not apply to the phase changes nothing.
"""

from enum import Enum, auto
from typing import NamedTuple

from ebpf_egress.model.status import State

RECORD_DAMAGED = "record-damaged"
SUPERSEDED = "superseded"


class Phase(Enum):
    NEW = auto()
    """It has no record yet, or no longer has one because its start failed."""
    PENDING = auto()
    """A person has reauthorized it, and it waits for a sandbox to claim it."""
    STARTING = auto()
    """It has a record and a sandbox, but its start is not in the log."""
    ABANDONING = auto()
    """Its start failed, and is being undone."""
    ACTIVE = auto()
    ENDING = auto()
    """Its ledger is closed, and its end is being acted on and logged."""
    ENDED = auto()
    """Its end has been dealt with. Its sandbox is still enforced on, and can reach nothing."""
    RELEASING = auto()
    """Its sandbox is being freed."""
    CLOSED = auto()


class End(NamedTuple):
    state: State
    reason: str | None
    at: float


class Lifecycle(NamedTuple):
    phase: Phase = Phase.NEW
    reauthorized: bool = False  # a start that fails leaves it pending
    has_sandbox: bool = False
    start_logged: bool = False
    end: End | None = None
    end_logged: bool = False  # false for as long as its `run_ended` waits for a full disk
    release_wanted: bool = False
    successor: str | None = None

    @property
    def stated_end(self) -> End | None:
        """An end that came during the start is kept back until the start is in the log."""
        return None if self.phase in (Phase.STARTING, Phase.ABANDONING) else self.end

    @property
    def state(self) -> State:
        return end.state if (end := self.stated_end) else "active"

    @property
    def concluded(self) -> bool:
        return self.phase in (Phase.ENDED, Phase.RELEASING, Phase.CLOSED)

    @property
    def withdrawn(self) -> bool:
        """Whether it was revoked, or ended before it had started."""
        return self.state == "revoked" or (self.state != "active" and not self.start_logged)

    @property
    def keeps_sandbox(self) -> bool:
        """Whether it has a sandbox that is not on its way out."""
        return self.has_sandbox and not self.release_wanted and self.phase is not Phase.ABANDONING


class Signal(Enum):
    """The stimuli that carry no data."""

    ATTACH = auto()
    """It is given a new sandbox."""
    INHERIT = auto()
    """It is the reauthorization of a run whose sandbox it takes over."""
    AWAIT_CLAIM = auto()
    """It is the reauthorization of a run whose sandbox has gone."""
    STARTED = auto()
    START_FAILED = auto()
    CONCLUDED = auto()
    END_LOGGED = auto()
    DISMANTLED = auto()
    DISMANTLING_FAILED = auto()
    SAVED = auto()


class EndRequested(NamedTuple):
    """Somebody wants it ended. If the kernel has ended it already, that end stands."""

    end: End


class ReleaseRequested(NamedTuple):
    """Its sandbox is to be freed. A run that is still active is completed first."""

    now: float


class LedgerEnded(NamedTuple):
    end: End


class HandedOver(NamedTuple):
    successor: str
    with_sandbox: bool


class Recovered(NamedTuple):
    """What a new daemon finds beside the record. The log is written first, so it may know more."""

    now: float
    rebooted: bool = False
    has_ledger: bool = True
    authorization_logged: bool = False
    start_logged: bool = False
    logged_end: End | None = None
    reserved_end: End | None = None  # it came while the disk was too full for the record and the log
    inherited: bool = False  # its sandbox was its parent's
    displaced: bool = False  # a hook was missing
    narrowing_lost: bool = False  # the kernel has a narrower policy than the record and the log


Stimulus = Signal | EndRequested | ReleaseRequested | LedgerEnded | HandedOver | Recovered


class Action(Enum):
    """The effects that carry no data."""

    SAVE = auto()
    """Write the record, and answer SAVED. If that fails, try again later."""
    DISCARD = auto()
    """Delete the record."""
    TAKE_OVER = auto()
    """Open its ledger unless it has one, log its start, and answer STARTED."""
    SYNC = auto()
    """Put its policy in force in the kernel."""
    THAW = auto()
    """Thaw its sandbox, unless an earlier effect has ended the run."""
    CHECK_LEDGER = auto()
    """Answer `LedgerEnded` if the kernel has ended it."""
    WATCH_DEADLINE = auto()
    APPLY_ON_TERMINAL = auto()
    """Kill or freeze its sandbox, if it asked for that."""
    LOG_END = auto()
    """Log and notify its end, and answer END_LOGGED and CONCLUDED."""
    NOTIFY_END = auto()
    """The same for an end that is in the log already."""
    DISMANTLE = auto()
    """Free its sandbox, and answer DISMANTLED."""
    KEEP_TOTALS = auto()
    """Copy its last figures from the ledger to the record."""
    FORGET_SANDBOX = auto()
    """Take the sandbox of a failed start out of the record."""
    REMOVE_LEDGER = auto()


class CloseLedger(NamedTuple):
    """Close the ledger unless it is closed, and answer `LedgerEnded` with the end that it then has."""

    end: End


Effect = Action | CloseLedger
Outcome = tuple[Lifecycle, tuple[Effect, ...]]


def step(life: Lifecycle, stimulus: Stimulus) -> Outcome:
    match life.phase, stimulus:
        case _, Recovered() as found:
            return _recover(life, found)

        case Phase.NEW | Phase.PENDING, Signal.ATTACH:
            return life._replace(phase=Phase.STARTING, has_sandbox=True), ()
        case Phase.NEW, Signal.INHERIT:
            return life._replace(phase=Phase.STARTING, reauthorized=True, has_sandbox=True), _TAKE_OVER
        case Phase.NEW, Signal.AWAIT_CLAIM:
            return life._replace(phase=Phase.PENDING, reauthorized=True), ()
        case Phase.STARTING, Signal.STARTED:
            life = life._replace(phase=Phase.ACTIVE, start_logged=True)
            return _end(life, life.end) if life.end else (life, (Action.SAVE, Action.WATCH_DEADLINE))
        case Phase.STARTING, Signal.START_FAILED:
            return life._replace(phase=Phase.ABANDONING), (Action.DISMANTLE,)
        case Phase.ABANDONING, Signal.DISMANTLED | Signal.DISMANTLING_FAILED:
            return _abandon(life)

        case Phase.PENDING, EndRequested(end):
            return _end(life, end)
        case Phase.STARTING | Phase.ACTIVE, EndRequested(end):
            return life, (CloseLedger(end),)
        case Phase.ABANDONING, EndRequested(end):
            return life._replace(end=life.end or end), ()
        case Phase.STARTING, LedgerEnded(end):
            return life._replace(end=life.end or end), ()
        case Phase.ACTIVE, LedgerEnded(end):
            return _end(life, end)
        case _, Signal.END_LOGGED if life.end:
            return life._replace(end_logged=True), (Action.SAVE,)
        case Phase.ENDING, Signal.CONCLUDED:
            life = life._replace(phase=Phase.ENDED if life.has_sandbox else Phase.CLOSED)
            if not life.has_sandbox:
                return life, (Action.SAVE,)
            return _release(life) if life.release_wanted else (life, ())

        case Phase.STARTING | Phase.ACTIVE, ReleaseRequested(now):
            return life._replace(release_wanted=True), (CloseLedger(End("completed", None, now)),)
        case Phase.ENDING, ReleaseRequested():
            return life._replace(release_wanted=True), ()
        case Phase.ENDED, ReleaseRequested():
            return _release(life)
        case Phase.RELEASING, Signal.DISMANTLED:
            return _close(life)
        case Phase.RELEASING, Signal.DISMANTLING_FAILED:
            return life._replace(phase=Phase.ENDED, release_wanted=False), ()
        case Phase.ENDED, HandedOver(successor, with_sandbox=True) if not life.successor:
            return _close(life._replace(successor=successor))
        case _, HandedOver(successor, with_sandbox=False) if life.concluded and not life.successor:
            return life._replace(successor=successor), ()
        case Phase.CLOSED, Signal.SAVED if life.end_logged:
            # Until both the log and the record have the end, the ledger is the only proof of it.
            return life, (Action.REMOVE_LEDGER,)
    return life, ()


_TAKE_OVER = (Action.TAKE_OVER, Action.SYNC, Action.THAW)


def _end(life: Lifecycle, end: End, tell: Action = Action.LOG_END) -> Outcome:
    on_terminal = (Action.APPLY_ON_TERMINAL,) if life.has_sandbox else ()
    return life._replace(phase=Phase.ENDING, end=end), (*on_terminal, Action.SAVE, tell)


def _release(life: Lifecycle) -> Outcome:
    return life._replace(phase=Phase.RELEASING, release_wanted=True), (Action.DISMANTLE,)


def _close(life: Lifecycle) -> Outcome:
    return life._replace(phase=Phase.CLOSED, has_sandbox=False), (Action.KEEP_TOTALS, Action.SAVE)


def _abandon(life: Lifecycle) -> Outcome:
    """Nothing is left of a run that did not start, but a reauthorization can be claimed again."""
    if not life.reauthorized:
        return Lifecycle(), (Action.FORGET_SANDBOX, Action.REMOVE_LEDGER, Action.DISCARD)
    pending = Lifecycle(Phase.PENDING, reauthorized=True)
    life, effects = _end(pending, life.end) if life.end else (pending, (Action.SAVE,))
    return life, (Action.FORGET_SANDBOX, Action.REMOVE_LEDGER, *effects)


def _recover(life: Lifecycle, found: Recovered) -> Outcome:
    if life.phase is Phase.STARTING and found.start_logged:
        life = life._replace(phase=Phase.ACTIVE, start_logged=True)
    if life.phase is Phase.STARTING and (found.rebooted or not found.inherited):
        return step(life._replace(reauthorized=found.authorization_logged), Signal.START_FAILED)

    # After a reboot there is no sandbox left to enforce on, only its record.
    life = life._replace(release_wanted=life.has_sandbox and found.rebooted)
    sync = (Action.SYNC,) if life.keeps_sandbox and not found.narrowing_lost else ()
    if life.phase is Phase.ENDED:
        return _release(life) if life.release_wanted else (life, sync)
    if end := found.logged_end or life.end or found.reserved_end:
        life, effects = _end(life, end, Action.NOTIFY_END if found.logged_end else Action.LOG_END)
        return life, (*sync, *effects)

    if life.phase is Phase.STARTING:
        resume: tuple[Effect, ...] = _TAKE_OVER
    elif found.rebooted or not found.has_ledger or found.narrowing_lost:
        return life, (*sync, CloseLedger(End("revoked", "interrupted", found.now)))
    else:
        # The last daemon may have died in `reauthorize`, between logging the start and thawing.
        resume = (*sync, Action.CHECK_LEDGER, *((Action.THAW,) if found.inherited else ()))
    return life, (*resume, *((CloseLedger(End("revoked", "displaced", found.now)),) * found.displaced))
