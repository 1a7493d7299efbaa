"""The credentials that the broker adds for a run, and the cookies that origins have given it."""

import base64
import codecs
import os
from hashlib import blake2b

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.messages import FIELD_VALUE, Headers, Refused
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.effective import Credential, Policy


class CredentialStore:
    """Files are read again each second, so a rotated credential needs no restart."""

    def __init__(self, folder: str, policy: Policy) -> None:
        self._folders = [folder]
        if policy.identity and not {"", ".", ".."} & set(policy.identity.split("/")):
            self._folders.insert(0, os.path.join(folder, policy.identity))
        named = (rule.credential.name for rule in policy.rules + policy.dropped if rule.credential)
        self._names = {*policy.budget.credentials, *filter(None, named)}
        self._read: dict[str, bytes] | None = None

    def each_second(self) -> None:
        self._read = None

    def values(self) -> list[bytes]:
        return list(self._files().values()) if self._names else []

    def with_credential(self, headers: Headers, credential: Credential) -> Headers:
        value = self._files().get(credential.name or "")
        if value is None:
            raise Refused(Reason.CREDENTIAL_UNAVAILABLE)
        if credential.basic_user is not None:
            value = b"Basic " + base64.b64encode(credential.basic_user.encode() + b":" + value)
        else:
            value = credential.prefix.encode() + value
        name = credential.header.encode()
        kept = [
            header
            for header in headers
            if header[0].lower().replace(b"_", b"-") != name.lower().replace(b"_", b"-")
        ]
        return [*kept, (name, value)]

    def _files(self) -> dict[str, bytes]:
        if self._read is None:
            self._read = {name: value for name in self._names if (value := self._file(name))}
        return self._read

    def _file(self, name: str) -> bytes | None:
        """An identity's own file that is unusable does not fall back to the shared one."""
        for folder in self._folders:
            try:
                with open(os.path.join(folder, name), "rb") as file:
                    value = file.read(limits.CREDENTIAL_BYTES + 1)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError):
                return None
            fits = len(value) <= limits.CREDENTIAL_BYTES
            value = value.removeprefix(codecs.BOM_UTF8).strip()
            return value if fits and FIELD_VALUE.fullmatch(value) else None
        return None


class CookieJar:
    """Remembers digests of the latest cookies, by the host that set them."""

    def __init__(self) -> None:
        self._given: dict[bytes, None] = {}

    def note(self, host: str, headers: Headers) -> None:
        for name, value in headers:
            if name.lower() == b"set-cookie":
                self._keep(_digest(host, value.partition(b";")[0]))

    def foreign(self, host: str, cookie_header: bytes) -> list[str]:
        """The `name=value` pairs that this host did not set."""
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
