"""This is a typed binding to the system's libbpf. A failure raises OSError, but a missing key does not."""

import ctypes
import errno
import functools
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Generic, TypeVar

from ebpf_egress.errors import CannotEnforce

NOEXIST = 1
LOCK = 4
ALLOW_MULTI = 2
REPLACE = 4
MOST_ATTACHED = 64  # The kernel allows this many programs on one hook.
MOST_MAPS = 64  # It allows this many maps in one program.

PRINTER = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
SAMPLER = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (c_void_p, PRINTER),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__next_map": (c_void_p, c_void_p, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_map__name": (c_char_p, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__type": (c_uint32, c_void_p),
    "bpf_map__key_size": (c_uint32, c_void_p),
    "bpf_map__value_size": (c_uint32, c_void_p),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__section_name": (c_char_p, c_void_p),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__expected_attach_type": (c_int, c_void_p),
    "bpf_obj_pin": (c_int, c_int, c_char_p),
    "bpf_obj_get": (c_int, c_char_p),
    "bpf_obj_get_info_by_fd": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_lookup_elem_flags": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_map_lookup_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_update_elem": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_void_p),
    "bpf_map_get_next_key": (c_int, c_int, c_void_p, c_void_p),
    "bpf_prog_attach_opts": (c_int, c_int, c_int, c_int, c_void_p),
    "bpf_prog_detach2": (c_int, c_int, c_int, c_int),
    "bpf_prog_query": (c_int, c_int, c_int, c_uint32, c_void_p, c_void_p, c_void_p),
    "bpf_prog_get_fd_by_id": (c_int, c_uint32),
    "bpf_map_get_fd_by_id": (c_int, c_uint32),
    "bpf_map_create": (c_int, c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_void_p),
    "ring_buffer__new": (c_void_p, c_int, SAMPLER, c_void_p, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        lib = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError as error:
        raise CannotEnforce(
            f"cannot load libbpf ({error}); install libbpf 1.0 or later, such as `apt-get install libbpf1`"
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(lib, name)
        function.restype, function.argtypes = result, arguments
    return lib


def checked(result: int) -> int:
    """Raise OSError for a negative result, which is how libbpf gives an errno."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def open_pin(path: str) -> int:
    return checked(library().bpf_obj_get(os.fsencode(path)))


def pin(fd: int, path: str) -> None:
    checked(library().bpf_obj_pin(fd, os.fsencode(path)))


class MapInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("type", "id", "key_size", "value_size", "max_entries", "flags")),
        ("name", ctypes.c_char * 16),
    )


class ProgramInfo(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("id", c_uint32),
        ("skipped", c_uint32 * 11),
        ("map_count", c_uint32),
        ("map_ids", c_uint64),
        ("name", ctypes.c_char * 16),
    )


def _describe(fd: int, info: ctypes.Structure) -> None:
    size = c_uint32(ctypes.sizeof(info))
    checked(library().bpf_obj_get_info_by_fd(fd, ctypes.byref(info), ctypes.byref(size)))


def map_info(fd: int) -> MapInfo:
    info = MapInfo()
    _describe(fd, info)
    return info


def program_id(program: int) -> int:
    info = ProgramInfo()
    _describe(program, info)
    return int(info.id)


def maps_used_by(program: int) -> list[int]:
    """Return the ids of a program's maps."""
    ids = (c_uint32 * MOST_MAPS)()
    info = ProgramInfo(map_count=MOST_MAPS, map_ids=ctypes.addressof(ids))
    _describe(program, info)
    return list(ids[: info.map_count])


class _AttachOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("flags", c_uint32), ("replaced", c_int))


def attach(program: int, target: int, hook: int, flags: int, replaced: int | None = None) -> None:
    if replaced is not None:
        flags |= REPLACE
    options = _AttachOptions(ctypes.sizeof(_AttachOptions), flags, replaced or 0)
    checked(library().bpf_prog_attach_opts(program, target, hook, ctypes.byref(options)))


def detach(program: int, target: int, hook: int) -> None:
    checked(library().bpf_prog_detach2(program, target, hook))


def attached(target: int, hook: int) -> list[int]:
    """Return the ids of the programs on a hook, in the order in which they run."""
    ids, count, flags = (c_uint32 * MOST_ATTACHED)(), c_uint32(MOST_ATTACHED), c_uint32()
    checked(library().bpf_prog_query(target, hook, 0, ctypes.byref(flags), ids, ctypes.byref(count)))
    return list(ids[: count.value])


def open_map(map_id: int) -> int:
    return checked(library().bpf_map_get_fd_by_id(map_id))


def open_program(program_id: int) -> int:
    return checked(library().bpf_prog_get_fd_by_id(program_id))


K = TypeVar("K", bound="ctypes.Structure | ctypes._SimpleCData[int]")
V = TypeVar("V", bound="ctypes.Structure | ctypes._SimpleCData[int]")


class Map(Generic[K, V]):
    def __init__(self, fd: int, key: type[K], value: type[V]) -> None:
        self.fd, self._key, self._value, self._lib = fd, key, value, library()

    def get(self, key: K, flags: int = 0) -> V | None:
        value = self._value()
        result = self._lib.bpf_map_lookup_elem_flags(self.fd, ctypes.byref(key), ctypes.byref(value), flags)
        if result == -errno.ENOENT:
            return None
        checked(result)
        return value

    def put(self, key: K, value: V, flags: int = 0) -> None:
        checked(self._lib.bpf_map_update_elem(self.fd, ctypes.byref(key), ctypes.byref(value), flags))

    def discard(self, key: K) -> None:
        result = self._lib.bpf_map_delete_elem(self.fd, ctypes.byref(key))
        if result != -errno.ENOENT:
            checked(result)

    def __iter__(self) -> Iterator[K]:
        previous = None
        while True:
            key = self._key()
            result = self._lib.bpf_map_get_next_key(self.fd, previous, ctypes.byref(key))
            if result == -errno.ENOENT:
                return
            checked(result)
            yield key
            previous = ctypes.byref(key)

    def items(self) -> list[tuple[K, V]]:
        return [(key, value) for key in self if (value := self.get(key)) is not None]


class MapChanges:
    """This finds which entries of a hash map with 32-bit keys have changed, in one system call."""

    def __init__(self, fd: int) -> None:
        info = map_info(fd)
        self._fd, self._size = fd, int(info.value_size)
        self._keys = (c_uint32 * info.max_entries)()
        self._values = ctypes.create_string_buffer(info.max_entries * self._size)
        self._last = b"", b""
        self._entries: dict[int, bytes] = {}

    def since_last_call(self) -> set[int]:
        """Give the keys that were added, removed or changed."""
        count, position, size = c_uint32(len(self._keys)), c_uint32(), self._size
        buffers = ctypes.byref(position), self._keys, self._values, ctypes.byref(count)
        if (result := library().bpf_map_lookup_batch(self._fd, None, *buffers, None)) != -errno.ENOENT:
            checked(result)
        read = (
            ctypes.string_at(self._keys, 4 * count.value),
            ctypes.string_at(self._values, size * count.value),
        )
        if read == self._last:
            return set()
        keys, values = self._last = read
        before, places = self._entries, range(0, len(values), size)
        self._entries = {
            key: values[at : at + size] for key, at in zip(memoryview(keys).cast("I"), places, strict=True)
        }
        return {key for key, value in self._entries.items() if before.pop(key, None) != value} | before.keys()


def pinned_map(folder: str, name: str, key: type[K], value: type[V]) -> Map[K, V]:
    return Map(open_pin(f"{folder}/{name}"), key, value)


class _RunOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("data_in", c_void_p),
        ("data_out", c_void_p),
        ("size_in", c_uint32),
        ("size_out", c_uint32),
        ("context", c_uint64 * 3),
        ("result", c_uint32),
        ("repeat", c_int),
    )


class ProgramRunner:
    """This runs a pinned program on `packet`, in place. It allocates nothing, as it is called often."""

    def __init__(self, path: str, size: int) -> None:
        self.packet = ctypes.create_string_buffer(size)
        self._fd = open_pin(path)
        at = ctypes.addressof(self.packet)
        self._options = _RunOptions(ctypes.sizeof(_RunOptions), at, at, size, size)
        self._reference = ctypes.byref(self._options)
        self._run = library().bpf_prog_test_run_opts

    def __call__(self) -> int:
        if error := self._run(self._fd, self._reference):
            checked(error)
        result: int = self._options.result
        return result
