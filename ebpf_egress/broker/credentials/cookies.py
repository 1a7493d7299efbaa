"""Tells the cookies that an origin gave to a run from those that the agent brought itself."""

from hashlib import blake2b

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import Headers


class CookieJar:
    """Remembers digests of the latest cookies, by the host that set them."""

    def __init__(self) -> None:
        self._given: dict[bytes, None] = {}

    def note(self, host: str, headers: Headers) -> None:
        for name, value in headers:
            if name.lower() == b"set-cookie":
                self._keep(_digest(host, value.partition(b";")[0]))

    def foreign(self, host: str, cookie_header: bytes) -> list[str]:
        """Return the `name=value` pairs that this host did not set."""
        found = []
        for pair in filter(None, map(bytes.strip, cookie_header.split(b";"))):
            digest = _digest(host, pair)
            if digest in self._given:
                self._keep(digest)
            else:
                found.append(pair.decode("ascii", "surrogateescape"))
        return found

    def _keep(self, digest: bytes) -> None:
        self._given.pop(digest, None)
        self._given[digest] = None
        if len(self._given) > limits.COOKIES:
            del self._given[next(iter(self._given))]


def _digest(host: str, pair: bytes) -> bytes:
    name, _, value = pair.partition(b"=")
    return blake2b(
        b"\n".join((host.encode(), name.strip(), value.strip().strip(b'"'))), digest_size=16
    ).digest()
