"""The bytes in the ring buffer are read as plain values."""

import socket

import pytest

from ebpf_egress.kernel.events import KernelDecision, LedgerClosed, ResetWanted, UnreadableEvent, read_event
from ebpf_egress.kernel.structs import (
    CAddress,
    CEvent,
    CEventKind,
    CFlow,
    CLayer,
    CProcess,
    CSocketId,
    CTallyKey,
    CTallyKind,
    pack_address,
)
from ebpf_egress.kernel.tables import FlowPath
from ebpf_egress.kernel.tallies import read_key
from ebpf_egress.model.events import Process
from ebpf_egress.model.reasons import Reason


def read(**fields):
    return read_event(bytes(CEvent(**fields)))


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
def test_a_contact_has_its_destination_process_and_debit(address):
    flow = CFlow(run=1, address=CAddress.of(address), port=443, protocol=6, name=2, rule=3)
    flow.process = CProcess(40, b"curl\xff")
    event = read(
        kind=CEventKind.CONTACT, at=5, layer=CLayer.TLS, flow=flow, bytes=7, bytes_used=8, destinations_used=9
    )
    assert event == KernelDecision(
        run=1,
        at=5,
        denied=False,
        reason=Reason.ALLOWED,
        layer="tls",
        inbound=False,
        name=2,
        server_name=None,
        address=address,
        port=443,
        protocol=6,
        rule=3,
        process=Process(40, "curl\\xff"),
        bytes_out=7,
        bytes_used=8,
        destinations_used=9,
    )


def test_what_the_hook_did_not_know_is_none():
    event = read(kind=CEventKind.DENIAL, flow=CFlow(path=FlowPath.INBOUND))
    assert (event.address, event.process, event.inbound) == (None, None, True)


def test_a_denial_gives_the_key_of_its_tally():
    where = {"run": 1, "name": 12345, "address": CAddress.of("192.0.2.1"), "port": 443, "protocol": 6}
    why = {"reason": Reason.SERVER_NAME_MISMATCH, "layer": CLayer.TLS}
    event = read(kind=CEventKind.DENIAL, flow=CFlow(**where), server_name=b"other.test", **why)
    assert (event.denied, event.server_name) == (True, "other.test")
    assert event.denial_key in {read_key(CTallyKey(kind=CTallyKind.DENIAL, **where, **why))}


def test_a_reset_names_its_socket():
    remote = CAddress.of("2001:db8::1")
    identity = CSocketId(family=socket.AF_INET6, remote=remote, remote_port=443)
    event = read(kind=CEventKind.RESET, flow=CFlow(run=4), socket=identity)
    assert isinstance(event, ResetWanted)
    assert (event.run, event.socket.end(remote=True)) == (4, (pack_address("2001:db8::1"), 443))


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"kind": CEventKind.ENDED}, LedgerClosed),
        ({"kind": CEventKind.DENIAL, "reason": 255}, UnreadableEvent),
        ({"kind": CEventKind.DENIAL, "layer": 255}, UnreadableEvent),
    ],
)
def test_an_end_or_a_decision_of_a_later_release_names_only_its_run(fields, kind):
    event = read(flow=CFlow(run=4), **fields)
    assert (type(event), event.run) == (kind, 4)
