"""Checks that the broker can read each credential that an active run's rules would inject."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpf_egress.config.credential_files import UnusableCredential, read_credential
from ebpf_egress.node.health.findings import HealthFinding
from ebpf_egress.runs.run import Run


class _NeededCredentials(NamedTuple):
    """The names hold until the run's policy changes or one of its rules expires."""

    version: tuple[int, float | None]
    names: frozenset[str]


class CredentialCheck:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._needs: dict[int, _NeededCredentials] = {}  # by the run's number

    def findings(self, runs: Iterable[Run]) -> Iterator[HealthFinding]:
        users: dict[tuple[str | None, str], list[str]] = {}
        needs = {}
        for run in runs:
            if run.active:
                needs[run.number] = needed = self._needed_by(run)
                for name in needed.names:
                    users.setdefault((run.policy.identity, name), []).append(run.id)
        self._needs = needs

        # Identities that share a file share its finding, so that one cause raises one alert.
        broken: dict[str, tuple[UnusableCredential, list[str]]] = {}
        for (identity, name), ids in users.items():
            try:
                read_credential(self._folder, identity, name)
            except UnusableCredential as error:
                broken.setdefault(error.path, (error.with_traceback(None), []))[1].extend(ids)
        for path, (problem, ids) in broken.items():
            who = f"run {ids[0]}" + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")
            cause = f"{problem}, so the requests that need it are refused ({who})"
            yield HealthFinding("fail", cause, "write the secret to that file, on one line", path)

    def _needed_by(self, run: Run) -> _NeededCredentials:
        version, known = (run.revision, run.next_expiry), self._needs.get(run.number)
        if known and known.version == version:
            return known
        policy, now = run.policy, run.now()
        named = {
            n for rule in policy.rules if rule.credential and rule.live(now) for n in rule.credential.names
        }
        return _NeededCredentials(version, frozenset(policy.budget.credentials) & named)
