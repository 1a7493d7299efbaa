"""Works out, once for each rule, how its credentials are put into a request."""

from typing import NamedTuple

from ebpf_egress.broker.credentials.header import BasicInjector, HeaderInjector
from ebpf_egress.broker.credentials.injector import Injector
from ebpf_egress.broker.credentials.target import PathInjector, QueryInjector
from ebpf_egress.policy.credentials import Credential


class InjectionPlan(NamedTuple):
    removed_headers: frozenset[bytes]
    steps: list[tuple[str, Credential, Injector | None]]
    """A signature and a client certificate have no injector. The signature is last, as it covers the rest."""


def plan_for(credential: Credential) -> InjectionPlan:
    removed = frozenset(name.replace("_", "-").encode() for name in credential.removed_headers)
    parts = sorted(credential.injected, key=lambda part: part.sigv4 is not None)
    return InjectionPlan(removed, [(part.name or "", part, injector_for(part)) for part in parts])


def injector_for(credential: Credential) -> Injector | None:
    if credential.sigv4 or credential.client_cert:
        return None
    if credential.query:
        return QueryInjector(credential.query.encode())
    if credential.path:
        return PathInjector(credential.path)
    if credential.basic_user is not None:
        return BasicInjector(credential.header.encode(), credential.basic_user.encode())
    return HeaderInjector(credential.header.encode(), credential.prefix.encode())
