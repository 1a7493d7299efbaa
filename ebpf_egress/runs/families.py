"""Knows which runs draw on one budget: a run and its descendants, and the runs of one task."""

import contextlib
from collections.abc import Iterator

from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.kernel.ledger import Ledger
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.status import TaskStatus
from ebpf_egress.model.tasks import ClusterTask
from ebpf_egress.policy import family
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.limits import or_infinity, spell_limit
from ebpf_egress.policy.rules import Budget
from ebpf_egress.runs import accounts
from ebpf_egress.runs.attach_points import LaunchedCgroup, NoSandbox
from ebpf_egress.runs.lifecycle import SUPERSEDED, End, Phase
from ebpf_egress.runs.records import StoredApproval
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.run_log import Approval
from ebpf_egress.runs.store import Store, StoreFailure
from ebpf_egress.runs.table import RunTable
from ebpf_egress.runs.task_records import TaskKey
from ebpf_egress.runs.tasks import Task, Tasks, read_snapshot

MOST_LEVELS = 8
LISTED = 100
SHUTDOWN = "shutdown"


def task_key(run: Run) -> TaskKey:
    return TaskKey(run.record.agent, run.identity or "", run.record.task or "")


def top_of(run: Run) -> Run:
    """Give the run's furthest ancestor, which may be itself."""
    while isinstance(run.above, Run):
        run = run.above
    return run


def is_orphan(run: Run) -> bool:
    """Say whether a run's parent or task is over or gone, as when a daemon finds its record damaged."""
    if run.above is None:
        return bool(run.record.within or run.record.task_ledger)
    return isinstance(run.above, Run) and not run.above.active


