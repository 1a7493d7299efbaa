"""Remembers the attached sandboxes that have gone, and raises an alert if one comes back unenforced.

Hooks go with their cgroup or link, so a unit, container or guest that is restarted has none.
"""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from ebpf_egress.audit.journal import Journal
from ebpf_egress.kernel import activity, mounts
from ebpf_egress.kernel.activity import Activity
from ebpf_egress.kernel.cgroup_monitor import CgroupMonitor
from ebpf_egress.kernel.links.monitor import LinkMonitor
from ebpf_egress.model.events import Alert
from ebpf_egress.model.status import INVOCATION_LABEL
from ebpf_egress.runs.attach_points import (
    AttachedCgroup,
    AttachedContainer,
    AttachedInterface,
    AttachPoint,
    hooked_cgroup,
    hooked_links,
)
from ebpf_egress.runs.clock import Clock
from ebpf_egress.runs.enforcer import Enforcer
from ebpf_egress.runs.records import RunRecord
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.store import Store, StoreFailure

ALERT_KIND = "sandbox-not-enforced"
MOST_DEPARTURES = 1024
WATCH_SECONDS = 24 * 3600
LINGER_SECONDS = 120  # An autostarted daemon stays up for this long after a departure.
STARTING_SECONDS = 30  # A process chooses its own command line, so one that looks like runc gets no longer.
FACT = "departures"

logger = logging.getLogger(__name__)


class SandboxName(NamedTuple):
    """This is the name under which a sandbox would come back."""

    kind: Literal["cgroup", "interface"]
    name: str

    def is_within(self, point: AttachPoint) -> bool:
        """Only names are compared, so the sandbox at `point` may be an earlier one."""
        if self.kind == "interface":
            return any(link.name == self.name for link in hooked_links(point))
        cgroup = hooked_cgroup(point)
        return bool(cgroup and cgroup.holds(self.name))


class Departure(msgspec.Struct):
    place: SandboxName
    sandbox: int
    run_id: str
    agent: str
    identity: str | None
    at: float


def watched_place(record: RunRecord) -> SandboxName | None:
    """Give None for `run`, the OCI hook, the systemd drop-in and Kubernetes, which enforce on each start."""
    labels = record.labels or {}
    match record.attach_point:
        case AttachedCgroup(cgroup=cgroup) if cgroup and INVOCATION_LABEL not in labels:
            return SandboxName("cgroup", cgroup.path)
        case AttachedContainer(cgroup=cgroup) if cgroup and "engine" in labels:  # The hook knows no engine.
            return SandboxName("cgroup", cgroup.path)
        case AttachedInterface(links=[link]) if not record.reauthorize_command:  # Only a pod has its own.
            return SandboxName("interface", link.name)
    return None


