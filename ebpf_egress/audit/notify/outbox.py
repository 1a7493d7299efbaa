"""Keeps notifications on disk until each target has taken them, so delivery is at least once.

Each target has a folder, with a file for each notification that it is owed.
"""

import asyncio
import contextlib
import hashlib
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ebpf_egress.audit.log import records
from ebpf_egress.audit.notify.targets import NotDelivered, NotifyTarget, from_setting
from ebpf_egress.config.targets import NotifySetting, WebhookSetting
from ebpf_egress.model.proxy import UpstreamProxy

MAX_PENDING = 10_000
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 60.0
_FIRST_ATTEMPTS_AT_ONCE = 4
_SUFFIX = ".v1.json"


class Outbox:
    def __init__(
        self,
        folder: str,
        targets: Sequence[NotifySetting],
        ca: str | None,
        proxy: UpstreamProxy | None = None,
    ) -> None:
        root = Path(folder)
        root.mkdir(0o700, parents=True, exist_ok=True)
        settings = {root / _folder_name(target): target for target in targets}
        _readdress(root, list(settings))
        syncer = ThreadPoolExecutor(1, "outbox-sync")
        self._ca, self._proxy = ca, proxy
        self._queues = [_TargetQueue(path, self.target(t), syncer) for path, t in settings.items()]
        for target in targets:  # A target that is listed twice is told once of what either entry asks for.
            self._queues[list(settings).index(root / _folder_name(target))].events |= target.events

    def target(self, setting: NotifySetting) -> NotifyTarget:
        """Give a target that is reached as the outbox's own are."""
        return from_setting(setting, self._ca, self._proxy)

    def wants(self, event: str) -> bool:
        return any(event in queue.events for queue in self._queues)

    @property
    def pending(self) -> int:
        return sum(len(queue) for queue in self._queues)

    @property
    def problems(self) -> list[str]:
        return [problem for queue in self._queues for problem in queue.problems()]

    def put(self, payload: Mapping[str, object], event: str = "alert") -> None:
        """`event` is the word by which a target's `events` ask for this."""
        key = f"{time.time_ns():020d}-{os.urandom(4).hex()}"
        body = records.encode({**payload, "notification_id": key})
        for queue in self._queues:
            if event in queue.events:
                queue.put(key, body)

    async def deliver(self) -> None:
        """Deliver notifications until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for queue in self._queues:
                tasks.create_task(queue.retry())
                for _ in range(_FIRST_ATTEMPTS_AT_ONCE):
                    tasks.create_task(queue.send_fresh())
            await asyncio.Future()


def _folder_name(target: NotifySetting) -> str:
    """A target's folder is named after its setting. The name must stay the same from release to release."""
    stated = {"webhook": target.url} if isinstance(target, WebhookSetting) else {"exec": target.argv}
    return hashlib.sha256(msgspec.json.encode(stated)).hexdigest()[:16]


def _readdress(root: Path, folders: list[Path]) -> None:
    """Give what a removed target was owed to the targets added in its place, as when a URL is corrected."""
    added = [folder for folder in folders if not folder.exists()]
    removed = [folder for folder in root.iterdir() if folder.is_dir() and folder not in folders]
    for folder in added:
        with contextlib.suppress(OSError):  # On a full disk, `put` holds notifications in memory.
            folder.mkdir(0o700)
    for folder in removed if added else ():
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                for successor in added:
                    with contextlib.suppress(FileExistsError):
                        os.link(file, successor / file.name)
                file.unlink()
            folder.rmdir()


def _sync(*paths: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # It has been delivered already.
        for path in paths:
            file = os.open(path, os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)


class _TargetQueue:
    """Holds what one target is owed. A first attempt never waits behind the back-off of earlier failures."""

    def __init__(self, folder: Path, target: NotifyTarget, syncer: ThreadPoolExecutor) -> None:
        self._folder, self._target, self._syncer = folder, target, syncer
        self.events: frozenset[str] = frozenset()
        self._fresh: asyncio.Queue[str] = asyncio.Queue()
        self._failed: deque[str] = deque()
        self._has_failed = asyncio.Event()
        self._is_back = asyncio.Event()
        self._unsaved: dict[str, bytes] = {}
        self._count = self._dropped = 0
        self._cause: str | None = None
        for file in sorted(folder.glob("*" + _SUFFIX)):
            self._count += 1
            self._fresh.put_nowait(file.name.removesuffix(_SUFFIX))

    def __len__(self) -> int:
        return self._count

    def problems(self) -> list[str]:
        label, problems = self._target.label, []
        if self._cause and self._count:
            problems.append(f"{label} is owed {self._count} notification(s): {self._cause}")
        if self._dropped:
            problems.append(f"{label} missed {self._dropped} notification(s); the audit log has them")
        return problems

    def put(self, key: str, body: bytes) -> None:
        if self._count >= MAX_PENDING:
            self._forget(self._failed.popleft() if self._failed else self._fresh.get_nowait())
            self._dropped += 1
        draft = self._folder / "draft"
        try:
            draft.write_bytes(body)
            self._syncer.submit(_sync, draft.rename(self._path(key)), self._folder)
        except OSError:
            self._unsaved[key] = body  # A full disk is when an operator most needs to hear from us.
        self._count += 1
        self._fresh.put_nowait(key)

    async def send_fresh(self) -> None:
        while True:
            if await self._attempt(await self._fresh.get()):
                self._is_back.set()

    async def retry(self) -> None:
        """Failures take turns, so one that the target always refuses does not block the rest."""
        delay = FIRST_RETRY_SECONDS
        while True:
            if not self._failed:
                self._has_failed.clear()
                await self._has_failed.wait()
                delay = FIRST_RETRY_SECONDS
            self._is_back.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._is_back.wait()
            delay = min(2 * delay, LAST_RETRY_SECONDS)
            while self._failed and await self._attempt(self._failed.popleft()):
                delay = FIRST_RETRY_SECONDS

    async def _attempt(self, key: str) -> bool:
        try:
            body = self._unsaved.get(key) or self._path(key).read_bytes()
            msgspec.json.decode(body)
            await self._target.send(body, key)
        except (FileNotFoundError, *records.NOT_JSON):
            self._dropped += 1  # It was removed by hand, or torn by a power cut.
        except (NotDelivered, OSError) as error:
            self._cause = str(error)
            self._failed.append(key)
            self._has_failed.set()
            return False
        self._forget(key)
        return True

    def _forget(self, key: str) -> None:
        self._count -= 1
        if not self._count:
            self._cause = None
        self._unsaved.pop(key, None)
        with contextlib.suppress(OSError):
            self._path(key).unlink()

    def _path(self, key: str) -> Path:
        return self._folder / (key + _SUFFIX)
