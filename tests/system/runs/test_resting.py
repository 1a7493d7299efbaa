"""On a node with many runs, idle ones are not looked at. Nothing that happens to one is noticed any later."""

import json
import sys
import time
from datetime import UTC, datetime

import pytest

from ebpf_egress import client
from ebpf_egress.lab import wait_for

# With none looked at in turn, whatever is noticed was noticed for its own cause.
NONE_IN_TURN = """
import runpy
from ebpf_egress.runs import resting
resting.IN_TURN = 0
rest = resting.RestingSandboxes.rest
def noted(self, sandbox, until):
    rest(self, sandbox, until)
    print("looked at", sandbox.run.id, flush=True)
resting.RestingSandboxes.rest = noted
runpy.run_module("ebpf_egress", run_name="__main__")
"""
SEND = "import socket; socket.create_connection(('drop.test', 9000)).sendall(bytes(900))"


@pytest.fixture
def node(lab):
    commands, lab.program = lab.program, [sys.executable, "-c", NONE_IN_TURN]
    lab.start_daemon()
    lab.program = commands
    return lab


def attach(node, name, **flags):
    cgroup = node.cgroup()
    flags = {"allow": ["tcp://drop.test:9000"], **flags}
    client.attach(cgroup=cgroup, id=name, config=str(node.config), **flags)
    wait_for(lambda: looks(node, name), "the first look")
    return cgroup


def looks(node, name):
    return node.daemon_log.read_text().count(f"looked at {name}\n")


def test_a_resting_run_is_woken_by_its_ledger_its_cgroups_removal_and_its_times(node):
    node.world.sink("drop.test", 9000)
    attach(node, "idle")
    sender, removed = attach(node, "sender", max_bytes=1000), attach(node, "removed")
    expiry = datetime.fromtimestamp(time.time() + 5, UTC).isoformat()
    rule = {"id": "brief", "destination": "a.test", "expires_at": expiry}
    contract = node.write("brief.yaml", json.dumps({"version": 1, "agent": "a", "rules": [rule]}))
    attach(node, "expiring", contracts=[contract], allow=None)
    attach(node, "short", window="5s")

    node.run(sys.executable, "-c", SEND, cgroup=sender, check=True)
    node.wait_event(event="alert", run_id="sender", dimension="bytes_out")
    removed.rmdir()
    assert node.wait_event(event="run_ended", run_id="removed")["state"] == "completed"
    assert node.wait_event(event="rule_expired", run_id="expiring")["rule"] == "brief"
    alert = node.wait_event(event="alert", run_id="short", dimension="window")
    assert node.wait_event(event="run_ended", run_id="short")["state"] == "expired" and alert["used"] >= 4
    assert looks(node, "idle") <= 2
