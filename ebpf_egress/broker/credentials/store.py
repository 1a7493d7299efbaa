"""Reads the secrets of a run's credentials, and adds them to its requests."""

from ebpf_egress.broker.credentials.header import remove_headers
from ebpf_egress.broker.credentials.kinds import injector_for
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.config.credential_files import UnusableCredential, read_credential
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.effective import Policy


class CredentialStore:
    """Files are read again each second, so a rotated credential needs no restart."""

    def __init__(self, folder: str, policy: Policy) -> None:
        self._folder, self._identity = folder, policy.identity
        named = (
            n for rule in policy.rules + policy.dropped if rule.credential for n in rule.credential.names
        )
        self._names = {*policy.budget.credentials, *filter(None, named)}
        self._secrets: dict[str, bytes] | None = None

    def each_second(self) -> None:
        self._secrets = None

    def values(self) -> list[bytes]:
        """Return every secret that the run could be given, so that bodies and paths can be searched."""
        return list(self._read_all().values()) if self._names else []

    def inject(self, request: RequestHead, credential: Credential) -> RequestHead:
        """Return the request as it goes upstream, leaving the given one unchanged, or raise `Refused`."""
        if not credential.name:
            return request  # The agent presents its own.
        if request.scheme != "https":
            raise Refused(Reason.CREDENTIAL_NOT_ALLOWED)
        outbound = request.copy()
        remove_headers(outbound, frozenset(name.encode() for name in credential.removed_headers))
        for part in credential.injected:
            secret = self._read_all().get(part.name or "")
            if secret is None:
                raise Refused(Reason.CREDENTIAL_UNAVAILABLE)
            injector_for(part).inject(outbound, secret)
        return outbound

    def _read_all(self) -> dict[str, bytes]:
        if self._secrets is None:
            self._secrets = {name: value for name in self._names if (value := self._read(name))}
        return self._secrets

    def _read(self, name: str) -> bytes | None:
        try:
            return read_credential(self._folder, self._identity, name)
        except UnusableCredential:
            return None
