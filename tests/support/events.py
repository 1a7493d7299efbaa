"""These functions build events as the daemon writes them. A keyword replaces the field of that name."""

import textwrap
import time

from ebpf_egress.config.sources import Source
from ebpf_egress.model.events import (
    Charge,
    DecisionEvent,
    EventDestination,
    Narrowed,
    RunEnded,
    RunStarted,
    Widened,
)
from ebpf_egress.policy.load.assemble import assemble

HOSTILE = "\x1b]0;owned\x07\x9b2J\u202e\n<script>alert(1)</script>[bold]\"'"


def _about(run, agent="intake"):
    return {"run_id": run, "agent": agent, "identity": "user:alice"}


def decision(run="r-1", host="api.example.test", verdict="allow", port=443, **fields):
    usual = {
        "decision": verdict,
        "reason": "allowed" if verdict == "allow" else "host-not-allowed",
        "layer": "connect",
        "protocol": "tcp",
        "destination": EventDestination(host, "203.0.113.10", port),
        "debit": Charge(),
    }
    return DecisionEvent(**_about(run) | usual | fields)


def total(host, bytes_out, port=443, counted=True):
    return {"host": host, "ip": None, "port": port, "bytes_out": bytes_out, "counted": counted}


def ended(run="r-1", state="completed", destinations=(), limit=10_000, **fields):
    usual = {
        "state": state,
        "reason": None,
        "budget": {
            "bytes_out": {"used": sum(row["bytes_out"] for row in destinations), "limit": limit},
            "destinations": {"used": sum(row["counted"] for row in destinations), "limit": 5},
            "window": {"used": 12.5, "limit": 1800},
        },
        "destinations": list(destinations),
        "denied": [],
        "denials": 0,
        "refused": None,
        "exit_status": None,
    }
    return RunEnded(**_about(run) | usual | fields)


def policy(contract):
    sources = [Source("contract.yaml", textwrap.dedent(contract).encode())]
    return assemble({"contracts": ["contract.yaml"]}, lambda _: sources, time.time())


def _with_policy(policy, run):
    return _about(run, policy.agent) | {"policy": policy.to_stored(), "policy_hash": policy.hash}


def started(policy, run="r-1", **fields):
    usual = {"on_terminal": "kill", "observe": False, "task": None, "parent": None, "hook": "run"}
    return RunStarted(**_with_policy(policy, run) | usual | fields)


def narrowed(policy, run="r-1", **fields):
    """`policy` is the one in force afterwards, as it is for `widened`."""
    return Narrowed(**_with_policy(policy, run) | {"drop": [], "by": "agent", "uid": None} | fields)


def widened(policy, run="r-1", **fields):
    usual = {"by": "dana", "ticket": "OPS-7", "uid": 0, "expires_at": None, "rules": (), "budget": {}}
    return Widened(**_with_policy(policy, run) | usual | fields)
