"""A rule's credential, and the credentials that a request carries."""

import binascii
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from ebpf_egress.config import scalars
from ebpf_egress.config.secret_formats import SecretFormat

PLACEHOLDER = "ebpf-egress-placeholder"
PATH_MARK = "{credential}"
# A client's own SigV4 signature is in these headers.
SIGV4_HEADERS = ("authorization", "x-amz-security-token")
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

    @property
    def is_placeholder(self) -> bool:
        """The broker removes such a header whole, so it is no matter what else is in it."""
        if self.header == "cookie":
            return False
        word, _, token = self.value.strip().partition(" ")
        if word.lower() != "basic" or PLACEHOLDER in token:
            return PLACEHOLDER in self.value
        try:
            return PLACEHOLDER.encode() in binascii.a2b_base64(token)
        except ValueError:
            return False

    def digests(self) -> set[str]:
        """Return the SHA-256 of the value (`name=value` for a cookie) and of the token in `Bearer TOKEN`."""
        value = self.value.strip()
        forms = {value}
        word, _, token = value.partition(" ")
        if word.lower() in ("bearer", "basic", "token"):
            forms.add(token.strip())
        return {sha256(form.encode(errors="surrogateescape")).hexdigest() for form in forms}


class SigningScope(NamedTuple):
    service: str
    region: str

    @property
    def is_s3(self) -> bool:
        """These services sign a path as it is, and take a body that is not signed."""
        return self.service in ("s3", "s3-object-lambda", "s3-outposts", "s3express")


class PathSlot(NamedTuple):
    """The secret goes in this segment of the path, between two fixed texts."""

    position: int
    before: str
    after: str

    def __str__(self) -> str:
        return "/*" * self.position + f"/{self.before}{PATH_MARK}{self.after}"

    @classmethod
    def parse(cls, text: str) -> "PathSlot":
        before, _, after = text.rpartition("/")[2].partition(PATH_MARK)
        return cls(text.count("/") - 1, before, after)

    def marked(self, url: str) -> str:
        """Write a destination as a contract does, with the mark in this segment."""
        pieces = url.split("/")
        pieces[3 + self.position] = f"{self.before}{PATH_MARK}{self.after}"
        return "/".join(pieces)


@dataclass(frozen=True)
class Credential:
    """With a `name`, the broker injects that secret. Without one, the agent presents its own.

    It goes in `header`, unless one of `query`, `path`, `sigv4` and `client_cert` is set.
    """

    name: str | None = None
    header: str = "Authorization"
    prefix: str = "Bearer "
    basic_user: str | None = None
    own_sha256: frozenset[str] | None = None
    query: str | None = None
    path: PathSlot | None = None
    sigv4: SigningScope | None = None
    client_cert: bool = False
    env: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    others: tuple["Credential", ...] = ()
    """These are the rest of a rule's list of credentials, which are injected with this one."""

    def __str__(self) -> str:
        return ",".join(self.names) or "own"

    @cached_property
    def injected(self) -> tuple["Credential", ...]:
        return (self, *self.others) if self.name else ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.name for part in self.injected if part.name))

    @cached_property
    def path_slot(self) -> PathSlot | None:
        return next((part.path for part in self.injected if part.path), None)

    @cached_property
    def signs(self) -> bool:
        return any(part.sigv4 for part in self.injected)

    @cached_property
    def removed_headers(self) -> frozenset[str]:
        """Whatever the agent sends in these headers never leaves. The names are in lower case."""
        removed = {name.lower() for part in self.injected for name in part.replaces}
        removed.update(part.header.lower() for part in self.injected if part.in_header)
        return frozenset(removed.union(SIGV4_HEADERS if self.signs else ()))

    @cached_property
    def signs_body(self) -> bool:
        """The signature needs the body's hash, so the body is held unless the client states that."""
        return any(part.sigv4 and not part.sigv4.is_s3 for part in self.injected)

    @cached_property
    def secret_format(self) -> SecretFormat:
        return "aws" if self.sigv4 else "pem" if self.client_cert else "text"

    @property
    def in_header(self) -> bool:
        return not (self.query or self.path or self.client_cert)

    @property
    def place(self) -> str:
        """No two credentials of a rule can share this."""
        if self.in_header:
            return f"the header {self.header.replace('_', '-')}"
        if self.query:
            return f"the query parameter {self.query}"
        return "the path" if self.path else "the TLS handshake"

    def described(self) -> str:
        """Say how each injected credential is presented, so that any two that differ read differently."""
        return " and ".join(part._described() for part in self.injected)

    def unbudgeted(self, budgeted: tuple[str, ...]) -> str | None:
        """Return the first name that the run's budget lacks."""
        for name in self.names:
            if name not in budgeted:
                return name
        return None

    def accepts(self, presented: Presented) -> bool:
        if self.name:
            return presented.header in self.removed_headers
        return self.own_sha256 is None or not self.own_sha256.isdisjoint(presented.digests())

    def _described(self) -> str:
        how = f'in "{self.header}: {self.prefix}..."'
        if self.basic_user is not None:
            how = f'as user "{self.basic_user}"'
        elif self.query:
            how = f'in "?{self.query}=..."'
        elif self.path:
            how = f'in "{self.path}"'
        elif self.sigv4:
            how = f"signing for {self.sigv4.service} in {self.sigv4.region}"
        elif self.client_cert:
            how = "as a client certificate"
        lists = (("env", self.env), ("replaces", self.replaces))
        return f"{self.name} {how}" + "".join(f" ({key} {', '.join(them)})" for key, them in lists if them)


def first_refused(credential: Credential | None, presented: Iterable[Presented]) -> Presented | None:
    """Return the first of the agent's credentials that a rule with this `credential` does not permit."""
    for each in presented:
        if not (credential and credential.accepts(each)) and not each.is_placeholder:
            return each
    return None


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


def credential_name(text: str) -> str:
    if text.lower() in ("no", "none", "false", "off", "yes", "true", "on", "own", "unlimited"):
        raise ValueError("expected the name of a file in credentials_dir; for no credential, leave it out")
    return scalars.slug(text)
