"""Keeps one budget for all the runs of a task.

While a task has an active run, its ledger is in the kernel, as an ancestor of theirs. After the last one the
ledger is closed, and what it counted goes into the task's record. A record that says that its ledger is in
the kernel, when the kernel has none, has lost count: that task is held.
"""

from collections.abc import Iterator, Mapping

import msgspec

from ebpf_egress.kernel.control import boot_ns
from ebpf_egress.kernel.ledger import Ledger, LedgerEntry
from ebpf_egress.kernel.shares import UNUSED, ShareUse
from ebpf_egress.kernel.tables import MapContents, Tables
from ebpf_egress.kernel.tallies import Tally, TallyKey
from ebpf_egress.model.dimensions import DIMENSIONS, END_REASONS, WINDOW
from ebpf_egress.model.status import TaskStatus, Usage
from ebpf_egress.model.tasks import ShareSpent, TaskContact, TaskSnapshot, TaskUse
from ebpf_egress.policy import family, stored
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.rules import Budget
from ebpf_egress.runs import accounts
from ebpf_egress.runs.clock import Clock, wall_time
from ebpf_egress.runs.grants import Grants
from ebpf_egress.runs.lifecycle import End
from ebpf_egress.runs.store import Store
from ebpf_egress.runs.task_records import TaskKey, TaskRecord

# A snapshot must fit in a Kubernetes object. A destination that it leaves out counts again.
CONTACTS_IN_A_SNAPSHOT = 2000


class Task:
    """It is the `Account` above the runs of one task."""

    def __init__(self, record: TaskRecord) -> None:
        self.record = record
        self.policy = Policy.from_stored(record.policy) if record.policy else Policy(record.key.agent)
        self.rule_numbers = {rule.id: place + 1 for place, rule in enumerate(self.policy.rules)}
        self.rules_entered: set[int] = set()
        self.names: Grants | None = None  # It has these only while its ledger is in the kernel.
        self.above: accounts.Account | None = None

    @classmethod
    def first(cls, key: TaskKey, policy: Policy) -> "Task":
        """Give a task whose limits are those of this run. It is stored when that run is."""
        limits = family.task_policy(policy).to_stored()
        return cls(TaskRecord(key, limits, limits.budget))

    def restarted(self, run: Policy, budget: Budget) -> "Task":
        """Give the task that follows this one, when a run with this policy is reauthorized for `budget`."""
        if self.record.policy is None:
            return Task.first(self.record.key, run.with_budget(budget))
        policy = self.policy.with_budget(family.with_changes(self.policy.budget, run.budget, budget))
        return Task(msgspec.structs.replace(self.record, policy=policy.to_stored(), **_FRESH))

    @property
    def number(self) -> int:
        return self.record.number

    @property
    def first_asked(self) -> Budget:
        asked = self.record.first_asked
        return Budget(**msgspec.structs.asdict(asked)) if asked else self.policy.budget

    def origin_of(self, rule_id: str) -> str | None:
        return None


_FRESH = {"number": 0, "in_kernel": False, "use": TaskUse(), "end": None}


