"""Gives a run's secrets, from files or the node's sources, and all the values that it must never see."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote_from_bytes

from ebpf_egress.broker.credentials.limits import EARLIER_SECRETS
from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.config import secret_formats
from ebpf_egress.config.credential_files import SHARED, UnusableCredential, read_credential
from ebpf_egress.config.secret_formats import SHORTEST_MASKED, SecretFormat
from ebpf_egress.model.worker import IssuedToken
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.effective import Policy

if TYPE_CHECKING:
    from ebpf_egress.broker.credentials.finder import SecretFinder

_SHORTEST_KEY_ID = 16  # A shorter one, as a private server may have, is often a word that responses need.


class Secret(NamedTuple):
    value: bytes
    owner: str
    token: IssuedToken | None = None


class RunSecrets:
    """Files are read again each second, so a rotated credential needs no restart."""

    def __init__(self, folder: str, tokens: TokenCache) -> None:
        self._folder, self._tokens = folder, tokens
        self._identity: str | None = None
        self._parts: dict[Credential, None] = {}
        self._files: dict[tuple[str, SecretFormat], Secret] = {}
        self._seen: dict[tuple[str, SecretFormat], tuple[bytes, ...]] = {}
        self._checked: dict[tuple[str, SecretFormat], tuple[IssuedToken, Secret | None]] = {}
        self._sensitive: tuple[tuple[str, bytes], ...] = ()
        self._values: list[bytes] = []
        self._finder: SecretFinder | None = None
        self._version = -1  # This is the token cache's, as of the last reading. -1 asks for another.

    def adopt(self, policy: Policy) -> None:
        """Add the policy's credentials. Those of earlier ones stay, since an origin may still echo them."""
        self._identity = policy.identity
        used = (rule.credential for rule in policy.rules + policy.dropped if rule.credential)
        self._parts.update(dict.fromkeys(part for credential in used for part in credential.injected))
        unused = set(policy.budget.credentials) - {part.name for part in self._parts}
        self._parts.update(dict.fromkeys(map(Credential, sorted(unused))))
        self._version = -1

    def each_second(self) -> None:
        self._version = -1

    def secret(self, part: Credential) -> Secret | None:
        key = (part.name or "", part.secret_format)
        if key[0] not in self._tokens.names:
            if self._version < 0:
                self._read()
            return self._files.get(key)
        token = self._tokens.usable(key[0], self._identity)
        if token is None:
            return None
        if key not in self._checked or self._checked[key][0] is not token:
            fits = _fits(token.value, key[1])
            self._checked[key] = token, Secret(token.value, self._identity or SHARED, token) if fits else None
        return self._checked[key][1]

    def values(self) -> list[bytes]:
        if self._version != self._tokens.version:
            self._read()
        return self._values

    def finder(self) -> "SecretFinder | None":
        if self._version != self._tokens.version:
            self._read()
        if self._finder is None and self._values:
            from ebpf_egress.broker.credentials.finder import finder_for

            self._finder = finder_for(self._sensitive)
        return self._finder

    def _read(self) -> None:
        self._version, self._files = self._tokens.version, {}
        for name, format in {(part.name or "", part.secret_format) for part in self._parts}:
            latest = self._tokens.values(name, self._identity)
            if name not in self._tokens.names:
                try:
                    found = read_credential(self._folder, self._identity, name, format)
                except UnusableCredential:
                    continue
                self._files[name, format], latest = Secret(found.value, found.owner), (found.value,)
            earlier = [value for value in self._seen.get((name, format), ()) if value not in latest]
            self._seen[name, format] = (*earlier, *latest)[-1 - EARLIER_SECRETS :]
        sensitive = {
            (part.name or "", value)
            for part in self._parts
            for secret in self._seen.get((part.name or "", part.secret_format), ())
            for value in _sensitive_values(part, secret)
            if len(value) >= SHORTEST_MASKED
        }
        if sensitive != set(self._sensitive):
            self._sensitive, self._finder = tuple(sorted(sensitive)), None
            self._values = [value for _, value in self._sensitive]


def _sensitive_values(part: Credential, secret: bytes) -> Iterator[bytes]:
    """Yield the secret as it goes on the wire too, since an origin may encode that once more."""
    if part.sigv4 and _fits(secret, "aws"):
        keys = secret_formats.aws_keys(secret)
        key_id = keys.access_key_id if len(keys.access_key_id) >= _SHORTEST_KEY_ID else None
        yield from (text.encode() for text in (key_id, keys.secret_access_key, keys.session_token) if text)
    elif part.secret_format == "text" and _fits(secret, "text"):
        yield secret
        if part.basic_user is not None:
            yield base64.b64encode(part.basic_user.encode() + b":" + secret).rstrip(b"=")
        elif part.query or part.path:
            yield quote_from_bytes(secret, "" if part.query else "/:@=").encode()


def _fits(value: bytes, format: SecretFormat) -> bool:
    try:
        secret_formats.check(value, format)
    except ValueError:
        return False
    return True
