"""Adds a run's credentials to its requests, and arranges for the responses to be masked."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ebpf_egress.broker.credentials.aws_chunked import ChunkSigner, SignedBody
from ebpf_egress.broker.credentials.header import remove_headers
from ebpf_egress.broker.credentials.kinds import InjectionPlan, plan_for
from ebpf_egress.broker.credentials.limits import MASKED_HOSTS
from ebpf_egress.broker.credentials.masking import MaskedListener, MaskedResponse, asking_for_readable
from ebpf_egress.broker.credentials.secrets import RunSecrets
from ebpf_egress.broker.credentials.streams import Mask
from ebpf_egress.broker.credentials.tokens import TokenCache
from ebpf_egress.broker.http.interfaces import UpstreamSide
from ebpf_egress.broker.http.messages import Refused, RequestHead
from ebpf_egress.broker.transport.scheduler import FairScheduler
from ebpf_egress.broker.upstream.pool import UpstreamConnection
from ebpf_egress.config.secret_formats import aws_keys
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.worker import IssuedToken
from ebpf_egress.policy import names
from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.effective import Policy

if TYPE_CHECKING:
    from ebpf_egress.broker.credentials.finder import Report

OWN_CREDENTIAL = {"own": "agent"}

_aws_keys = lru_cache(maxsize=64)(aws_keys)


class Presentation:
    """This is one request as it goes upstream, and what has been put into it."""

    owners: dict[str, str] | None = None
    """This says whose each injected credential is, by its name."""
    tokens: tuple[IssuedToken, ...] = ()
    signature: tuple[str, bytes] | None = None
    chunk_signer: ChunkSigner | None = None

    def __init__(self, head: RequestHead, report: "Report") -> None:
        self.head, self.report = head, report


class CredentialStore:
    def __init__(
        self, folder: str, tokens: TokenCache, scheduler: FairScheduler, on_masked: Callable[[str, str], None]
    ) -> None:
        """`on_masked` is given a credential's name and the host that echoed it, once for each pair."""
        self._tokens, self._scheduler, self._on_masked = tokens, scheduler, on_masked
        self._secrets = RunSecrets(folder, tokens)
        self._identity: str | None = None
        self._patterns: set[str] = set()
        self._reports: dict[str, Report | None] = {}  # A host whose responses are not masked has None.
        self._plans: dict[int, InjectionPlan] = {}
        self._reported: set[tuple[str, str]] = set()
        self.each_second = self._secrets.each_second
        self.values = self._secrets.values
        """This gives every secret that the run could be given, so that bodies and paths can be searched."""

    def adopt(self, policy: Policy) -> None:
        self._identity = policy.identity
        self._secrets.adopt(policy)
        injecting = (r for r in policy.rules + policy.dropped if r.credential and r.credential.name)
        self._patterns.update(to.written.host for rule in injecting for to in rule.destinations)
        self._reports.clear()
        self._plans.clear()

    def must_wait(self, credential: Credential) -> bool:
        """Say whether a token has to be fetched before this credential can be presented."""
        tokens = self._tokens
        return bool(tokens.names) and any(
            name in tokens.names and not tokens.usable(name, self._identity) for name in credential.names
        )

    async def wait(self, credential: Credential) -> None:
        for name in credential.names:
            if name in self._tokens.names:
                await self._tokens.wait(name, self._identity)

    def present(
        self, request: RequestHead, credential: Credential | None, body: list[bytes] | None
    ) -> Presentation | None:
        """Leave the given request unchanged, or raise `Refused`. `body` is None unless all of it is held.

        Return None if the request's host is one that no credential goes to.
        """
        report = (
            (self._reports.get(request.host) or self._report_for(request.host)) if self._patterns else None
        )
        if report is None and credential and credential.name:  # The rule was approved for one request.
            report = partial(self._report, request.host)
        if report is None:
            return None
        presentation = Presentation(asking_for_readable(request), report)
        if credential and credential.name:
            if request.scheme != "https":
                raise Refused(Reason.CREDENTIAL_NOT_ALLOWED)
            presentation.head = presentation.head.copy()
            self._inject(presentation, credential, body)
        return presentation

    def send(
        self,
        presentation: Presentation,
        listener: MaskedListener,
        upstream: UpstreamConnection,
        head: bytes,
    ) -> UpstreamSide:
        """Begin the request, with masking and any signing of chunks between `listener` and the origin."""
        side: UpstreamSide
        request = presentation.head
        if finder := self._secrets.finder():
            mask: Mask = partial(finder.masked, presentation.report)
            if presentation.signature:
                mask = partial(_without_signature, mask, presentation.report, *presentation.signature)
            side = masked = MaskedResponse(listener, request, finder, mask, self._scheduler)
            masked.side = upstream.send(masked, request, head)
        else:
            side = upstream.send(listener, request, head)
        signer = presentation.chunk_signer
        return SignedBody(side, signer, listener.refuse) if signer else side

    def rejected(self, presentation: Presentation) -> None:
        """The origin answered 401."""
        for token in presentation.tokens:
            self._tokens.reject(token)

    def _inject(self, presentation: Presentation, credential: Credential, body: list[bytes] | None) -> None:
        # Hashing a credential is slow. The entry keeps its credential alive, so the id is not used again.
        if id(credential) not in self._plans:
            self._plans[id(credential)] = plan_for(credential)
        head, (removed, steps) = presentation.head, self._plans[id(credential)]
        remove_headers(head, removed)
        owners = presentation.owners = {}
        for name, part, injector in steps:
            secret = self._secrets.secret(part)
            if secret is None:
                raise Refused(Reason.CREDENTIAL_UNAVAILABLE)
            owners[name] = secret.owner
            if secret.token:
                presentation.tokens += (secret.token,)
            if injector:
                injector.inject(head, secret.value)
            elif part.sigv4:
                keys = _aws_keys(secret.value)
                try:
                    from ebpf_egress.broker.credentials.sigv4 import sign
                except ImportError:  # The health check names the extra that is missing.
                    raise Refused(Reason.CREDENTIAL_UNAVAILABLE) from None
                if keys.expiration is not None and keys.expiration <= time.time():
                    raise Refused(Reason.CREDENTIAL_UNAVAILABLE)
                signature, presentation.chunk_signer = sign(head, part.sigv4, keys, body)
                presentation.signature = name, signature
            else:
                head.client_certificate = secret.value

    def _report_for(self, host: str) -> "Report | None":
        if host not in self._reports:
            if len(self._reports) >= MASKED_HOSTS:
                self._reports.clear()
            is_masked = any(names.covers(pattern, host) for pattern in self._patterns)
            self._reports[host] = partial(self._report, host) if is_masked else None
        return self._reports[host]

    def _report(self, host: str, name: str) -> None:
        if (name, host) not in self._reported and len(self._reported) < MASKED_HOSTS:
            self._reported.add((name, host))
            self._on_masked(name, host)


def _without_signature(mask: Mask, report: "Report", name: str, signature: bytes, data: bytes) -> bytes:
    """With its signature, the agent could repeat a request from outside the sandbox."""
    if signature not in data:
        return mask(data)
    report(name)
    return mask(data.replace(signature, b"*" * len(signature)))
