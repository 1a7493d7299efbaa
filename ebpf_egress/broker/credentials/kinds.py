"""Chooses the injector for a rule's credential."""

from ebpf_egress.broker.credentials.header import BasicInjector, HeaderInjector
from ebpf_egress.broker.credentials.injector import Injector
from ebpf_egress.broker.credentials.target import PathInjector, QueryInjector
from ebpf_egress.broker.http.messages import Refused
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.credentials import Credential


def injector_for(credential: Credential) -> Injector:
    if credential.query:
        return QueryInjector(credential.query.encode())
    if credential.path:
        return PathInjector(credential.path)
    if credential.sigv4 or credential.client_cert:
        raise Refused(Reason.CREDENTIAL_UNAVAILABLE)
    if credential.basic_user is not None:
        return BasicInjector(credential.header, credential.basic_user)
    return HeaderInjector(credential.header, credential.prefix)