class Tasks:
    def __init__(self, store: Store, ledger: Ledger, tables: Tables, clock: Clock) -> None:
        self.in_kernel: dict[TaskKey, Task] = {}
        self._store, self._ledger, self._tables, self._clock = store, ledger, tables, clock

    def find(self, key: TaskKey) -> Task | None:
        """Give the task as it stands now, if it has a budget."""
        if task := self.in_kernel.get(key):
            self.check(task)
            return task
        if (record := self._store.find_task(key)) is None:
            return None
        if not record.end and record.in_kernel:
            record.end = End("revoked", "interrupted", self._clock.now())
        return self._expired_if_due(Task(record))

    def taken_over(self, key: TaskKey, first: Policy, snapshot: str | None) -> Task:
        """Give a task as a cluster has kept it. With no snapshot, this run is its first."""
        if snapshot is None:
            task = Task.first(key, first)
            task.record.turn = 1
            return task
        kept = read_snapshot(snapshot)
        record = TaskRecord(key, kept.policy, kept.first_asked, use=kept.use, turn=kept.turn + 1)
        record.end = None if kept.state == "active" else End(kept.state, kept.reason, kept.at)
        return self._expired_if_due(Task(record))

    def snapshot(self, task: Task) -> str | None:
        record, use = task.record, self._whole_use(task)
        if record.policy is None:
            return None
        state, reason = (record.end.state, record.end.reason) if record.end else ("active", None)
        use = msgspec.structs.replace(use, contacts=use.contacts[:CONTACTS_IN_A_SNAPSHOT])
        kept = TaskSnapshot(
            record.turn,
            self._clock.now(),
            record.policy,
            record.first_asked,
            use,
            state,
            reason,
            self._store.drops(record.key),
        )
        return msgspec.json.encode(kept).decode()

    def recover(self, held: dict[int, MapContents], entered: Mapping[int, set[int]]) -> None:
        """Take over the ledgers that the last daemon left, and take their names out of `held`."""
        for record in self._store.tasks_in_kernel():
            if self._ledger.read(record.number):
                task = self.in_kernel[record.key] = Task(record)
                task.names = Grants(self._tables, task.number, held.pop(task.number, MapContents()))
                task.rules_entered = entered.get(task.number, set())

    def save(self, task: Task) -> None:
        """Store a task durably, in place of any earlier one with its key, or raise StoreFailure."""
        earlier = self.in_kernel.get(task.record.key)
        self._store.put_task(task.record)
        if earlier and earlier is not task:
            self._remove(earlier)

    def open(self, task: Task, names: Mapping[str, int]) -> None:
        """Put a task's ledger in the kernel, unless it is there. Its sandboxes have these names already."""
        record = task.record
        if self.in_kernel.get(record.key) is task:
            return
        if not record.number:
            self.save(task)
        self.in_kernel[record.key], task.names = task, Grants(self._tables, task.number, MapContents())
        before = record.use
        try:
            record.use = msgspec.structs.replace(before, started_at=before.started_at or self._clock.now())
            task.names.adopt(names)
            self._restore(task, task.names)
            record.in_kernel = (
                True  # A daemon that dies before this is stored leaves a ledger that nothing used.
            )
            self.save(task)
        except BaseException:
            record.use, record.in_kernel = before, False
            self._remove(task)
            raise

    def _restore(self, task: Task, names: Grants) -> None:
        use, now = task.record.use, self._clock.now()
        accounts.enter_classes(self._ledger, task, _uses(use.classes))
        rules = _uses(use.rules)
        for rule in task.policy.rules:
            accounts.enter_rule(self._ledger, task, rule, None, rules.get(rule.id, UNUSED))
        started_boot = boot_ns() - int(max(now - (use.started_at or now), 0) * 1e9)
        limits = accounts.own_limits(task, started_boot)
        self._ledger.restore(task.number, limits, use.used, list(self._tallies(task, names)))

    def check(self, task: Task) -> None:
        """Note it if the kernel has ended the task, or if its window is over."""
        if task.record.end is None:
            self._ledger.expire_if_due(task.number)
            entry = self._ledger.read(task.number)
            # A ledger is closed as completed only to be counted.
            if entry and entry.ended_at and entry.state != "completed":
                task.record.end = End(entry.state, END_REASONS.get(entry.reason), wall_time(entry.ended_at))

    def end(self, task: Task, end: End) -> None:
        """End a task and so its runs, unless it has ended."""
        self.check(task)
        task.record.end = task.record.end or end
        self._ledger.end(task.number, end.state)

    def close(self, task: Task) -> None:
        """Move a task's count from the kernel to its record. If that raises StoreFailure, call it again."""
        self._ledger.end(task.number, "completed")  # No debit that is still under way may follow the count.
        self.check(task)
        task.record.use, task.record.in_kernel = self._whole_use(task), False
        self._store.put_task(task.record)
        self._remove(task)

    def status(self, task: Task) -> TaskStatus:
        entry = self._ledger.read(task.number)
        use, end = self._use(task, entry) if entry else task.record.use, task.record.end
        until = end.at if end else self._clock.now()
        used = {**use.used, WINDOW.name: round(max(until - (use.started_at or until), 0), 3)}
        return TaskStatus(
            state=end.state if end else "active",
            reason=end.reason if end else None,
            budget={
                n: Usage(used=used.get(n, 0), limit=task.policy.budget.limit(d))
                for n, d in DIMENSIONS.items()
            },
            shares=accounts.share_usage(task.policy, _uses(use.classes), _uses(use.rules)),
        )

    def _expired_if_due(self, task: Task) -> Task:
        started, window = task.record.use.started_at, task.policy.budget.window
        if started is not None and window is not None and self._clock.now() >= started + window:
            task.record.end = task.record.end or End("expired", WINDOW.name, started + window)
        return task

    def _whole_use(self, task: Task) -> TaskUse:
        if not (task.names and (entry := self._ledger.read(task.number))):
            return task.record.use
        return msgspec.structs.replace(
            self._use(task, entry), contacts=tuple(self._contacts(task, task.names, entry))
        )

    def _use(self, task: Task, entry: LedgerEntry) -> TaskUse:
        classes, rules = (
            {name: ShareSpent(*use) for name, use in uses.items()}
            for uses in accounts.share_uses(task, self._ledger)
        )
        return TaskUse(task.record.use.started_at, dict(entry.used), (), classes, rules)

    def _contacts(self, task: Task, names: Grants, entry: LedgerEntry) -> Iterator[TaskContact]:
        for key, _, contacted in self._ledger.tallies(entry):
            if contacted and key.kind != "inbound":
                class_ = task.policy.budget.classes[key.protocol].name if key.kind == "class" else None
                yield TaskContact(names.name(key.name), key.address, key.port, class_)

    def _tallies(self, task: Task, names: Grants) -> Iterator[Tally]:
        places = {share.name: place for place, share in enumerate(task.policy.budget.classes)}
        for contact in dict.fromkeys(task.record.use.contacts):
            key = TallyKey(
                "destination", names.number(contact.host) if contact.host else 0, contact.ip, contact.port
            )
            if contact.class_ is None:
                yield Tally(key if contact.port else key._replace(kind="lookup"), 0, True)
            elif contact.class_ in places:
                yield Tally(key._replace(kind="class", protocol=places[contact.class_]), 0, True)

    def _remove(self, task: Task) -> None:
        del self.in_kernel[task.record.key]
        self._ledger.remove(task.number, task.rules_entered, len(task.policy.budget.classes))
        if task.names:
            task.names.clear()
        task.names, task.rules_entered = None, set()


def _uses(spent: Mapping[str, ShareSpent]) -> dict[str, ShareUse]:
    return {name: ShareUse(*msgspec.structs.astuple(share)) for name, share in spent.items()}


def read_snapshot(text: str) -> TaskSnapshot:
    try:
        return msgspec.json.decode(text, type=TaskSnapshot)
    except msgspec.DecodeError as error:
        raise stored.unreadable(error) from None
