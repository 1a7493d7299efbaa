"""These tests share a link with another tool's programs, by tcx and by clsact."""

import ctypes
import os
import socket
import struct
import sys

import pytest

from ebpf_egress.errors import EgressError
from ebpf_egress.kernel import libbpf
from ebpf_egress.kernel.links import attachment
from ebpf_egress.kernel.links.attachment import Side
from ebpf_egress.lab import wait_for
from tests.support.internals import out_of_descriptors
from tests.system.link.helpers import (
    BY_CLSACT,
    ECHO,
    PORT,
    UNLISTED,
    Run,
    assert_refused,
    echo,
    exchange,
    resolve,
)

PASS, DROP = 0, 2  # either keeps the packet from the programs that come after
SCHED_CLS, XDP = 3, 6
XDP_PASS = 2


@pytest.fixture(params=["clsact", "tcx"] if attachment.has_tcx() else ["clsact"])
def way(request):
    return request.param


@pytest.fixture
def lab(lab, way):
    if way == "clsact":
        lab.program = [sys.executable, "-c", BY_CLSACT]
    lab.world.place("echo.test", ECHO)
    lab.world.tcp(None, PORT, address=UNLISTED)
    return lab


class OtherTool:
    def __init__(self, lab, guest, way):
        self._lab, self._name, self._tcx, self._programs = lab, guest.interface, way == "tcx", []
        with lab.netlink() as ip:
            self._index = ip.link_lookup(ifname=self._name)[0]

    def add(self, verdict, side=Side.FROM_GUEST, priority=1):
        """Attach a program that gives this verdict, as far forward as it can go."""
        program = self._load(SCHED_CLS, verdict)
        with self._lab.netlink() as ip:
            if self._tcx:
                libbpf.attach(program, self._index, side.value[0], attachment.BEFORE)
                return
            if "clsact" not in self.tc("qdisc", "show"):
                ip.tc("add", "clsact", self._index)
            place = {"parent": side.value[1], "prio": priority}
            ip.tc("add-filter", "bpf", self._index, 1, **place, fd=program, name="other", direct_action=True)

    def add_xdp(self):
        with self._lab.netlink() as ip:
            ip.link("set", index=self._index, xdp_fd=self._load(XDP, XDP_PASS))

    def remove_all(self, side):
        if not self._tcx:
            self.tc("filter", "del", "ingress" if side is Side.FROM_GUEST else "egress")
            return
        with self._lab.entered():
            for number in libbpf.attached(self._index, side.value[0]):
                self._programs.append(libbpf.open_program(number))
                libbpf.detach(self._programs[-1], self._index, side.value[0])

    def count(self, side=Side.FROM_GUEST):
        """Return how many programs are on that side, whoever attached them."""
        if not self._tcx:
            return self.tc("filter", "show", "ingress" if side is Side.FROM_GUEST else "egress").count(
                "handle"
            )
        with self._lab.entered():
            return len(libbpf.attached(self._index, side.value[0]))

    def tc(self, thing, verb, *words):
        return self._lab.run("tc", thing, verb, "dev", self._name, *words, check=True).stdout

    def close(self):
        for program in self._programs:
            os.close(program)

    def _load(self, kind, verdict):
        code = struct.pack("<BBhiBBhi", 0xB7, 0, 0, verdict, 0x95, 0, 0, 0)  # r0 = verdict; exit
        load = libbpf.library().bpf_prog_load
        self._programs.append(libbpf.checked(load(kind, b"other", b"GPL", code, ctypes.c_size_t(2), None)))
        return self._programs[-1]


@pytest.fixture
def guest(node):
    return node.guest()


@pytest.fixture
def other(node, guest, way, keep):
    return keep(OtherTool(node, guest, way))


def is_up(lab, guest):
    with lab.netlink() as ip:
        return ip.link("get", ifname=guest.interface)[0]["state"] == "up"


