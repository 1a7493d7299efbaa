"""Tells the cookies that an origin gave to a run from those that the agent brought itself."""

from collections.abc import Callable
from hashlib import blake2b

from ebpf_egress.broker.http.messages import Headers
from ebpf_egress.model.cookies import CookieDigests


class CookieJar:
    """Remembers digests of the latest cookies, by the host that set them."""

    def __init__(self) -> None:
        self.given = CookieDigests()
        self.share: Callable[[list[bytes]], None] | None = None
        """This is set once other workers may serve the run too, and tells them of new cookies."""

    def note(self, host: str, headers: Headers) -> None:
        cookies = (value.partition(b";")[0] for name, value in headers if name.lower() == b"set-cookie")
        digests = [_digest(host, cookie) for cookie in cookies]
        if self.share and (new := [digest for digest in digests if digest not in self.given]):
            self.share(new)
        self.given.add(digests)

    def foreign(self, host: str, cookie_header: bytes) -> list[str]:
        """Return the `name=value` pairs that this host did not set."""
        found = []
        for pair in filter(None, map(bytes.strip, cookie_header.split(b";"))):
            digest = _digest(host, pair)
            if digest in self.given:
                self.given.add((digest,))
            else:
                found.append(pair.decode("ascii", "surrogateescape"))
        return found


def _digest(host: str, pair: bytes) -> bytes:
    name, _, value = pair.partition(b"=")
    return blake2b(
        b"\n".join((host.encode(), name.strip(), value.strip().strip(b'"'))), digest_size=16
    ).digest()
