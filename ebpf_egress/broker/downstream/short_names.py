"""Finds the full name of a host that a client named without its search domain, as in `curl http://search/`."""

from ebpf_egress.broker.connection import DownstreamConnection
from ebpf_egress.broker.http.messages import RequestHead
from ebpf_egress.model.reasons import Reason
from ebpf_egress.policy.decide.reach import name_decision
from ebpf_egress.policy.names import ANY_HOST, is_address


def full_name(connection: DownstreamConnection, host: str) -> str:
    """Give the name that the sandbox resolved to this connection's address, if `host` is short for it.

    A host that a rule names or that is denied is never short for another. Under `**`, only one label is.
    """
    names = connection.destination.names
    if len(names) == 1 and names[0] == host:
        return host
    prefix = f"{host}."
    full = next((name for name in names if name.startswith(prefix)), None)
    if full is None or is_address(host):
        return host
    decision = name_decision(connection.run.policy, host, connection.run.now())
    if rule := decision.rule:
        return full if "." not in host and any(to.host == ANY_HOST for to in rule.destinations) else host
    return full if decision.reason is Reason.HOST_NOT_ALLOWED else host


def complete_host(connection: DownstreamConnection, request: RequestHead) -> None:
    """The origin gets the full name too, since the short one could select another site at its address."""
    if (full := full_name(connection, request.host)) != request.host:
        _, colon, port = request.authority.partition(b":")
        request.host, request.authority = full, full.encode() + colon + port
