"""The node's runs by id and number: in memory while they are open, and otherwise in the store."""

import weakref
from collections.abc import Callable

from ebpf_egress.errors import UnknownRun
from ebpf_egress.runs.lifecycle import Lifecycle, Phase
from ebpf_egress.runs.loader import RunLoader
from ebpf_egress.runs.reserve import EndReserve
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.store import Store, StoredRun, StoreFailure


class RunTable:
    def __init__(
        self,
        store: Store,
        loader: RunLoader,
        reserve: EndReserve,
        log_seq: Callable[[], int],
        on_damage: Callable[[Run], None],
    ) -> None:
        """`log_seq` gives the number of the log's last record.

        `on_damage` is given each run that is found damaged, apart from those of `load_open`.
        """
        self.open: dict[int, Run] = {}  # those with a sandbox, or with an end to log or a record to save
        self.problem: str | None = None  # why a record could not be saved
        self._store, self._loader, self._reserve = store, loader, reserve
        self._log_seq, self._on_damage = log_seq, on_damage
        # Everybody who works on one run, or waits for it, has the same object.
        self._loaded: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()

    def get(self, run_id: str) -> Run | None:
        if run := self._loaded.get(run_id):
            return run
        record = self._store.find(run_id)
        return self._load(record) if record else None

    def find(self, run_id: str) -> Run:
        if run := self.get(run_id):
            run.read_policy()
            return self._checked(run)
        raise UnknownRun.named(run_id)

    def follow(self, run_id: str) -> Run:
        """Find the run that is, or was last, in the same sandbox."""
        run = self.find(run_id)
        while run.life.successor and run_id in (after := self.find(run.life.successor)).record.aliases:
            run = after
        return run

    def holding_task(self, agent: str, task: str) -> list[Run]:
        return [self._load(record) for record in self._store.holding_task(agent, task)]

    def unsaved(self) -> list[Run]:
        return [run for run in self.open.values() if run.unsaved]

    def latest_ids(self) -> list[str]:
        return self._store.latest_ids()

    def load_open(self) -> list[Run]:
        """Read the runs that the last daemon left open."""
        for stored in self._store.open_runs():
            run = self._loaded[stored.id] = self.open[stored.number] = self._loader.load(stored)
            run.read_policy()
        return list(self.open.values())

    def commit(self, run: Run, life: Lifecycle, parent: tuple[Run, Lifecycle] | None = None) -> None:
        """Store the lifecycle that a run is about to have, and its parent's in the same transaction.

        This is for changes that must not go ahead unrecorded, so it raises StoreFailure.
        """
        run.record.log_seq = self._log_seq()
        if run.life.phase is Phase.NEW:
            stored_parent = parent and parent[0].record.at(parent[1])
            run.record.number = self._store.add(run.record.at(life), run.policy, stored_parent)
        else:
            self._store.save(run.record.at(life))
        self._loaded[run.id] = run
        if life.has_sandbox:
            self.open[run.number] = run

    def save(self, run: Run) -> bool:
        """Give False if that fails. What has happened stands, so the run stays open to be saved later."""
        run.record.log_seq = self._log_seq()
        try:
            self._store.save(run.record.at(run.life), run.policy if run.policy_unsaved else None)
        except StoreFailure as failure:
            run.unsaved, self.problem = True, str(failure)
            self._reserve.note(run)
        else:
            run.unsaved = run.policy_unsaved = False
            self._reserve.forget(run)
            if self.problem and not self.unsaved():
                self.problem = None
        self._keep_if_open(run)
        return not run.unsaved

    def discard(self, run: Run) -> None:
        self.open.pop(run.number, None)
        self._loaded.pop(run.id, None)
        self._store.remove(run.record)

    def _load(self, stored: StoredRun) -> Run:
        run = self._loaded.get(stored.id)
        if run is None:
            run = self._loaded[stored.id] = self._loader.load(stored)
            if run.life.phase is Phase.PENDING:
                run.read_policy()  # It must not be claimed before we know that this is whole.
        return self._checked(run)

    def _checked(self, run: Run) -> Run:
        if run.damage:
            self._on_damage(run)
        return run

    def _keep_if_open(self, run: Run) -> None:
        life = run.life
        if run.unsaved or not (
            life.phase is Phase.PENDING or (life.phase is Phase.CLOSED and life.end_logged)
        ):
            self.open[run.number] = run
        else:
            self.open.pop(run.number, None)
