"""What the client sends without msgspec is what the daemon reads with it."""

from pathlib import Path

import pytest

from ebpf_egress import client
from ebpf_egress.client import calls
from ebpf_egress.model import control
from ebpf_egress.node.control import parse_request

FLAGS = {"allow": ["a.test"], "max_bytes": 5}
GIVEN = control.RemoteAuthorization("b", "t", "p", {"window": "1h"})
SENT = {
    control.LaunchCall: (lambda: calls.launch(FLAGS), [FLAGS]),
    control.AttachCall: (
        lambda: calls.attach(
            FLAGS,
            cgroup="/c",
            interface="i",
            pid=7,
            processes="/p",
            sandbox={"pod": "p"},
            reauthorize_command="r",
            authorization=GIVEN,
        ),
        [FLAGS, "/c", "i", 7, "/p", {"pod": "p"}, "r", GIVEN],
    ),
    control.OpenCall: (lambda: calls.open_run(FLAGS), [FLAGS]),
    control.TrustCall: (lambda: calls.trust(within="r"), ["r"]),
    control.StatusCall: (lambda: client.status("r", all=True), ["r", True]),
    control.NetworkCall: (lambda: calls.network(7), [7]),
    control.HealthCall: (calls.health, []),
    control.KubernetesReportCall: (lambda: calls.report_kubernetes(["a"]), [["a"]]),
    control.ExamineCall: (calls.examine, []),
    control.WaitCall: (lambda: client.wait("r", 2), ["r", False, 2]),
    control.FinishCall: (lambda: calls.finish("r", exit_status=3, follow=True), ["r", 3, True]),
    control.RevokeCall: (lambda: client.revoke("r"), ["r"]),
    control.DetachCall: (lambda: client.detach("r"), ["r"]),
    control.NarrowCall: (lambda: client.narrow("r", "web"), ["r", ["web"]]),
    control.WidenCall: (
        lambda: client.widen("r", by="b", ticket="t", allow=("a.test",), duration=60),
        ["r", {"allow": ["a.test"], "contracts": []}, "b", "t", "60"],
    ),
    control.ReauthorizeCall: (
        lambda: calls.reauthorize("r", FLAGS, by="b", ticket="t"),
        ["r", "b", "t", FLAGS],
    ),
    control.PendingCall: (lambda: calls.pending("r"), ["r"]),
    control.ApproveCall: (
        lambda: calls.approve("d", by="b", ticket="t", once=True, duration="1h"),
        ["d", "b", "t", True, "1h"],
    ),
    control.RejectCall: (lambda: calls.reject("d", by="b", ticket="t"), ["d", "b", "t"]),
    control.ReconcileCall: (lambda: client.reconcile("r"), ["r"]),
    control.AlertCall: (lambda: calls.alert("k", "m"), ["k", "m"]),
    control.HandoverCall: (lambda: calls.request_handover(None), []),
    control.UninstallCall: (lambda: calls.uninstall(True), [True]),
}


@pytest.mark.parametrize("kind", control.AnyCall.__args__)
def test_each_call_arrives_as_it_was_meant(daemon, kind):
    send, fields = SENT[kind]
    daemon.answer({"result": None})
    send()
    assert parse_request(daemon.lines[0]).call == kind(*fields)


def test_attach_takes_paths_and_a_single_value_for_a_list(daemon, tmp_path):
    (contract := tmp_path / "c.yaml").write_bytes(b"agent: a")
    daemon.answer({"result": None})
    client.attach(cgroup=Path("/c"), contracts=contract, allow="a.test", window=60)
    call, files, *_ = parse_request(daemon.lines[0])
    given = {flag: value for flag, value in call.flags.items() if value}
    assert (call.cgroup, given) == ("/c", {"contracts": [str(contract)], "allow": ["a.test"], "window": 60})
    assert files == {str(contract): [(str(contract), b"agent: a")]}


def test_a_handover_with_no_daemon_up_is_no_error(daemon):
    assert calls.request_handover(daemon.config) is None
