"""The lifecycle, over generated sequences of operations, full disks, crashes and reboots.

`Node` keeps only what the lifecycle's effects are documented to leave behind: a record, lines of the log, a
ledger's end and whether a sandbox is hooked. It enforces nothing; tests/system does that on the kernel.
"""

import itertools
from dataclasses import dataclass, field
from random import Random

import pytest

from ebpf_egress.runs.lifecycle import (
    Action,
    CloseLedger,
    End,
    EndRequested,
    HandedOver,
    LedgerEnded,
    Lifecycle,
    Phase,
    Recovered,
    ReleaseRequested,
    Signal,
    step,
)
from ebpf_egress.runs.records import RunRecord

OPEN = "open"
EXHAUSTED, REVOKED = End("budget_exhausted", "bytes_out", 1), End("revoked", "operator", 1)


class Crash(Exception):
    pass


@dataclass(eq=False)
class TracedRun:
    id: str
    inherited: bool = False
    authorized: bool = False
    life: Lifecycle = field(default_factory=Lifecycle)  # This and `unsaved` are lost in a crash.
    unsaved: bool = False
    record: RunRecord | None = None
    ledger: End | str | None = None
    true_end: End | None = None  # how its ledger closed, unless a reboot has erased that
    rebooted: bool = False
    starts: int = 0
    ends: list = field(default_factory=list)


class Node:
    def __init__(self):
        self.runs, self.under_way, self.backlog = [], [], []
        self.hooked = self.frozen = self.disk_full = self.log_full = False
        self.writes_before_crash = None

    def write(self):
        """A crash can fall before anything that outlives the daemon."""
        if self.writes_before_crash == 0:
            self.writes_before_crash = None
            raise Crash
        if self.writes_before_crash:
            self.writes_before_crash -= 1

    def store(self, *changes):
        self.write()
        for run, life in changes:
            run.record, run.unsaved = RunRecord(run.id, "agent", "freeze", []).at(life), False

    def log(self, entry):
        if self.log_full or self.backlog:
            self.backlog.append(entry)
        else:
            self.write()
            entry()

    def apply(self, run, stimulus):
        self.carry_out(run, step(run.life, stimulus))

    def carry_out(self, run, outcome):
        run.life, effects = outcome
        for effect in effects:
            self.perform(run, effect)

    def open_ledger(self, run):
        if run.ledger is None:
            assert not run.starts, "a run that had started was given a fresh budget"
            self.write()
            run.ledger = OPEN

    def close_ledger(self, run, end):
        if run.ledger == OPEN:
            run.ledger = run.true_end = end

    def log_start(self, run):
        run.starts += 1

    def log_end(self, run):
        run.ends.append(run.life.end)
        self.apply(run, Signal.END_LOGGED)

    def perform(self, run, effect):
        match effect:
            case CloseLedger(end):
                self.write()
                self.close_ledger(run, end)
                self.apply(run, LedgerEnded(run.ledger or end))
            case Action.CHECK_LEDGER if isinstance(run.ledger, End):
                self.apply(run, LedgerEnded(run.ledger))
            case Action.SAVE if self.disk_full:
                run.unsaved = True
            case Action.SAVE:
                self.store((run, run.life))
                self.apply(run, Signal.SAVED)
            case Action.DISCARD:
                self.write()
                run.record = None
            case Action.TAKE_OVER:
                self.open_ledger(run)
                self.log(lambda: self.log_start(run))
                self.apply(run, Signal.STARTED)
            case Action.THAW if run.life.end is None:
                self.write()
                self.frozen = False
            case Action.APPLY_ON_TERMINAL:
                self.write()
                self.frozen = True
            case Action.LOG_END:
                self.under_way.append(lambda: self.conclude(run, lambda: self.log_end(run)))
            case Action.NOTIFY_END:
                self.under_way.append(lambda: self.conclude(run, lambda: self.apply(run, Signal.END_LOGGED)))
            case Action.DISMANTLE:
                self.under_way.append(lambda: self.dismantle(run))
            case Action.FORGET_SANDBOX:
                run.inherited, run.true_end = False, None
            case Action.REMOVE_LEDGER:
                self.write()
                run.ledger = None

    def conclude(self, run, entry):
        self.log(entry)
        self.apply(run, Signal.CONCLUDED)

    def dismantle(self, run):
        assert not (run.starts and run.ledger == OPEN), "an active run's sandbox lost its hooks"
        self.write()
        self.hooked = self.frozen = False
        self.apply(run, Signal.DISMANTLED)

    def start(self, run, works):
        outcome = step(run.life, Signal.ATTACH)
        self.store((run, outcome[0]))
        self.carry_out(run, outcome)
        self.open_ledger(run)

        def attach():
            self.write()
            self.hooked = True
            if works and not self.log_full:
                self.log(lambda: self.log_start(run))
                self.apply(run, Signal.STARTED)
            else:
                self.apply(run, Signal.START_FAILED)

        self.under_way.append(attach)

    def hand_over(self, old, new):
        leaving = step(old.life, HandedOver(new.id, new.inherited))
        arriving = step(new.life, Signal.INHERIT if new.inherited else Signal.AWAIT_CLAIM)
        self.store((new, arriving[0]), (old, leaving[0]))
        self.carry_out(new, arriving)
        self.carry_out(old, leaving)

    def free_disk(self):
        self.disk_full = self.log_full = False
        while self.backlog:
            self.write()
            self.backlog.pop(0)()
        for run in self.runs:
            if run.unsaved and run.life.phase is not Phase.NEW:
                self.perform(run, Action.SAVE)

    def restart(self, rebooted):
        self.under_way, self.backlog = [], []
        self.runs = [run for run in self.runs if run.record]
        for run in self.runs:
            run.life, run.unsaved = run.record.lifecycle(), False
            run.rebooted |= rebooted
            if rebooted or not run.record.open:
                run.ledger = None
            if rebooted and not run.ends and not run.life.end:
                run.true_end = None
        self.hooked |= any(run.life.has_sandbox for run in self.runs)  # A new daemon hooks each one anew.
        for run in [run for run in self.runs if run.record.open]:
            found = Recovered(
                now=2,
                rebooted=rebooted,
                has_ledger=run.ledger is not None,
                authorization_logged=run.authorized,
                start_logged=bool(run.starts),
                logged_end=run.ends[0] if run.ends and not run.life.end_logged else None,
                inherited=run.inherited,
            )
            self.apply(run, found)


