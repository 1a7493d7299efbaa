"""Keeps each source's token for each identity, and decides when to fetch another."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ebpf_egress.config.credential_sources import CredentialSource
from ebpf_egress.config.settings import Settings
from ebpf_egress.model.worker import MAX_ISSUED_TOKENS, IssuedToken
from ebpf_egress.node.credentials.fetch import Fetched, SourceFailed, fetch_token
from ebpf_egress.runs.clock import uptime

DEFAULT_LIFETIME_SECONDS = 300.0
MOST_LIFETIME_SECONDS = 24 * 3600.0
# A token is replaced in the background after the first share of its life, and is not sent after the second.
REFRESH_SHARE, USE_SHARE = 0.7, 0.9
MOST_PAUSE_SECONDS = 30.0
# An agent can provoke a 401, so it must not be able to fetch tokens faster than this.
REJECTION_PAUSE_SECONDS = 5.0

Fetch = Callable[[CredentialSource, str | None], Awaitable[Fetched]]


@dataclass
class _TokenState:
    token: IssuedToken | None = None
    fetching: asyncio.Task[None] | None = None
    problem: str | None = None
    pause: float = 0
    not_before: float = -math.inf
    rejected_at: float = -math.inf


class TokenIssuer:
    def __init__(self, sources: Iterable[CredentialSource], fetch: Fetch, now: Callable[[], float]) -> None:
        """`now` is the boot clock, which the workers read too."""
        self.sources = {source.name: source for source in sources}
        self.publish: Callable[[IssuedToken], None] = lambda _: None
        """This is given each new token, before anyone who waits for it wakes."""
        self._fetch, self._now = fetch, now
        self._states: dict[tuple[str, str | None], _TokenState] = {}

    @property
    def tokens(self) -> list[IssuedToken]:
        return [state.token for state in self._states.values() if state.token]

    def latest(self, name: str, identity: str | None) -> tuple[str | None, IssuedToken | None]:
        """Give why the last attempt failed, if it did, and the last token that was fetched."""
        state = self._states.get((name, identity))
        return (state.problem, state.token) if state else (None, None)

    async def renew(self, name: str, identity: str | None, rejected: float | None) -> None:
        """Fetch a token if one is due, once for all who ask. `rejected` is a refused one's `issued_at`."""
        if name not in self.sources:
            return
        state = self._states.setdefault((name, identity), _TokenState())
        if len(self._states) > MAX_ISSUED_TOKENS:
            del self._states[next(iter(self._states))]
        if state.fetching is None and self._is_due(state, rejected):
            state.fetching = asyncio.create_task(self._attempt(self.sources[name], identity, state))
        if state.fetching:
            await asyncio.shield(state.fetching)

    def _is_due(self, state: _TokenState, rejected: float | None) -> bool:
        now, token = self._now(), state.token
        if now < state.not_before:
            return False
        if token is None or now >= token.refresh_at:
            return True
        if rejected == token.issued_at and now >= state.rejected_at + REJECTION_PAUSE_SECONDS:
            state.rejected_at = now
            return True
        return False

    async def _attempt(self, source: CredentialSource, identity: str | None, state: _TokenState) -> None:
        began = self._now()
        try:
            value, stated = await self._fetch(source, identity)
            lifetime = min(
                (seconds for seconds in (stated, source.ttl) if seconds is not None),
                default=DEFAULT_LIFETIME_SECONDS,
            )
            lifetime = min(lifetime, MOST_LIFETIME_SECONDS)
            if not self._now() < began + USE_SHARE * lifetime:
                raise SourceFailed("it gave a token that had expired already")
        except SourceFailed as failure:
            state.problem, state.pause = str(failure), min(2 * state.pause or 1, MOST_PAUSE_SECONDS)
            state.not_before = self._now() + state.pause
        else:
            refresh_at, use_until = began + REFRESH_SHARE * lifetime, began + USE_SHARE * lifetime
            state.token = IssuedToken(source.name, identity, value, began, refresh_at, use_until)
            state.problem, state.pause = None, 0
            self.publish(state.token)
        finally:
            state.fetching = None


def node_issuer(settings: Settings) -> TokenIssuer:
    return TokenIssuer(settings.credentials, partial(fetch_token, settings), uptime)
