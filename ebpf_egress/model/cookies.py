"""Holds the digests of the cookies that origins gave to a run, for a worker or for the daemon."""

from collections.abc import Iterable, Iterator

MAX_RUN_COOKIES = 4096


class CookieDigests:
    """This is a set that forgets the digest which was added longest ago. It iterates from that one."""

    def __init__(self, digests: Iterable[bytes] = ()) -> None:
        self._digests: dict[bytes, None] = {}
        self.add(digests)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._digests

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._digests)

    def add(self, digests: Iterable[bytes]) -> None:
        known = self._digests
        for digest in digests:
            known.pop(digest, None)
            known[digest] = None
            if len(known) > MAX_RUN_COOKIES:
                del known[next(iter(known))]