class Operations:
    """Each public method is something that can happen to a node. It does nothing where it does not apply."""

    def __init__(self, seed):
        self.node, self.random, self.names = Node(), Random(seed), (f"r-{n}" for n in itertools.count())

    def _new_run(self, **facts):
        self.node.runs.append(TracedRun(next(self.names), **facts))
        return self.node.runs[-1]

    def start_or_claim(self):
        node = self.node
        if not node.log_full and not any(run.life.has_sandbox for run in node.runs):
            pending = [run for run in node.runs if run.life.phase is Phase.PENDING]
            node.start(pending[0] if pending else self._new_run(), works=self.random.random() < 0.7)

    def go_on(self):
        if under_way := self.node.under_way:
            under_way.pop(self.random.randrange(len(under_way)))()

    def exhaust(self):
        for run in self.node.runs[-1:]:
            self.node.close_ledger(run, EXHAUSTED)

    def notice(self):
        for run in self.node.runs:
            self.node.perform(run, Action.CHECK_LEDGER)

    def revoke_or_release(self):
        for run in self.node.runs[-1:]:
            self.node.apply(run, self.random.choice([EndRequested(REVOKED), ReleaseRequested(1)]))

    def reauthorize(self):
        for old in self.node.runs[-1:]:
            if old.life.concluded and not self.node.log_full:
                self.node.hand_over(old, self._new_run(inherited=old.life.keeps_sandbox, authorized=True))

    def fill_the_disk(self):
        self.node.disk_full = self.node.log_full = True

    def fill_the_logs_disk(self):
        self.node.log_full = True

    def free_the_disk(self):
        self.node.free_disk()

    def crash_soon(self):
        self.node.writes_before_crash = self.random.randrange(6)

    def restart(self):
        self.node.writes_before_crash = None
        self.node.restart(rebooted=self.random.random() < 0.2)


