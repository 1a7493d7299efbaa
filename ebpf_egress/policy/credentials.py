"""A rule's credential, and the credentials that a request carries."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

CREDENTIAL_HEADERS = frozenset(
    {
        "authorization",
        "proxy-authorization",
        "api-key",
        "apikey",
        "x-api-key",
        "x-apikey",
        "x-api-token",
        "x-auth-key",
        "x-auth-token",
        "x-access-token",
        "x-amz-security-token",
        "x-goog-api-key",
        "x-functions-key",
        "x-vault-token",
        "ocp-apim-subscription-key",
        "private-token",
        "job-token",
        "deploy-token",
    }
)


class Presented(NamedTuple):
    """A credential in the agent's request. A cookie is one only if the origin did not set it."""

    header: str
    value: str

    def digests(self) -> set[str]:
        """Return the SHA-256 of the value (`name=value` for a cookie) and of the token in `Bearer TOKEN`."""
        value = self.value.strip()
        forms = {value}
        word, _, token = value.partition(" ")
        if word.lower() in ("bearer", "basic", "token"):
            forms.add(token.strip())
        return {sha256(form.encode(errors="surrogateescape")).hexdigest() for form in forms}


@dataclass(frozen=True)
class Credential:
    """With a `name`, the broker injects that file. Without one, the agent presents its own."""

    name: str | None = None
    header: str = "Authorization"
    prefix: str = "Bearer "
    basic_user: str | None = None
    own_sha256: frozenset[str] | None = None

    def __str__(self) -> str:
        return self.name or "own"

    def accepts(self, presented: Presented) -> bool:
        if self.name:
            return presented.header == self.header.lower()  # The broker replaces it, so it never leaves.
        return self.own_sha256 is None or not self.own_sha256.isdisjoint(presented.digests())


def presented_in(
    headers: Iterable[tuple[str, str]], foreign_cookies: Iterable[str] = ()
) -> tuple[Presented, ...]:
    """Find the credentials among headers with lower-case names, and add the cookies.

    `foreign_cookies` are the `name=value` pairs that the origin did not set.
    """
    # CGI-style servers read X_Api_Key as X-Api-Key.
    found = [
        Presented(name, value) for name, value in headers if name.replace("_", "-") in CREDENTIAL_HEADERS
    ]
    return (*found, *(Presented("cookie", cookie) for cookie in foreign_cookies))
