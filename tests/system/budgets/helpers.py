"""These helpers send known amounts, and read what a run was charged for them."""

import itertools
import json

POSTS = {"methods": ["GET", "POST"], "justification": "test"}
ISOLATE = ("--on-terminal", "isolate")
APPROVAL = ("--by", "dana", "--ticket", "OPS-1")
_numbers = itertools.count(1)


def new_name():
    return f"host{next(_numbers)}.example.test"


def post(agent, url, size):
    """Give the status, or the failure."""
    return agent.attempt("request", "POST", url, "x" * size, content_type="text/plain")


def used(status, dimension="bytes_out"):
    return status["budget"][dimension]["used"]


def shares(status):
    return {share["name"]: share for share in status["shares"]}


def ending(lab, run):
    event = lab.wait_event(run_id=run, event="run_ended")
    return event["state"], event["reason"]


def reconciled(lab, run):
    result = json.loads(lab.egress("reconcile", run, "--json").stdout)
    assert result["findings"] == []
    return result
