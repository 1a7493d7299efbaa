"""Events shaped as the daemon writes them."""

import textwrap
import time

from ebpf_egress.config.sources import Source
from ebpf_egress.policy.load.assemble import assemble

HOSTILE = "\x1b]0;owned\x07\x9b2J\u202e\n<script>alert(1)</script>[bold]\"'"


def decision(run="r-1", host="api.example.test", verdict="allow", port=443, **fields):
    return {
        "event": "decision",
        "run_id": run,
        "agent": "intake",
        "identity": "user:alice",
        "decision": verdict,
        "reason": "allowed" if verdict == "allow" else "host-not-allowed",
        "layer": "connect",
        "destination": {"host": host, "ip": "203.0.113.10", "port": port},
        **fields,
    }


def total(host, bytes_out, port=443, counted=True):
    return {"host": host, "ip": None, "port": port, "bytes_out": bytes_out, "counted": counted}


def ended(run="r-1", state="completed", destinations=(), limit=10_000, **fields):
    return {
        "event": "run_ended",
        "run_id": run,
        "agent": "intake",
        "identity": "user:alice",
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
        **fields,
    }


def policy(contract):
    sources = [Source("contract.yaml", textwrap.dedent(contract).encode())]
    return assemble({"contracts": ["contract.yaml"]}, lambda _: sources, time.time())


def started(policy, run="r-1", event="run_started", **fields):
    about = {"run_id": run, "agent": policy.agent, "identity": "user:alice"}
    return {"event": event, **about, "policy": policy.to_json(), "policy_hash": policy.hash, **fields}
