"""Lists the connections that a run has open through the kernel alone. The broker lists its own."""

from ipaddress import IPv6Address

from ebpf_egress.model.events import DecisionEvent, EventDestination, FlowAtEnd
from ebpf_egress.runs.decisions import name_at
from ebpf_egress.runs.run import Run
from ebpf_egress.runs.sandbox import Sandbox

MAX_CONTACTS = 4096


def note_contact(run: Run, event: DecisionEvent) -> None:
    """The kernel keeps no time for a connection, so the first contact with its destination stands for it."""
    to = event.destination
    if len(run.first_contacts) < MAX_CONTACTS:
        run.first_contacts.setdefault((to.host or to.ip, to.port), (event.ts, event.rule or None))


def kernel_flows(sandbox: Sandbox) -> list[FlowAtEnd]:
    """Call this before the sandbox is killed or its flows are reset."""
    run, flows = sandbox.run, []
    for connection in sandbox.open_connections():
        packed, port = connection.end(remote=True)
        address = IPv6Address(packed)
        ip = str(address.ipv4_mapped or address)
        host = name_at(run, ip)
        began, rule = run.first_contacts.get((host or ip, port), (None, None))
        if connection.acknowledged is not None:
            to = EventDestination(host, ip, port)
            flows.append(
                FlowAtEnd(destination=to, started_at=began, bytes_out=connection.acknowledged, rule=rule)
            )
    return flows