class Families:
    def __init__(self, runs: RunTable, store: Store, tasks: Tasks, ledger: Ledger) -> None:
        self.tasks = tasks
        self._runs, self._store, self._ledger = runs, store, ledger

    # These say who belongs to whom.

    def current(self, run_id: str) -> Run:
        """Find a run, or the last one that it was reauthorized as."""
        run = self._runs.find(run_id)
        while run.life.successor and (successor := self._runs.get(run.life.successor)):
            run = successor
        return run

    def below(self, account: accounts.Account) -> list[Run]:
        """Give the active runs that draw directly on a run or a task."""
        return [r for r in self._runs.open.values() if r.above is account and r.active and r.life.has_sandbox]

    def tops(self, run: Run) -> list[Run]:
        """Give the active runs whose descendants make up a run's whole family and task."""
        top = top_of(run)
        if not top.record.task:
            return [top] * top.active
        runs = (other for other in self._runs.open.values() if other.active and not other.record.within)
        return [other for other in runs if other.life.has_sandbox and task_key(other) == task_key(top)]

    def latest_descendants(self, run: Run) -> list[Run]:
        """Give the active descendants of a run and the latest of the others, each after its parent."""
        found = [run]
        for parent in found:
            latest = filter(None, map(self._runs.get, parent.record.children)) if len(found) < LISTED else ()
            children = {child.number: child for child in (*latest, *self.below(parent))}
            found += (
                children[number] for number in sorted(children) if children[number].record.within == parent.id
            )
        return found[1:]

    def waiting_for(self, new: Run) -> list[Run]:
        """Give the runs that ended with the run or the task that `new` reauthorizes, and could carry on."""
        restarts = new.record.authorized_by and new.record.authorized_by.restarts_task
        task = new.above if restarts and isinstance(new.above, Task) else None
        named = map(self._runs.get, (*new.record.cut_short, *(task.record.cut_short if task else ())))
        found = []
        for run in dict.fromkeys((*self._runs.open.values(), *filter(None, named))):
            record = run.record
            if not could_carry_on(run):
                continue
            if record.ended_by and record.within and new.life.phase is Phase.ACTIVE:
                found += [run] * (self.parent_of(run) is new)
            elif record.ended_with_task and task and record.task_ledger != task.number:
                found += [run] * (task_key(run) == task.record.key)
        return found

    def parent_of(self, run: Run) -> Run | None:
        """Give the run that its parent now is, unless that has been forgotten."""
        within = run.record.within
        return self.current(within) if within and self._runs.get(within) else None

    def task_status(self, run: Run) -> TaskStatus | None:
        top = top_of(run)
        task = self.tasks.find(task_key(top)) if top.record.task_ledger else None
        return self.tasks.status(task) if task and task.number == top.record.task_ledger else None

    # These put a run that is about to start, or to be stored as pending, under its parent or task.

    def parent_for(self, run_id: str) -> Run:
        """Find the run that `--within` names, and refuse if it can have no child now."""
        parent = self.current(run_id)
        entry = self._ledger.read(parent.number)
        if parent.life.phase is not Phase.ACTIVE or not entry or entry.state != "active":
            raise EgressError(_why_no_child(parent, entry.state if entry else parent.life.state))
        if sum(isinstance(above, Run) for above in accounts.ancestors(parent)) >= MOST_LEVELS:
            raise EgressError(f"run {parent.id} is {MOST_LEVELS} levels deep, which is the limit")
        return parent

    def admit(self, run: Run, cluster: ClusterTask | None, before: Budget | None) -> None:
        """Link a run that is new or claimed, or refuse it.

        With `before`, the run is a reauthorization that was made elsewhere, and would have had that budget.
        """
        if cluster and cluster.snapshot:
            self._store.add_drops(task_key(run), read_snapshot(cluster.snapshot).drops)
        self._apply_drops(run)
        record, policy = run.record, run.policy
        if record.within:
            parent = self.parent_for(record.within)
            _check_pod(run, parent)
            record.own_limits += family.differing(policy.budget, before or policy.budget)
            self._place_child(run, parent)
            return
        if not record.task:
            if policy.budget.per == "task":
                raise InvalidInput("this budget is per task, so the run needs --task KEY, or --within RUN")
            return
        key = task_key(run)
        task = self.tasks.find(key)
        if cluster and not cluster.continues and key not in self.tasks.in_kernel:
            task = self.tasks.taken_over(key, policy, cluster.snapshot)
            task = task.restarted(policy.with_budget(before), policy.budget) if before else task
        elif cluster and not task:
            raise EgressError(f'this node has lost the count of task "{record.task}"; try again')
        elif task and key not in self.tasks.in_kernel and not self._store.latest_of_task(key):
            task = None  # Its only run failed to start, or the last one is past retention.
        if task and task.record.end:
            raise EgressError(self._held(task, task.record.end))
        if task or policy.budget.per == "task":
            task = task or Task.first(key, policy)
            if run.life.phase is Phase.NEW:
                record.own_limits = family.differing(policy.budget, task.first_asked)
            self._place_in_task(run, task)

    def succeed(self, old: Run, new: Run, approval: Approval) -> None:
        """Link the reauthorization of `old`, or refuse it. A task that has ended starts again with it."""
        self._apply_drops(new)
        record, asked, restarts = new.record, new.policy.budget, False
        record.within, record.origins = old.record.within, old.record.origins
        record.inherited_rules, record.cut_short = old.record.inherited_rules, list(old.record.cut_short)
        record.own_limits = [*old.record.own_limits, *family.differing(asked, old.policy.budget)]
        if record.within:
            parent = self.parent_for(record.within)
            _refuse_more(asked, old.policy.budget, parent.policy.budget, f"its parent {parent.id}")
            self._place_child(new, parent)
        elif old.record.task_ledger:
            task = self.tasks.find(key := task_key(old))
            if task is None or task.record.end:
                task, restarts = (
                    task.restarted(old.policy, asked) if task else Task.first(key, new.policy),
                    True,
                )
            whose = f'its task "{record.task}", which is active; `revoke` a run of it to start it again'
            _refuse_more(asked, old.policy.budget, task.policy.budget, whose)
            self._place_in_task(new, task)
        record.authorized_by = StoredApproval(approval.by, approval.ticket, *approval.operator, restarts)

    def check_superseding(self, old: Run, asked: Budget) -> None:
        """Refuse limits that `succeed` would refuse, while the run that they are for is still active."""
        if isinstance(parent := old.above, Run):
            _refuse_more(asked, old.policy.budget, parent.policy.budget, f"its parent {parent.id}")

    def carried_on(self, run: Run) -> None:
        """Note that nothing waits for this run any longer."""
        if (given := run.record.authorized_by) and given.restarts_task and isinstance(run.above, Task):
            run.above.record.cut_short = []
        if run.life.phase is not Phase.PENDING:
            run.record.authorized_by, run.record.cut_short, run.unsaved = None, [], True

    def commit(self, run: Run, starting: bool) -> None:
        """Store a linked run's task, and open its ledger if the run starts now.

        The run is stored after this.
        """
        if isinstance(task := run.above, Task):
            if starting:
                self.tasks.open(task, self._names_in_use(run) if not task.names else {})
            elif not task.number:
                self.tasks.save(task)
            run.record.task_ledger = task.number
        elif isinstance(parent := run.above, Run) and starting:
            parent.record.children, parent.unsaved = [*parent.record.children[1 - LISTED :], run.id], True

    def share_names(self, run: Run) -> None:
        """Have a run's sandbox number its names as its family does, since ledgers count by those numbers."""
        assert run.names
        run.names.source = run.above.names if run.above else None
        if run.names.source:
            for name in run.names.numbers:
                run.names.source.number(name)
        elif run.record.parent and not run.record.aliases:
            run.names.adopt(self._names_in_use(run))

    def recover(self, runs: list[Run]) -> None:
        by_number = {task.number: task for task in self.tasks.in_kernel.values()}
        for run in runs:
            within = run.record.within
            run.above = self._runs.get(within) if within else by_number.get(run.record.task_ledger)

    # These act on ends.

    def inherited_end(self, run: Run, end: End) -> End:
        """Note it if a run's ledger was closed by an end above it, and give the end that the run then has."""
        if not run.above or self._ledger.ended_by(run.number) is None:
            return end
        return self.end_from_above(run, end)

    def end_from_above(self, run: Run, end: End) -> End:
        if isinstance(above := run.above, Run):
            run.record.ended_by = above.record.ended_by or above.id
            theirs, cause = above.life.end, "ancestor-ended"
        else:
            run.record.ended_with_task = True
            theirs, cause = above.record.end if isinstance(above, Task) else None, "task-ended"
        if theirs and theirs.reason == SUPERSEDED:
            return end._replace(reason=SUPERSEDED)
        return end if end.state in ("budget_exhausted", "expired") else end._replace(reason=cause)

    def end_task_with(self, run: Run, end: End) -> Task | None:
        """End a run's task if this end of the run calls for that, and give the task if so."""
        record = run.record
        revoked = end.state == "revoked" and end.reason != SHUTDOWN
        if not record.task_ledger or record.ended_with_task or not (revoked or end.reason == SUPERSEDED):
            return None
        task = self.tasks.find(task_key(run))
        if not task or task.number != record.task_ledger:
            return None
        self.tasks.end(task, end)
        with contextlib.suppress(
            StoreFailure
        ):  # Its ledger has the end too, and the run's record is retried.
            self.tasks.save(task)
        return task

    def keep_snapshot(self, run: Run) -> None:
        """Keep with a run that has ended what its task has used, if the task's next run may be on another
        node.
        """
        if run.record.task_ledger and not run.record.task_snapshot:
            with contextlib.suppress(EgressError):  # Without a snapshot, the cluster holds the task.
                task = self.tasks.find(task_key(run))
                run.record.task_snapshot = self.tasks.snapshot(task) if task and task.record.turn else None

    def close_idle_tasks(self) -> None:
        for task in list(self.tasks.in_kernel.values()):
            if not self.below(task):
                with contextlib.suppress(StoreFailure):  # It is tried again twice a second.
                    self.tasks.close(task)

    def remember_drops(self, run: Run, drops: list[str]) -> None:
        """Have every later run of a run's task start without these, or raise StoreFailure."""
        if (top := top_of(run)).record.task:
            self._store.add_drops(task_key(top), drops)

    def _apply_drops(self, run: Run) -> None:
        """Take from a run what a `then_drop` has taken from its task."""
        if run.record.task and (drops := run.policy.known_drops(self._store.drops(task_key(run)))):
            run.set_policy(run.policy.narrowed(drops))

    def _place_child(self, run: Run, parent: Run) -> None:
        run.record.within, run.record.observe = parent.id, parent.record.observe
        _place(run, parent, run.policy, family.missed_drops(parent.policy, run.policy, run.origin_of))

    def _place_in_task(self, run: Run, task: Task) -> None:
        policy = family.within_task(run.policy, task.policy)
        _place(run, task, policy, [])
        run.record.inherited_rules = len(run.record.rule_ids)

    def _names_in_use(self, run: Run) -> dict[str, int]:
        """Give the names of the sandboxes that may yet carry on under this run or its task."""
        key = task_key(run) if isinstance(run.above, Task) else None
        names: dict[str, int] = {}
        for other in list(self._runs.open.values()):
            if other.names and other is not run and (other.record.within or other.record.task_ledger):
                *_, top = other, *self._ancestry(other)
                if top is run or (top.record.task_ledger and task_key(top) == key):
                    names |= other.names.numbers
        return names

    def _ancestry(self, run: Run) -> Iterator[Run]:
        for _ in range(MOST_LEVELS):
            if (parent := self.parent_of(run)) is None:
                return
            yield (run := parent)

    def _held(self, task: Task, end: End) -> str:
        latest = self._store.latest_of_task(task.record.key)
        cause = {
            "budget_exhausted": "exhausted its budget",
            "expired": "is past its window",
        }.get(end.state, "lost its count in a reboot" if end.reason == "interrupted" else "was revoked")
        remedy = f"ebpf-egress reauthorize {latest} --by WHO --ticket TICKET"
        return f'task "{task.record.key.task}" {cause}, and only a person can start it again: {remedy}'


