"""Each brokered request is on record before it leaves, and the records add up to the kernel's ledger."""

import os
import signal

import pytest

from ebpf_egress.lab import Reply, wait_for
from tests.system.broker.helpers import WRITES, Client, broker_pids, read_until
from tests.system.operator.helpers import egress_json

HEAD = b"POST /%b HTTP/1.1\r\nHost: far.test\r\n%b\r\n\r\n"


def far_side(lab, listener):
    far = lab.site.cleanup.enter_context(listener.accept()[0])
    far.settimeout(30)
    return far


def finished(lab, agent):
    lab.egress("finish", agent.id, check=True)
    return egress_json(lab, "reconcile", agent.id)


@pytest.mark.parametrize("victim", ["daemon", "worker", "both"])
def test_requests_that_arrived_are_logged_once_whatever_is_killed(lab, world, victim):
    lab.start_daemon()
    quick, slow = world.http("quick.test"), world.listen(world.place("far.test"), 80)
    agent = Client(lab, [{"destination": ["http://far.test", "http://quick.test"], **WRITES}])
    warm = agent.http("http://quick.test")
    assert agent.ask("POST", "http://quick.test/logged", b"1", on=warm).status == 200
    agent.decisions(1)
    agent.connect("far.test", 80).sendall(
        HEAD % (b"unanswered", b"Content-Length: 50000") + b"x" * 49999 + b"$"
    )
    read_until(far_side(lab, slow), b"$")
    [worker] = broker_pids(lab)

    if victim == "worker":
        os.kill(worker, signal.SIGKILL)
    else:
        os.kill(lab.daemon_pid(), signal.SIGSTOP)
        assert agent.ask("POST", "http://quick.test/unread", b"2", on=warm).status == 200
        if victim == "both":
            os.kill(worker, signal.SIGKILL)
        lab.kill_daemon()
        lab.start_daemon()

    arrived = ["/unanswered", *(request.path for request in quick.requests)]
    logged = agent.decisions(len(arrived), decision="allow")
    result = finished(lab, agent)
    assert sorted(event["path"] for event in agent.decisions(0, decision="allow")) == sorted(arrived)
    assert next(event for event in logged if event["path"] == "/unanswered")["debit"]["bytes_out"] > 50_000
    assert (result["findings"], result["unaccounted_bytes"]) == ([], 0)
    wait_for(lambda: not list(lab.state_dir.glob("in-flight/*")), "the dead worker's file to go")


def test_streams_blocked_responses_and_flows_at_the_end(lab, world):
    lab.start_daemon()
    listener = world.listen(world.place("far.test"), 80)
    zips = world.http("zips.test", app=lambda _: Reply(b"PK", headers={"Content-Type": "application/zip"}))
    rules = [
        {"id": "far", "destination": "http://far.test", **WRITES},
        {
            "id": "zips",
            "destination": "http://zips.test",
            "capabilities": ["form-submission"],
            "justification": "x",
        },
    ]
    agent = Client(lab, rules, budget={"bytes_out": 20_000})

    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert agent.ask("POST", "http://zips.test/order", b"a=1", form).status == 403
    sent, blocked = agent.decisions(2)
    assert (zips.requests[0].body, sent["decision"], sent["rule"]) == (b"a=1", "allow", "zips")
    assert (blocked["stopped"], blocked["flow"], blocked["debit"]["bytes_out"]) == (
        "response",
        sent["flow"],
        0,
    )
    assert "the response to sent POST zips.test:80/order" in lab.egress("log", "--decision", "deny").stdout

    near = agent.connect("far.test", 80)
    near.sendall(HEAD % (b"stream", b"Transfer-Encoding: chunked") + b"5\r\nfirst\r\n")
    far = far_side(lab, listener)
    read_until(far, b"first")
    [start] = agent.decisions(1, path="/stream")
    near.sendall(b"1000\r\n" + b"x" * 4095 + b"$\r\n")
    read_until(far, b"$")
    agent.connect("zips.test", 80).sendall(
        b"POST / HTTP/1.1\r\nHost: zips.test\r\nContent-Type: %b\r\nContent-Length: 19000\r\n\r\na=%b"
        % (form["Content-Type"].encode(), b"1" * 18998)
    )

    end = lab.wait_event(event="run_ended")
    [rest], [flow] = lab.events(event="flow_sent"), end["open_flows"]
    assert (rest["flow"], flow["flow"], flow["path"]) == (start["flow"], start["flow"], "/stream")
    assert flow["bytes_out"] == start["debit"]["bytes_out"] + rest["debit"]["bytes_out"] > 4096
    assert flow["started_at"] <= start["ts"]
    result = egress_json(lab, "reconcile", agent.id)
    assert (result["findings"], result["unaccounted_bytes"], result["unused_rules"]) == ([], 0, [])
