"""Checks that the broker can get each credential that a run's rules would inject."""

import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

from ebpf_egress.config import secret_formats
from ebpf_egress.config.credential_files import NearMiss, UnusableCredential, read_credential
from ebpf_egress.config.secret_formats import SecretFormat
from ebpf_egress.errors import InvalidInput
from ebpf_egress.node.credentials.issuer import TokenIssuer
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.policy.effective import Policy
from ebpf_egress.runs.run import Run

_Needs = frozenset[tuple[str, SecretFormat]]
_REFUSED = ", so the requests that need it are refused"
_RESPELL = "spell the identity as its folder is spelt, or give it a file of its own"
_REWRITE = {
    "text": "write the secret to that file, on one line",
    "aws": "write the JSON of AWS's credential_process to that file",
    "pem": "write the private key and its certificate chain to that file",
}


class _NeededCredentials(NamedTuple):
    """The names hold until the run's policy changes or one of its rules expires."""

    version: tuple[int, float | None]
    names: _Needs


class CredentialCheck:
    def __init__(self, folder: str, issuer: TokenIssuer) -> None:
        self._folder, self._issuer = folder, issuer
        self._needs: dict[int, _NeededCredentials] = {}  # by the run's number

    def findings(self, runs: Iterable[Run]) -> Iterator[HealthFinding]:
        users: dict[tuple[str | None, str, SecretFormat], list[str]] = {}
        needs = {}
        for run in runs:
            if run.active:
                needs[run.number] = needed = self._needed_by(run)
                for name, format in needed.names:
                    users.setdefault((run.policy.identity, name, format), []).append(run.id)
        self._needs = needs

        # Identities that share a file share its finding, so that one cause raises one alert.
        found: dict[str, tuple[HealthFinding, list[str]]] = {}
        for need, ids in users.items():
            if finding := self._finding(*need):
                found.setdefault(finding.subject, (finding, []))[1].extend(ids)
        for finding, ids in found.values():
            who = f"run {ids[0]}" + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")
            yield finding._replace(cause=f"{finding.cause} ({who})")

    def warnings(self, policy: Policy, now: float) -> list[str]:
        """Say what is wrong with the credentials of a run that is starting."""
        found = (self._finding(policy.identity, *need) for need in sorted(_needs(policy, now)))
        return [str(finding) for finding in found if finding]

    def refuse_near_miss(self, policy: Policy) -> None:
        for name in sorted(set(policy.budget.credentials) - self._issuer.sources.keys()):
            try:
                read_credential(self._folder, policy.identity, name, "text")
            except NearMiss as error:
                raise InvalidInput(f"{error}; {_RESPELL}") from None
            except UnusableCredential:
                continue  # The run may not need it before it is mended.

    def _finding(self, identity: str | None, name: str, format: SecretFormat) -> HealthFinding | None:
        if format == "aws" and find_spec("botocore") is None:
            cause = f'signing with "{name}" needs botocore{_REFUSED}'
            return HealthFinding("fail", cause, "install ebpf-egress[aws]", "botocore")
        if name in self._issuer.sources:
            return self._source_finding(identity, name, format)
        try:
            secret = read_credential(self._folder, identity, name, format)
        except UnusableCredential as error:
            remedy = _RESPELL if isinstance(error, NearMiss) else _REWRITE[format]
            return HealthFinding("fail", f"{error}{_REFUSED}", remedy, error.path)
        expiration = secret_formats.aws_keys(secret.value).expiration if format == "aws" else None
        if expiration is not None and expiration <= time.time():
            cause = f"the credential file {secret.path} has expired{_REFUSED}"
            return HealthFinding("fail", cause, "renew it, or give it a source in the settings", secret.path)
        if format == "text" and secret.warning:
            return HealthFinding("warn", secret.warning, "keep only the secret in it", secret.path)
        return None

    def _source_finding(self, identity: str | None, name: str, format: SecretFormat) -> HealthFinding | None:
        problem, token = self._issuer.latest(name, identity)
        if token and not problem:
            try:
                secret_formats.check(token.value, format)
            except ValueError as error:
                problem = f"its answer {error}"
        if not problem:
            return None
        cause = f'the source of the credential "{name}" fails: {problem}'
        return HealthFinding("fail", cause, "mend it, and the next request tries again", f"source {name}")

    def _needed_by(self, run: Run) -> _NeededCredentials:
        version, known = (run.revision, run.next_expiry), self._needs.get(run.number)
        if known and known.version == version:
            return known
        return _NeededCredentials(version, _needs(run.policy, run.now()))


def _needs(policy: Policy, now: float) -> _Needs:
    used = (rule.credential for rule in policy.rules if rule.credential and rule.live(now))
    parts = (part for credential in used for part in credential.injected)
    return frozenset(
        (p.name, p.secret_format) for p in parts if p.name and p.name in policy.budget.credentials
    )