def _place(run: Run, above: accounts.Account, policy: Policy, drops: list[str]) -> None:
    budget = family.following(policy.budget, run.record.own_limits, above.policy.budget)
    policy = (policy if budget == policy.budget else policy.with_budget(budget)).narrowed(drops)
    if policy is not run.policy:
        run.set_policy(policy)
    run.above, run.record.own_limits = above, family.differing(budget, above.policy.budget)


def could_carry_on(run: Run) -> bool:
    """Say whether a run has ended, and a reauthorization of it would be active at once."""
    if run.active or run.life.successor:
        return False
    point = run.record.attach_point
    killed = isinstance(point, LaunchedCgroup) and run.record.on_terminal == "kill" and not run.superseded
    return isinstance(point, NoSandbox) or (run.life.keeps_sandbox and not killed)


def _check_pod(run: Run, parent: Run) -> None:
    """Whoever may start a pod in one namespace must not get the reach of a run outside it."""
    own, theirs = run.record.labels or {}, parent.record.labels or {}
    if "pod_uid" in own and ("pod_uid" not in theirs or own.get("namespace") != theirs.get("namespace")):
        raise InvalidInput(f"run {parent.id} is not that of a pod in the namespace {own.get('namespace')}")


def _why_no_child(parent: Run, state: str) -> str:
    if state == "active":
        return f"run {parent.id} has not started, so nothing can run within it yet"
    remedy = f"ebpf-egress reauthorize {parent.record.ended_by or parent.id} --by WHO --ticket TICKET"
    return f"run {parent.id} is {state}, so nothing can run within it; to go on: {remedy}"


def _refuse_more(asked: Budget, before: Budget, most: Budget, whose: str) -> None:
    for name, dimension in DIMENSIONS.items():
        limit, ceiling = asked.limit(dimension), most.limit(dimension)
        if limit != before.limit(dimension) and or_infinity(limit) > or_infinity(ceiling):
            wanted, allowed = spell_limit(dimension, limit), spell_limit(dimension, ceiling)
            raise InvalidInput(f"{name}: {wanted} is more than the {allowed} of {whose}")