WEIGHTS = {
    Operations.start_or_claim: 4,
    Operations.go_on: 10,
    Operations.exhaust: 2,
    Operations.notice: 2,
    Operations.revoke_or_release: 3,
    Operations.reauthorize: 2,
    Operations.fill_the_disk: 0.5,
    Operations.fill_the_logs_disk: 0.5,
    Operations.free_the_disk: 1.5,
    Operations.crash_soon: 2,
    Operations.restart: 1,
}


def check_invariants(node):
    for run in node.runs:
        assert run.starts <= 1 and len(run.ends) <= 1, "a start or an end was logged twice"
        assert not run.ends or run.life.end == run.ends[0], "a logged end was taken back"
        assert not (run.ends and run.true_end) or run.ends == [run.true_end], "the log has another end"
        assert not (run.life.stated_end and run.ledger == OPEN), "a run that has ended can still send"
        assert not run.true_end or run.ends or run.ledger or run.rebooted, "an unlogged end lost its ledger"
        assert run.life.phase is not Phase.ACTIVE or (node.hooked and not node.frozen)
    assert sum(run.life.has_sandbox for run in node.runs) <= 1


def come_to_rest(node):
    """With room on the disk and no more crashes, every run is closed once and nothing is left of it."""
    node.writes_before_crash = None
    node.free_disk()
    for _ in range(4):
        for run in node.runs:
            node.apply(run, ReleaseRequested(3))
        while node.under_way:
            node.under_way.pop(0)()
    for run in node.runs:
        assert run.life.phase in (Phase.NEW, Phase.PENDING, Phase.CLOSED)
        assert len(run.ends) == (run.life.phase is Phase.CLOSED)
        assert run.ledger is None
        assert not (run.record and run.record.open)


def test_no_sequence_of_operations_and_crashes_breaks_an_invariant():
    phases = set()
    for seed in range(1500):
        operations, done = Operations(seed), []
        node = operations.node
        try:
            for operation in operations.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=60):
                done.append(operation.__name__)
                try:
                    operation(operations)
                except Crash:
                    done.append("CRASH")
                    node.restart(rebooted=False)
                check_invariants(node)
                phases.update(run.life.phase for run in node.runs)
            come_to_rest(node)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {' '.join(done)}")
            raise
    assert phases == set(Phase)


ACTIVE = Lifecycle(Phase.ACTIVE, has_sandbox=True, start_logged=True)


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        ({"rebooted": True}, "interrupted"),
        ({"has_ledger": False}, "interrupted"),
        ({"narrowing_lost": True}, "interrupted"),
        ({"displaced": True}, "displaced"),
    ],
)
def test_a_recovered_run_that_cannot_be_vouched_for_is_revoked(found, reason):
    _, effects = step(ACTIVE, Recovered(5, **found))
    assert effects[-1] == CloseLedger(End("revoked", reason, 5))


def test_an_end_that_was_kept_in_the_reserve_survives_a_reboot():
    life, _ = step(ACTIVE, Recovered(5, rebooted=True, has_ledger=False, reserved_end=EXHAUSTED))
    assert (life.phase, life.end) == (Phase.ENDING, EXHAUSTED)


def test_a_policy_wider_than_the_kernels_is_never_put_in_force():
    assert Action.SYNC in step(ACTIVE, Recovered(5))[1]
    assert Action.SYNC not in step(ACTIVE, Recovered(5, narrowing_lost=True))[1]


def test_a_sandbox_that_could_not_be_freed_can_be_released_again():
    ended = ACTIVE._replace(phase=Phase.ENDED, end=REVOKED, end_logged=True)
    releasing, _ = step(ended, ReleaseRequested(1))
    assert step(releasing, Signal.DISMANTLING_FAILED) == (ended, ())
