"""Finds the addresses at which a rule may reach a host."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.model.events import Process
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import HostAddresses
from ebpf_egress.policy.decide.guard import may_connect
from ebpf_egress.policy.decide.verdict import Decision


class HostLocator:
    """Caches the daemon's answers for one run, and applies the address guard for each request's own rule.

    An answer holds every address that any rule of the run may reach, so it is never used unfiltered.
    """

    def __init__(
        self, ask: Callable[[str, int, Process | None], Awaitable[HostAddresses]], now: Callable[[], float]
    ) -> None:
        self._ask = ask
        self._now = now
        self._cache: dict[tuple[str, int], tuple[float, HostAddresses]] = {}

    async def locate(
        self, host: str, port: int, process: Process | None, choices: list[Decision]
    ) -> tuple[Decision, HostAddresses]:
        """Return the first decision whose rule may connect to one of the addresses, and those addresses.

        A decision without a rule passes only in observe mode, and gets every address that the daemon gave.
        """
        cache = self._cache
        until, located = cache.get((host, port), (0.0, None))
        if located is None or until <= self._now():
            located = await self._ask(host, port, process)
            if located.reason or not located.addresses:
                raise Refused(located.reason or Reason.ORIGIN_UNREACHABLE, located.cause)
            if len(cache) >= limits.LOCATED_HOSTS:
                cache.clear()
            cache[host, port] = self._now() + located.ttl, located
        for choice in choices:
            rule = choice.rule
            if passed := [
                a for a in located.addresses if not rule or may_connect(rule, host, a, located.own)
            ]:
                return choice, replace(located, addresses=tuple(passed))
        raise Refused(Reason.ADDRESS_GUARD)

    def forget(self) -> None:
        """Drop the cache. An answer that is still awaited goes into the old one, so it is not kept."""
        self._cache = {}
