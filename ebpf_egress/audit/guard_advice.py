"""Says what to do about a name that the address guard has kept from one of its addresses."""

from ipaddress import ip_network

from ebpf_egress.model.events import DecisionEvent
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide import guard
from ebpf_egress.policy.decide.synthetic import is_synthetic


def cause(host: str, address: str) -> str:
    if guard.is_guarded(address):
        return f"{host} resolves to {address}, which is a private or special address"
    return f"{host} resolves to {address}, which is the node's own or from the sandbox's own hosts file"


def remedy(host: str, address: str) -> str | None:
    """There is none for a cloud's metadata service and the like, which nobody should be advised to open."""
    if is_synthetic(address) or not guard.may_be_a_server(address):
        return None
    return f'if that address is expected, give the rule for {host} `networks: ["{ip_network(address)}"]`'


def sentence(host: str, address: str) -> str:
    return "; ".join(filter(None, (cause(host, address), remedy(host, address))))


def advise(event: DecisionEvent) -> None:
    """Give an event its cause and remedy, if the guard refused the address that it names."""
    host, address = event.destination.host, event.destination.ip
    if event.reason == Reason.ADDRESS_GUARD.slug and host and address and not is_synthetic(address):
        event.cause, event.remedy = cause(host, address), remedy(host, address)
