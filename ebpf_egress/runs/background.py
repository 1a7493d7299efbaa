"""Keeps the work that goes on after the call that began it has returned."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine

logger = logging.getLogger(__name__)


class Background:
    def __init__(self) -> None:
        self._under_way: set[asyncio.Task[None]] = set()

    @property
    def idle(self) -> bool:
        return not self._under_way

    def start(self, work: Coroutine[object, None, None]) -> asyncio.Task[None]:
        started = asyncio.create_task(work)
        self._under_way.add(started)
        started.add_done_callback(self._reap)
        return started

    async def settle(self, seconds: float) -> None:
        """Wait until all of it is done, for at most this long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._under_way:
                    await asyncio.wait(self._under_way)

    def _reap(self, done: asyncio.Task[None]) -> None:
        self._under_way.discard(done)
        error = None if done.cancelled() else done.exception()
        if isinstance(error, OSError):  # The node lacks something, such as descriptors.
            logger.error("background work failed: %s", error)
        elif error:
            logger.error("background work failed", exc_info=error)