@pytest.mark.parametrize("priority", [1, 2])
def test_we_run_before_another_tools_filter_and_leave_it_there(node, guest, other, priority):
    other.add(PASS, priority=priority)
    assert echo(guest, UNLISTED) == b"hello"
    run = Run.on(node, guest.interface, [f"tcp://echo.test:{PORT}"])
    assert resolve(guest, "echo.test") == [ECHO]
    assert echo(guest) == b"hello"
    assert_refused(guest)
    assert other.count() == 2
    run.call("finish")
    run.call("detach")
    assert (other.count(), other.count(Side.TO_GUEST)) == (1, 0)
    assert echo(guest, UNLISTED) == b"hello"


def test_what_we_pass_is_still_the_other_tools_to_drop(node, guest, other, world):
    assert echo(guest) == b"hello"
    other.add(DROP)
    run, witness = Run.on(node, guest.interface), world.witness()
    with pytest.raises(TimeoutError):
        guest.connect(ECHO, PORT, timeout=0.2)  # A dropped SYN gets no answer to wait for.
    assert_refused(guest)
    assert run.status()["budget"]["destinations"]["used"] == 1
    assert witness.packets(ECHO) == []


@pytest.mark.parametrize("side", Side)
@pytest.mark.parametrize("loss", ["removed", "shadowed"])
def test_losing_our_place_ends_the_run_and_we_close_the_link(
    node, guest, other, world, packet_socket, side, loss
):
    run = Run.on(node, guest.interface)
    if loss == "removed":
        other.remove_all(side)
    else:
        other.add(PASS, side)
    assert run.ending() == ("revoked", "displaced")
    witness, inside = world.witness(), packet_socket(guest)
    assert_refused(guest)
    assert_refused(guest, ECHO)
    assert witness.packets() == []
    with node.socket(kind=socket.SOCK_DGRAM) as sock:
        sock.sendto(b"<inbound>", (guest.address, PORT))
    assert_refused(guest)
    assert inside.frames(b"<inbound>") == []
    assert other.count(side) == (1 if loss == "removed" else 2)


def test_a_loss_while_the_daemon_is_out_of_descriptors_is_found_afterwards(node, guest, other):
    run = Run.on(node, guest.interface)
    with out_of_descriptors(node):
        other.remove_all(Side.FROM_GUEST)
    assert run.ending() == ("revoked", "displaced")
    wait_for(other.count, "our hook to be put back")
    assert_refused(guest)


def test_a_link_on_which_we_cannot_be_first_again_is_taken_down(node, guest, other):
    run = Run.on(node, guest.interface)
    other.add_xdp()
    assert run.ending() == ("revoked", "displaced")
    assert not is_up(node, guest)


def test_a_link_on_which_we_cannot_be_first_is_refused_and_left_as_it_was(node, guest, other):
    other.add_xdp()
    with pytest.raises(EgressError, match=f"cannot be first on {guest.interface}: it has an XDP program"):
        Run.on(node, guest.interface)
    assert echo(guest, UNLISTED) == b"hello"


def test_a_filter_of_another_kind_is_passed_by_tcx_and_stops_clsact(node, guest, other, way):
    other.tc("qdisc", "add", "clsact")
    other.tc("filter", "add", "ingress", "prio", "1", "u32", "match", "u32", "0", "0", "classid", "1:1")
    if way == "tcx":
        Run.on(node, guest.interface)
        assert_refused(guest)
    else:
        with pytest.raises(EgressError, match="another filter has priority 1"):
            Run.on(node, guest.interface)
    assert "u32" in other.tc("filter", "show", "ingress")


def test_a_new_daemon_takes_over_the_hooks_and_finds_those_that_were_lost(node, way, keep):
    kept, lost = node.guest(), node.guest()
    kept_run, lost_run = Run.on(node, kept.interface), Run.on(node, lost.interface)
    flow = keep(kept.connect(ECHO, PORT))
    node.kill_daemon()
    for side in Side:
        keep(OtherTool(node, lost, way)).remove_all(side)
    assert echo(lost, UNLISTED) == b"hello"
    node.start_daemon()
    assert lost_run.ending() == ("revoked", "displaced")
    assert_refused(lost)
    assert exchange(flow) == b"hello"
    assert kept_run.status()["state"] == "active"
    assert OtherTool(node, kept, way).count() == 1
