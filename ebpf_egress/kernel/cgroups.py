"""This reads and controls a sandbox's cgroup, and attaches our hooks to it."""

import contextlib
import errno
import os
from collections.abc import Iterator
from ctypes import c_uint32, c_uint64

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf, marks, mounts
from ebpf_egress.kernel.programs import COSMETIC_SECTIONS, Program, Programs
from ebpf_egress.kernel.rollback import Rollback

DEPTH_LIMIT = 24  # This is CGROUP_DEPTH in bpf/cgroup/local.h.


class Cgroup:
    """A cgroup that is made later at the same path is a different one, and `id` tells them apart."""

    def __init__(self, path: str, cgroup_id: int | None = None) -> None:
        self.path = path
        self.id = os.stat(path).st_ino if cgroup_id is None else cgroup_id

    @classmethod
    def existing(cls, path: str) -> "Cgroup":
        path = os.path.realpath(path)
        if not os.path.exists(f"{path}/cgroup.controllers"):
            raise CannotEnforce(f"{path} is not a cgroup2 folder; those are under {mounts.cgroup_root()}")
        if not os.path.exists(f"{path}/cgroup.events"):
            raise CannotEnforce(
                f"{path} is the root cgroup, which holds the whole node; name the sandbox's own"
            )
        if os.path.relpath(path, mounts.cgroup_root()).count("/") >= DEPTH_LIMIT:
            raise CannotEnforce(f"{path} is more than {DEPTH_LIMIT} cgroups deep")
        return cls(path)

    @staticmethod
    def path_of(pid: int, root: str) -> str:
        with open(f"/proc/{pid}/cgroup", errors="surrogateescape") as listing:
            inner = next(line[3:].rstrip("\n") for line in listing if line.startswith("0::"))
        return os.path.normpath(root + inner)

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")

    def exists(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self.id
        except FileNotFoundError:
            return False

    def populated(self) -> bool:
        return "populated 1" in self._read("cgroup.events")

    def frozen(self) -> bool:
        return "frozen 1" in self._read("cgroup.events")

    def family(self) -> list[str]:
        """Return the paths of this cgroup and those under it, deepest first."""
        return [path for path, _, _ in os.walk(self.path, topdown=False)] if self.exists() else []

    def family_ids(self) -> set[int]:
        ids = {self.id}
        for path in self.family():
            with contextlib.suppress(FileNotFoundError):
                ids.add(os.stat(path).st_ino)
        return ids

    def pids(self) -> list[int]:
        return [int(pid) for path in self.family() for pid in _read(f"{path}/cgroup.procs").split()]

    def kill(self) -> None:
        self._write("cgroup.kill", "1")

    def freeze(self, frozen: bool = True) -> None:
        self._write("cgroup.freeze", "1" if frozen else "0")

    def remove(self) -> bool:
        """Remove this cgroup and those under it. Return False while processes are still in them."""
        with contextlib.suppress(OSError):
            for path in self.family():
                os.rmdir(path)
        return not self.exists()

    def _read(self, name: str) -> str:
        return _read(f"{self.path}/{name}") if self.exists() else ""

    def _write(self, name: str, text: str) -> None:
        try:
            if self.exists():
                with open(f"{self.path}/{name}", "w") as control:
                    control.write(text)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # It was removed just now.
                raise


def _read(path: str) -> str:
    """A cgroup can be removed at any moment, and is then as good as empty."""
    with contextlib.suppress(OSError), open(path) as control:
        return control.read()
    return ""


class CgroupHooks:
    """Programs are attached to the cgroup itself, not through a BPF link, so they stay as long as it does.

    Neither the daemon's death nor the loss of the bpffs takes them off.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._numbers = libbpf.pinned_map(programs.folder, "cgroups", c_uint64, c_uint32)
        hooks = [program for program in programs.by_name.values() if program.section.startswith("cgroup")]
        self._hooks: list[Program] = sorted(hooks, key=lambda program: program.section != "cgroup_skb/egress")

    def attach(self, cgroup: Cgroup, sandbox: int) -> None:
        """Attach our hooks. The first makes the cgroup's storage, and denies until that names a sandbox."""
        with _opened(cgroup) as target:
            try:
                for index, program in enumerate(self._hooks):
                    libbpf.attach(program.fd, target, program.hook, libbpf.ALLOW_MULTI)
                    if index == 0:
                        self._numbers.put(c_uint64(cgroup.id), c_uint32(sandbox))
            except OSError as error:
                self.detach(cgroup)
                raise CannotEnforce(
                    f"cannot attach to {cgroup.path}: {error.strerror}; another program may hold a hook "
                    "there, or above, for itself alone: see `ebpf-egress doctor`"
                ) from None
            _mark(target)

    def swap(self, cgroup: Cgroup, sandbox: int, undo: Rollback) -> bool:
        """Replace each of our hooks in one step, and push onto `undo` what restores the old ones.

        Return False if one was missing, since the cgroup has then been open for an unknown time.
        """
        intact = True
        with _opened(cgroup) as target:
            for program in self._hooks:
                old = self._programs.ours_on(target, program.hook)
                intact &= old is not None or program.section in COSMETIC_SECTIONS
                libbpf.attach(program.fd, target, program.hook, libbpf.ALLOW_MULTI, old)
                if old is not None:
                    undo.enter_context(_restored_on_failure(cgroup, program, undo.keep(old)))
            _mark(target)
        number = self._numbers.get(c_uint64(cgroup.id))
        if number is None or number.value != sandbox:  # The maps are new.
            self._numbers.put(c_uint64(cgroup.id), c_uint32(sandbox))
        return intact

    def sweep(self, sandboxes: set[int]) -> None:
        """Make any cgroup of an unknown sandbox deny everything for good: its number may be used again."""
        for cgroup_id, number in self._numbers.items():
            if number.value not in sandboxes:
                with contextlib.suppress(FileNotFoundError):
                    self._numbers.put(cgroup_id, c_uint32(0))

    def detach(self, cgroup: Cgroup) -> None:
        with contextlib.suppress(FileNotFoundError), _opened(cgroup) as target:
            for program in reversed(self._hooks):
                if (fd := self._programs.ours_on(target, program.hook)) is not None:
                    libbpf.detach(fd, target, program.hook)
                    os.close(fd)
            with contextlib.suppress(OSError):
                os.removexattr(target, marks.ATTRIBUTE)


def _mark(cgroup: int) -> None:
    with contextlib.suppress(OSError):  # Its owner may have used up its attributes, which opens nothing.
        os.setxattr(cgroup, marks.ATTRIBUTE, b"1")


@contextlib.contextmanager
def _restored_on_failure(cgroup: Cgroup, new: Program, old: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(FileNotFoundError), _opened(cgroup) as target:
            libbpf.attach(old, target, new.hook, libbpf.ALLOW_MULTI, new.fd)
        raise


@contextlib.contextmanager
def _opened(cgroup: Cgroup) -> Iterator[int]:
    fd = os.open(cgroup.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.fstat(fd).st_ino != cgroup.id:
            raise FileNotFoundError(cgroup.path)
        yield fd
    finally:
        os.close(fd)