class Departures:
    """Each departure raises at most one alert. It looks only when the kernel has announced a change."""

    def __init__(self, store: Store, journal: Journal, enforcer: Enforcer, clock: Clock) -> None:
        self._store, self._journal, self._enforcer, self._clock = store, journal, enforcer, clock
        self._cgroups, self._links = CgroupMonitor(mounts.cgroup_root()), LinkMonitor()
        self._gone = {departure.place: departure for departure in _stored(store)}  # The oldest is first.
        self._made: set[str] = set()  # These cgroups were made again, and may have run something.
        self._present: dict[
            SandboxName, float | None
        ] = {}  # Each is back, and since when it has been starting.
        self._added: weakref.WeakSet[Run] = weakref.WeakSet()  # A release that fails is tried again.
        self._changed, self._unsaved = True, False

    @property
    def recent(self) -> bool:
        latest = next(reversed(self._gone.values()), None)
        return latest is not None and self._clock.now() - latest.at < LINGER_SECONDS

    def add(self, runs: Iterable[Run]) -> None:
        """Call this before the runs are released, so that a crash in between loses nothing."""
        for run in runs:
            point, place = run.record.attach_point, watched_place(run.record)
            if point and place and run not in self._added:
                self._added.add(run)
                self._gone.pop(place, None)
                self._gone[place] = Departure(
                    place, point.number, run.id, run.policy.agent, run.policy.identity, self._clock.now()
                )
                self._changed = self._unsaved = True
        self._drop(itertools.islice(self._gone, max(len(self._gone) - MOST_DEPARTURES, 0)))

    def attached(self, run: Run) -> None:
        """What has come back within this run's sandbox is now enforced on."""
        point, place = run.record.attach_point, watched_place(run.record)
        assert point
        self._drain_cgroups()
        self._drop(gone for gone in self._gone if gone.is_within(point))
        if place and place.kind == "cgroup":
            self._made.discard(place.name)
            self._cgroups.watch(place.name)

    def detached(self, run: Run) -> None:
        if point := run.record.attach_point:
            self._drop(place for place, gone in self._gone.items() if gone.sandbox == point.number)

    def clear(self) -> None:
        self._drop(self._gone)

    def look(self) -> None:
        now = self._clock.now()
        self._drain_cgroups()
        links_changed = self._links.drain() != set()
        places = list(self._present)
        if self._changed or not self._cgroups.complete:
            watched = [*self._gone, *(watched_place(s.run.record) for s in self._enforcer.sandboxes)]
            paths = {place.name for place in watched if place and place.kind == "cgroup"}
            self._cgroups.watch_only(paths)
            self._made &= paths
            places, self._changed = list(self._gone), False
        elif links_changed:
            places += [place for place in self._gone if place.kind == "interface" and place not in places]
        finished = []
        for place in places:
            try:
                if self._is_back(place, now) and not self._is_enforced(place):
                    self._alert(self._gone[place])
                    finished.append(place)
            except OSError as error:
                logger.warning("cannot look at the %s %s: %s", *place, error.strerror)
                self._present.setdefault(place, None)
        expired = itertools.takewhile(lambda place: now - self._gone[place].at > WATCH_SECONDS, self._gone)
        self._drop({*finished, *expired})

    def _drain_cgroups(self) -> None:
        if made := self._cgroups.drain():
            self._made |= made
            self._changed = True

    def _is_back(self, place: SandboxName, now: float) -> bool:
        starting_since = self._present.pop(place, None)
        match (activity.of_cgroup if place.kind == "cgroup" else activity.of_link)(place.name):
            case Activity.ABSENT:
                return place.name in self._made  # It has come and gone between two looks.
            case Activity.IDLE:
                self._made.discard(place.name)
                self._present[place] = None
                return False
            case Activity.STARTING:
                self._made.add(place.name)
                since = self._present[place] = starting_since or now
                return now - since > STARTING_SECONDS
            case Activity.RUNNING:
                self._present[place] = None
                return True

    def _is_enforced(self, place: SandboxName) -> bool:
        """An `attach` may be under way."""
        return any(place.is_within(s.point) for s in self._enforcer.sandboxes if s.run.life.keeps_sandbox)

    def _alert(self, gone: Departure) -> None:
        kind, name = gone.place
        message = (
            f"the {kind} {name} has come back with no run attached, so nothing was enforced on it; "
            "`attach` it again, or use the systemd drop-in or the OCI hook to enforce on each start"
        )
        self._journal.emit(
            Alert(
                kind=ALERT_KIND, message=message, run_id=gone.run_id, agent=gone.agent, identity=gone.identity
            )
        )

    def _drop(self, places: Iterable[SandboxName]) -> None:
        """Forget these departures, and store the rest if they have changed or the last write failed."""
        for place in list(places):
            del self._gone[place]
            self._present.pop(place, None)
            self._changed = self._unsaved = True
        if self._unsaved:
            with contextlib.suppress(StoreFailure):
                self._store.set_fact(FACT, msgspec.json.encode(list(self._gone.values())).decode())
                self._unsaved = False


def _stored(store: Store) -> list[Departure]:
    try:
        return msgspec.json.decode(str(store.fact(FACT) or "[]"), type=list[Departure])
    except (StoreFailure, msgspec.DecodeError) as error:
        logger.warning("cannot read which sandboxes had gone, so their return raises no alert: %s", error)
        return []
