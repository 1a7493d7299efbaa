"""Chooses the injector for a rule's credential."""

from ebpf_egress.broker.credentials.header import BasicInjector, HeaderInjector
from ebpf_egress.broker.credentials.injector import Injector
from ebpf_egress.policy.credentials import Credential


def injector_for(credential: Credential) -> Injector:
    if credential.basic_user is not None:
        return BasicInjector(credential.header, credential.basic_user)
    return HeaderInjector(credential.header, credential.prefix)
