"""Reaches a map that is pinned only while it holds something, so that a rollback is refused only then."""

import os
from collections.abc import Iterable, Iterator
from typing import Generic

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.kernel import libbpf, programs
from ebpf_egress.kernel.libbpf import K, V


class OptionalMap(Generic[K, V]):
    """It reads as empty while the programs in force are of a release that does not have it."""

    def __init__(self, folder: str, name: str, key: type[K], value: type[V]) -> None:
        self._folder, self._name, self._key, self._value = folder, name, key, value
        self._path = f"{folder}/{name}"
        self._map: libbpf.Map[K, V] | None = None
        self._pinned = os.path.exists(self._path)

    def open(self) -> libbpf.Map[K, V] | None:
        if self._map is None and (fd := programs.open_map(self._folder, self._name)) is not None:
            self._map = libbpf.Map(fd, self._key, self._value)
        return self._map

    def get(self, key: K) -> V | None:
        return held.get(key) if (held := self.open()) else None

    def put(self, key: K, value: V) -> None:
        if not (held := self.open()):
            raise CannotEnforce(
                f'the programs that are loaded have no map "{self._name}", so they are too old'
            )
        if not self._pinned:
            libbpf.pin(held.fd, self._path)
            self._pinned = True
        held.put(key, value)

    def discard(self, keys: Iterable[K]) -> None:
        if self._pinned and (held := self.open()):
            for key in keys:
                held.discard(key)
            if next(iter(held), None) is None:
                os.unlink(self._path)
                self._pinned = False

    def __iter__(self) -> Iterator[K]:
        return iter(self.open() or ())
