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


def open_run(lab, *flags):
    return lab.egress("open", *flags, check=True).stdout.strip()


def refusal(lab, *words):
    """Run a command that must fail, and give what it said."""
    done = lab.egress(*words)
    assert done.returncode, done.stdout
    return done.stderr


def reauthorize(lab, run, *flags):
    return json.loads(lab.egress("reauthorize", run, *APPROVAL, *flags, "--json", check=True).stdout)["id"]


def send(agent, origin, size):
    """Try to deliver this much to a sink, and say whether all of it arrived."""
    before = origin.received
    agent.attempt("deliver", origin.name, origin.port, bytes(size))
    origin.settle()
    return origin.received - before == size


def new_sink(lab):
    origin = lab.world.sink(name := new_name(), 9000)
    origin.name, origin.url = name, f"tcp://{name}:9000"
    return origin
