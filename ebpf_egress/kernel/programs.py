"""This loads the programs over the pinned maps. A load that fails changes nothing."""

import contextlib
import ctypes
import functools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf

OBJECT = os.path.join(os.path.dirname(__file__), "egress.bpf.o")
# This is the format of the pinned maps. A change to the layout of one needs a new folder and a migration.
FORMAT = "v1"
# A release refuses to load beside a pinned map that it does not know. So these are pinned only while they
# hold limits that the first release would ignore. At other times the `control` program keeps them alive.
PINNED_WHILE_USED = ("lineages", "shares")
# Each daemon makes these anew, and fills them from its records before it attaches its programs.
NEVER_PINNED = ("guest_addresses",)
# These only change what getsockname() shows. The first release lacks them, so they are never pinned, and a
# cgroup without them has not been open.
COSMETIC_SECTIONS = ("cgroup/getsockname4", "cgroup/getsockname6")
# A hash map locks 16 bytes for each entry that it could hold, however few it does.
SMALL_TABLES = {
    "grants": 1 << 17,
    "names": 1 << 16,
    "tallies": 1 << 16,
    "rules": 1 << 15,
    "tickets": 1 << 14,
    "ticket_stubs": 1 << 14,
    "events": 4 << 20,
}
LOG_LINES = 12
_WARNING = 0


@dataclass(frozen=True)
class Program:
    fd: int
    section: str
    hook: int  # This is the kernel's attach type.


@dataclass(frozen=True)
class Programs:
    folder: str  # The maps are pinned here.
    by_name: dict[str, Program]
    signature: int  # This is the id of a map that all our hooks use, and no other program does.
    # This is the signature of earlier maps, whose pins were lost while their programs stayed attached.
    former_signature: int | None = None
    unpinned: dict[str, int] = field(default_factory=dict)  # These are descriptors of the NEVER_PINNED maps.

    def ours_on(self, target: int, hook: int) -> int | None:
        """Open the program that this node has on a hook, whichever release loaded it."""
        for program_id in libbpf.attached(target, hook):
            with contextlib.suppress(FileNotFoundError):
                fd = libbpf.open_program(program_id)
                if {self.signature, self.former_signature} & set(libbpf.maps_used_by(fd)):
                    return fd
                os.close(fd)
        return None

    def pin(self) -> None:
        """Publish these programs, once every hook has been switched over to them."""
        for name, program in self.by_name.items():
            if program.section in COSMETIC_SECTIONS:
                continue
            staged = f"{self.folder}/programs/staged"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(staged)
            libbpf.pin(program.fd, staged)
            os.rename(staged, f"{self.folder}/programs/{name}")


class Verified(NamedTuple):
    """The kernel has accepted these programs, and nothing of them is pinned yet."""

    programs: Programs
    new_maps: dict[str, int]

    def pin_maps(self) -> Programs:
        _pin_maps(os.path.dirname(self.programs.folder), self.programs.folder, self.new_maps)
        for fd in self.new_maps.values():
            os.close(fd)
        return self.programs


def load(root: str, path: str = OBJECT, event_buffer: int | None = None) -> Programs:
    """Load the object at `path`, keeping the maps pinned under `root` and making those that are missing."""
    return verify(root, path, event_buffer).pin_maps()


