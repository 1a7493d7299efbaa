"""Finding, or making, the place that a run is enforced on."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any, Self

from ebpf_egress.errors import CannotEnforce, EgressError, InvalidInput
from ebpf_egress.kernel import mounts, namespaces
from ebpf_egress.kernel.cgroups import Cgroup
from ebpf_egress.kernel.links import devices
from ebpf_egress.runs import processes
from ebpf_egress.runs.records import Site
from ebpf_egress.runs.registry import Registry
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.starting import RunRequest


def _default_parent() -> str:
    return os.path.join(mounts.cgroup_root(), "ebpf-egress")


def remove_default_parent(configured: str | None) -> None:
    if configured is None:
        with contextlib.suppress(OSError):  # another node's runs may be in it
            os.rmdir(_default_parent())


@contextlib.contextmanager
def new_cgroup(parent: str | None, owner: int) -> Iterator[Site]:
    """A cgroup for the `run` command with pid `owner`. It is removed again if the run does not start."""
    parent = parent or _default_parent()
    there = parent
    while not os.path.exists(there):
        there = os.path.dirname(there)
    if not os.path.exists(f"{there}/cgroup.controllers"):
        raise CannotEnforce(
            f"cgroup_parent {parent} is not in cgroup2; choose one under {mounts.cgroup_root()}"
        )
    path = os.path.join(parent, f"run-{secrets.token_hex(8)}")
    try:
        os.makedirs(path)
    except OSError as error:
        raise CannotEnforce(
            f"cannot make a cgroup in {parent}: {error.strerror}; set cgroup_parent"
        ) from None
    cgroup = Cgroup(path)
    try:
        yield Site(
            "run", cgroup=[os.path.realpath(path), cgroup.id], owner=processes.identify(owner) or [0, 0]
        )
    except BaseException:
        cgroup.remove()
        raise


class Found:
    """A site, with a descriptor for its network namespace that is closed unless it is taken."""

    def __init__(self, site: Site, namespace: int | None) -> None:
        self.site, self._namespace = site, namespace
        site.namespace = None if namespace is None else os.fstat(namespace).st_ino

    def take_namespace(self) -> int | None:
        namespace, self._namespace = self._namespace, None
        return namespace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._namespace is not None:
            os.close(self._namespace)


async def existing(cgroup: str | None, interface: str | None, pid: int | None, killable: str | None) -> Found:
    """A cgroup, an interface, or the cgroup and interfaces of the container that holds `pid`."""
    if bool(interface) == bool(cgroup or pid):
        raise InvalidInput("name one sandbox: --cgroup PATH, --interface NAME or --container ID")
    if interface:
        link = await asyncio.to_thread(devices.find, interface)
        return Found(
            Site("interface", links=[list(link)], processes=_place(killable) if killable else None), None
        )

    try:
        place = _place(cgroup or Cgroup.path_of(pid or 0, mounts.cgroup_root()))
        member = pid or next(iter(Cgroup(*place).pids()), None)
        namespace = namespaces.open_of(member) if member else None
    except (FileNotFoundError, ProcessLookupError):
        raise CannotEnforce("the sandbox's process exited while it was being attached; try again") from None
    found = Found(Site("container" if pid else "cgroup", cgroup=place), namespace)
    if pid and namespace is not None:
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(found)
            found.site.links = [list(link) for link in await asyncio.to_thread(devices.peers_of, namespace)]
            on_failure.pop_all()
    return found


def _place(path: str) -> list[Any]:
    cgroup = Cgroup.existing(path)
    if cgroup.holds(Cgroup.path_of(os.getpid(), mounts.cgroup_root())):
        raise CannotEnforce(f"{cgroup.path} holds the daemon itself; name the sandbox's own cgroup")
    return [cgroup.path, cgroup.id]


def same_attach(registry: Registry, site: Site, order: RunRequest) -> Run | None:
    """The run that this very `attach` has already made. Any other on the same sandbox is a refusal."""
    for sandbox in registry.sandboxes:
        run, other = sandbox.run, sandbox.site
        if not _overlap(site, other):
            continue
        same_place = (site.cgroup, site.links) == (other.cgroup, other.links)
        if (
            same_place
            and run.record.request == order.request
            and order.id in (None, run.id, *run.record.aliases)
        ):
            return run
        remedy = "`finish` and `detach` it" if run.active else "`reauthorize` or `detach` it"
        raise EgressError(
            f"this sandbox, or part of it, belongs to run {run.id} ({run.record.state}); {remedy}"
        )
    return None


def _overlap(site: Site, other: Site) -> bool:
    if site.cgroup and other.cgroup:
        ours, theirs = Cgroup(*site.cgroup), Cgroup(*other.cgroup)
        if (ours.holds(theirs.path) or theirs.holds(ours.path)) and theirs.exists():
            return True
    return bool({index for _, index in site.links} & {index for _, index in other.links})
