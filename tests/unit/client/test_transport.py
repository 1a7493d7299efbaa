import pytest

from ebpf_egress import client
from ebpf_egress.client import transport
from ebpf_egress.errors import DaemonDown, UnknownRun


def test_every_attempt_of_a_call_has_one_id_and_the_next_call_has_another(daemon):
    daemon.answer(None, None, {"result": 1}, {"result": 2})
    assert [client.widen("r", by="b", ticket="t", allow=["a.test"]) for _ in range(2)] == [1, 2]
    *attempts, later = daemon.requests
    assert attempts == [attempts[0]] * 3
    assert later["call_id"] != attempts[0]["call_id"]
    assert later["args"] == attempts[0]["args"]


def test_a_call_is_given_up_after_three_attempts(daemon):
    daemon.answer(None, None, None)
    with pytest.raises(DaemonDown, match="stopped before it answered"):
        client.revoke("r")
    assert len(daemon.requests) == 3


def test_a_file_that_the_daemon_asks_for_is_sent_under_the_same_id(daemon, tmp_path):
    (file := tmp_path / "c.yaml").write_bytes(b"\xff")
    daemon.answer({"need": str(file)}, {"result": None})
    transport.call("launch", flags={})
    first, second = daemon.requests
    assert second == first | {"files": {str(file): [[str(file), "\xff"]]}}


def test_an_error_keeps_its_class(daemon):
    daemon.answer({"error": "UnknownRun", "message": "there is no run"})
    with pytest.raises(UnknownRun, match="there is no run"):
        client.detach("r")


def test_no_daemon_is_started_unless_that_is_asked_for(daemon):
    with pytest.raises(DaemonDown, match="no daemon is running"):
        transport.call("trust")
