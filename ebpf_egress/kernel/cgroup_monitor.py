"""inotify says which cgroups have been made or removed, even if that is undone before anybody looks."""

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Iterable

IN_CREATE, IN_DELETE, IN_Q_OVERFLOW = 0x100, 0x200, 0x4000
_EVENT = struct.Struct("iIII")  # These are the watch, the mask, a cookie and the length of the name.

_libc = ctypes.CDLL(None, use_errno=True)


class CgroupMonitor:
    """It watches every folder above a cgroup, since those may be removed and made again too."""

    def __init__(self, root: str, event: int = IN_CREATE) -> None:
        self._root, self._event = root, event
        self._fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}
        self.complete = self._fd >= 0  # It is False while the kernel's limits leave a folder unwatched.

    def watch(self, path: str) -> None:
        self._folders |= self._add([path])

    def watch_only(self, paths: Iterable[str]) -> None:
        self.complete = self._fd >= 0
        before, self._folders = self._folders, self._add(paths)
        for watch in before.keys() - self._folders.keys():
            _libc.inotify_rm_watch(self._fd, watch)

    def drain(self) -> set[str]:
        """Give the cgroups that had the event in the watched folders since the last call."""
        changed = set()
        with contextlib.suppress(BlockingIOError):
            while self._fd >= 0:
                data, at = os.read(self._fd, 1 << 16), 0
                while at < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    if mask & IN_Q_OVERFLOW:
                        self.complete = False
                    elif mask & self._event and watch in self._folders:
                        name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
                        changed.add(f"{self._folders[watch]}/{name}")
        return changed

    def _add(self, paths: Iterable[str]) -> dict[int, str]:
        folders = set()
        for path in paths:
            while len(path := os.path.dirname(path)) >= len(self._root) and path not in folders:
                folders.add(path)
        added = {}
        for folder in sorted(folders):  # A parent comes first, so that it reports a child that is missing.
            if (watch := _libc.inotify_add_watch(self._fd, os.fsencode(folder), self._event)) >= 0:
                added[watch] = folder
            elif ctypes.get_errno() != errno.ENOENT:
                self.complete = False
        return added
