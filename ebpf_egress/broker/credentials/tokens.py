"""Holds the tokens that the daemon has fetched from the node's sources, for all the runs of one worker."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from ebpf_egress.broker.credentials.limits import EARLIER_SECRETS, REFRESH_PAUSE_SECONDS
from ebpf_egress.model.worker import MAX_ISSUED_TOKENS, IssuedToken

Renew = Callable[[str, str | None, float | None], Awaitable[None]]


@dataclass
class _HeldToken:
    token: IssuedToken | None = None
    values: tuple[bytes, ...] = ()
    asking: asyncio.Task[None] | None = None
    asked_at: float = -math.inf
    rejected: bool = False


class TokenCache:
    """The daemon sends each token to every worker, so it is masked even for a run that has not used it."""

    def __init__(self, names: Collection[str], renew: Renew, now: Callable[[], float]) -> None:
        self.names = frozenset(names)
        self.version = 0
        """This rises with each new token."""
        self._renew, self._now = renew, now
        self._held: dict[tuple[str, str | None], _HeldToken] = {}

    def receive(self, token: IssuedToken) -> None:
        held = self._entry(token.name, token.identity)
        held.token, held.rejected = token, False
        held.values = (*(v for v in held.values[-EARLIER_SECRETS:] if v != token.value), token.value)
        self.version += 1

    def values(self, name: str, identity: str | None) -> tuple[bytes, ...]:
        """Give the latest tokens, the newest last."""
        held = self._held.get((name, identity))
        return held.values if held else ()

    def usable(self, name: str, identity: str | None) -> IssuedToken | None:
        """Give the token that may be sent now. Start to replace it if it is getting old."""
        held, now = self._held.get((name, identity)), self._now()
        if not held or not (token := held.token) or held.rejected or now >= token.use_until:
            return None
        if now >= token.refresh_at and now >= held.asked_at + REFRESH_PAUSE_SECONDS:
            self._ask(name, identity, held)
        return token

    async def wait(self, name: str, identity: str | None) -> None:
        """Return once there is a usable token, or the source has failed."""
        if not self.usable(name, identity):
            await asyncio.shield(self._ask(name, identity, self._entry(name, identity)))

    def reject(self, token: IssuedToken) -> None:
        """An origin answered 401, so the next request waits while the daemon considers a new token."""
        held = self._held.get((token.name, token.identity))
        if held and held.token is token:
            held.rejected = True

    def _entry(self, name: str, identity: str | None) -> _HeldToken:
        held = self._held.setdefault((name, identity), _HeldToken())
        if len(self._held) > MAX_ISSUED_TOKENS:
            del self._held[next(iter(self._held))]
        return held

    def _ask(self, name: str, identity: str | None, held: _HeldToken) -> asyncio.Task[None]:
        async def ask() -> None:
            try:
                await self._renew(
                    name, identity, held.token.issued_at if held.token and held.rejected else None
                )
            finally:
                held.asking, held.rejected = None, False

        if held.asking is None:
            held.asking, held.asked_at = asyncio.create_task(ask()), self._now()
        return held.asking