def verify(root: str, path: str, event_buffer: int | None, small_tables: bool = False) -> Verified:
    """Do the slow part of `load`. It seldom needs the GIL, so another thread can work meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        if others := set(os.listdir(root)) - {FORMAT, "staged"}:
            raise CannotEnforce(
                f"{root} holds maps of format {min(others)}, and this release reads {FORMAT}; "
                "nothing was changed: start the release that made them"
            )
    attempt = functools.partial(_verify, f"{root}/{FORMAT}", path, event_buffer, small_tables)
    libbpf.library().libbpf_set_print(libbpf.PRINTER())
    with contextlib.suppress(OSError):  # Hearing libbpf's many messages is slow, so only a retry does.
        return attempt()
    with _explained(path):
        return attempt()


def _verify(folder: str, path: str, event_buffer: int | None, small_tables: bool) -> Verified:
    lib = libbpf.library()
    if not (handle := lib.bpf_object__open_file(os.fsencode(path), None)):
        libbpf.checked(-ctypes.get_errno())
    try:
        maps = {lib.bpf_map__name(m).decode(): m for m in _each(lib.bpf_object__next_map, handle)}
        made = {name: m for name, m in maps.items() if not _reuse(name, m, folder)}
        sizes = (SMALL_TABLES if small_tables else {}) | ({"events": event_buffer} if event_buffer else {})
        for name in sizes.keys() & made.keys():
            libbpf.checked(lib.bpf_map__set_max_entries(made[name], sizes[name]))
        libbpf.checked(lib.bpf_object__load(handle))

        loaded = {lib.bpf_program__name(p).decode(): p for p in _each(lib.bpf_object__next_program, handle)}
        _require_all(path, folder, {*maps, *(f"programs/{name}" for name in loaded)})
        programs = {
            name: Program(
                os.dup(lib.bpf_program__fd(p)),
                lib.bpf_program__section_name(p).decode(),
                lib.bpf_program__expected_attach_type(p),
            )
            for name, p in loaded.items()
        }
        kept = {
            name: os.dup(lib.bpf_map__fd(m))
            for name, m in made.items()
            if name not in PINNED_WHILE_USED and "." not in name
        }
        unpinned = {name: kept.pop(name) for name in NEVER_PINNED if name in kept}
        signature = libbpf.map_info(lib.bpf_map__fd(maps["sandboxes"])).id
        return Verified(Programs(folder, programs, signature, unpinned=unpinned), kept)
    finally:
        lib.bpf_object__close(handle)


def _each(following: Callable[[int, int | None], int | None], handle: int) -> Iterator[int]:
    item = following(handle, None)
    while item:
        yield item
        item = following(handle, item)


def open_map(folder: str, name: str) -> int | None:
    """Open one of the node's maps, or give None if the programs that are in force do not have it."""
    if os.path.exists(f"{folder}/{name}"):
        return libbpf.open_pin(f"{folder}/{name}")
    if name not in PINNED_WHILE_USED or not os.path.exists(f"{folder}/programs/control"):
        return None
    control = libbpf.open_pin(f"{folder}/programs/control")
    try:
        for fd in map(libbpf.open_map, libbpf.maps_used_by(control)):
            if libbpf.map_info(fd).name.decode() == name:
                return fd
            os.close(fd)
    finally:
        os.close(control)
    return None


def _reuse(name: str, definition: int, folder: str) -> bool:
    """Reuse the node's map, if it has one. It must match in type, key size and value size."""
    lib = libbpf.library()
    if (fd := open_map(folder, name)) is None:
        return False
    try:
        info = libbpf.map_info(fd)
        pinned = (info.type, info.key_size, info.value_size)
        wanted = tuple(
            get(definition) for get in (lib.bpf_map__type, lib.bpf_map__key_size, lib.bpf_map__value_size)
        )
        if pinned != wanted:
            raise CannotEnforce(
                f'these programs are incompatible with the pinned map "{name}": its type, key size and value '
                f"size are {pinned}, and they expect {wanted}; nothing was changed"
            )
        libbpf.checked(lib.bpf_map__reuse_fd(definition, fd))
    finally:
        os.close(fd)
    return True


def _require_all(path: str, folder: str, offered: set[str]) -> None:
    """An object that lacks a map would forget state, and one that lacks a program would leave a hook open."""
    needed = {"sandboxes", "programs/control", "programs/on_egress"}
    if os.path.isdir(folder):
        needed |= {*os.listdir(folder), *(f"programs/{name}" for name in os.listdir(f"{folder}/programs"))}
    if missing := needed - offered - {"programs", "programs/staged"}:
        raise CannotEnforce(
            f"{path} is incompatible: it lacks {', '.join(sorted(missing))}; nothing was changed"
        )


def _pin_maps(root: str, folder: str, maps: dict[str, int]) -> None:
    """Pin new maps. A node's first set is renamed into place, so it appears whole or not at all."""
    target = folder
    if not os.path.isdir(folder):
        os.makedirs(root, mode=0o700, exist_ok=True)
        target = f"{root}/staged"
        shutil.rmtree(target, ignore_errors=True)
        os.makedirs(f"{target}/programs")
    for name, fd in maps.items():
        libbpf.pin(fd, f"{target}/{name}")
    os.rename(target, folder)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    """Turn a failure into an error that ends with what libbpf and the verifier said."""
    said: deque[str] = deque(maxlen=LOG_LINES)
    libc = ctypes.CDLL(None)

    def note(level: int, pattern: bytes, arguments: int) -> int:
        text = ctypes.c_char_p()
        if level == _WARNING and libc.vasprintf(ctypes.byref(text), pattern, ctypes.c_void_p(arguments)) >= 0:
            said.extend((text.value or b"").decode(errors="replace").splitlines())
            libc.free(text)
        return 0

    printer = libbpf.PRINTER(note)
    libbpf.library().libbpf_set_print(printer)
    try:
        yield
    except OSError as error:
        advice = "it needs root and Linux 6.1 or later: see `ebpf-egress doctor`"
        raise CannotEnforce(
            "\n".join([f"cannot load {path}: {error.strerror}; nothing was changed; {advice}", *said])
        ) from None
    finally:
        libbpf.library().libbpf_set_print(libbpf.PRINTER())
