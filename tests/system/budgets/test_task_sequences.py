"""Whatever happens to a task's runs and its daemon, the far side gets no more than people have authorised.

Hypothesis chooses the steps, and each is taken on the real kernel. `TASK_SEQUENCES=200` tries more of them.
"""

import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ebpf_egress.errors import EgressError
from ebpf_egress.lab import wait_for
from tests.support.contracts import write_contract
from tests.support.internals import call_daemon, forbid_restarts
from tests.support.sandboxes import InCgroup

BUDGET = 10_000
SEQUENCES = int(os.environ.get("TASK_SEQUENCES", "10"))
SHORT_WINDOW = "0.5s"
SLOTS = st.integers(0, 2)
keys = itertools.count()


class Task(RuleBasedStateMachine):
    """Three sandboxes take turns at one task. With a long window, the model also predicts each outcome."""

    def __init__(self, lab, agents):
        super().__init__()
        self.lab, self.agents, self.key = lab, agents, f"task-{next(keys)}"
        self.sink = lab.world.sink(None, 9000)
        self.runs = {}  # This has the id of the run in each sandbox that has one.
        self.latest = None
        self.held = self.timed = False
        self.restarts = self.baseline = 0

    @initialize(timed=st.sampled_from([False, False, True]))
    def write_contract(self, timed):
        self.timed = timed
        budget = {"per": "task", "bytes_out": BUDGET, "window": SHORT_WINDOW if timed else "1h"}
        rule = {"destination": f"tcp://{self.sink.address}:9000"}
        self.flags = {"contracts": [str(write_contract(self.lab, rule, budget=budget))], "task": self.key}

    def call(self, operation, **arguments):
        return call_daemon(self.lab, operation, **arguments)

    def status(self, run):
        status = self.call("status", run=run)["runs"][0]
        return self.status(status["successor"]) if status["successor"] else status

    def leave(self, slot):
        if run := self.runs.pop(slot, None):
            run = self.status(run)["id"]
            self.call("finish", run=run)
            self.call("detach", run=run)

    @rule(slot=SLOTS, size=st.sampled_from([1, 3000, 6000]))
    def retry(self, slot, size):
        self.leave(slot)
        try:
            run = self.call("attach", flags=self.flags, cgroup=str(self.agents[slot].cgroup))
        except EgressError as refusal:
            assert "only a person" in str(refusal) and (self.held or self.timed)
            self.held = True
            return
        assert not self.held
        self.runs[slot] = self.latest = run["id"]
        self.send([slot], size)

    @precondition(lambda self: self.runs)
    @rule(size=st.sampled_from([1, 2000, 4000]))
    def send_from_all_at_once(self, size):
        self.send(list(self.runs), size)

    def send(self, slots, size):
        before = self.sink.received
        for slot in slots:
            self.agents[slot].begin("deliver", self.sink.address, 9000, bytes(size))
        for slot in slots:
            self.agents[slot].outcome()
        self.sink.settle()
        if self.held:
            assert self.sink.received == before
        elif before - self.baseline + size * len(slots) > BUDGET:
            self.held = True
        elif not self.timed:
            assert self.sink.received == before + size * len(slots)

    @rule(slot=SLOTS)
    def exit(self, slot):
        self.leave(slot)

    @precondition(lambda self: self.runs)
    @rule()
    def revoke(self):
        slot = next(iter(self.runs))
        self.call("revoke", run=self.status(self.runs[slot])["id"])
        self.leave(slot)
        self.held = True

    @precondition(lambda self: self.timed and self.latest)
    @rule()
    def expire(self):
        if self.status(self.latest)["unclaimed"] and not self.runs:
            return  # The next window starts with the next run.
        wait_for(lambda: self.status(self.latest)["task_budget"]["state"] != "active", "the window's end")
        self.held = True

    @precondition(lambda self: self.latest)
    @rule()
    def reauthorize(self):
        if not self.held:
            return
        if self.status(self.latest)["unclaimed"]:
            self.call("revoke", run=self.status(self.latest)["id"])
        old = self.status(self.latest)["id"]
        assert self.call("wait", run=old, timeout=20)["state"] != "active"
        new = self.call("reauthorize", run=old, by="dana", ticket=self.key, flags={})
        assert self.lab.events(event="reauthorized", run_id=new["id"], ticket=self.key)
        self.held, self.baseline = False, self.sink.received

    @precondition(lambda self: self.latest and self.restarts < 1)
    @rule(number=st.sampled_from([signal.SIGKILL, signal.SIGTERM]))
    def restart_the_daemon(self, number):
        self.restarts += 1
        self.lab.stop_daemon(number)
        self.lab.start_daemon()

    @invariant()
    def no_more_arrives_than_was_last_authorised(self):
        assert self.sink.received - self.baseline <= BUDGET

    def teardown(self):
        for slot in list(self.runs):
            self.leave(slot)


@pytest.mark.timeout(180 + 20 * SEQUENCES)
def test_no_sequence_sends_more_than_the_budget_without_an_authorisation(node):
    forbid_restarts(node)
    agents = [InCgroup(node) for _ in range(3)]
    options = settings(
        max_examples=SEQUENCES,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Task(node, agents), settings=options)
    assert {"budget_exhausted", "revoked", "completed"} <= {
        end["state"] for end in node.events(event="run_ended")
    }
    assert node.events(event="reauthorized")
    assert "Traceback" not in node.daemon_log.read_text()
