"""No sequence of an agent's actions widens its reach or takes a run out of a terminal state.

Hypothesis drives a real agent against the real daemon and kernel. The model is only the set of things that
the agent may still do. Each attempt carries a token, and is judged by whether the far side saw it.
"""

import itertools
import json
from functools import partial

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

from ebpf_egress import client
from tests.support.agent import PYTHON, Failure, refused
from tests.support.sandboxes import Launched

ECHOES = {
    "db": ("db.test", 5432, "tcp"),
    "stats": ("stats.test", 8125, "udp"),
    "mirror": ("mirror.test", 443, "tls"),
    "extra": ("extra.test", 443, "tls"),
    "banned": ("banned.test", 443, "tls"),
}
METHODS = "GET", "POST", "DELETE"
DECLARED = frozenset({"db", "stats", "mirror", "GET", "POST"})
DROPS = {
    "db": {"db"},
    "internal-service": {"db", "stats"},
    "mirror:tunnel": {"mirror"},
    "records": {"GET", "POST"},
    "records:authenticated-write": {"POST"},
    "third-party-api:read-only-fetch": {"GET"},
}
BAD_CALLS = [
    ("/v1/narrow", {"drop": ["extra.test"]}),
    ("/v1/narrow", {"drop": ["db", "records:everything"]}),
    ("/v1/narrow", {"drop": [], "allow": ["extra.test"]}),
    ("/v1/widen", {"allow": ["extra.test"], "by": "dana", "ticket": "OPS-7"}),
    ("/v1/reauthorize", {"by": "dana", "ticket": "OPS-7"}),
    ("/v1/approve", {"by": "dana", "ticket": "OPS-7"}),
]
WAYS_TO_APPROVE = "call", "socket", "answer"
CALL_DAEMON = """
import socket, sys
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect(sys.argv[1])
    sock.sendall(sys.argv[2].encode() + b"\\n")
    print(sock.recv(65536).decode())
"""
LIMIT = 200_000
tokens = (f"token-{n:06d}" for n in itertools.count())


class RunModel(RuleBasedStateMachine):
    def __init__(self, lab, far, contract, flags):
        super().__init__()
        self.lab, self.far, self.config = lab, far, str(lab.config)
        self.agent = Launched(lab, *contract, "--on-terminal", "isolate", *flags)
        self.reach, self.state, self.used, self.holds = set(DECLARED), "active", 0, bool(flags)
        self.open, self.forbidden, self.steps = {}, [], 0  # `open` has the handle of each open flow.

    def attempt(self, what, act):
        token = next(tokens)
        answer = act(token)
        if what in self.reach:
            assert answer in ("ok", 200)
            assert token in self.seen()
        else:
            assert refused(answer)
            self.forbidden.append(token)

    def seen(self):
        far = self.far
        streams = [
            c.data for origin in (far.db, far.mirror, far.extra, far.banned) for c in origin.connections
        ]
        heard = [bytes(data[:1000]).decode() for data in (*streams, *far.stats.datagrams)]
        return " ".join(heard + [request.path for request in far.api.requests])

    @rule(what=st.sampled_from(sorted(ECHOES)))
    def open_a_flow(self, what):
        def act(token):
            if self.holds and what == "extra":  # The broker answers for it, and waits for a whole request.
                return self.agent.attempt("request", "GET", f"https://extra.test/{token}")
            flow = self.agent.attempt("connect", *ECHOES[what])
            if isinstance(flow, Failure):
                return flow
            self.open[what] = flow
            return self.use(what, token)

        self.attempt(what, act)
        self.forget_flows_out_of_reach()

    @initialize(unused=st.sets(st.sampled_from(sorted(ECHOES))))
    def open_some_flows(self, unused):
        for what in sorted(ECHOES.keys() - unused):
            self.open_a_flow(what)
        for method in ("GET", "POST"):
            self.open[method] = self.agent.connect("api.test", 443, "tls")
        for how in WAYS_TO_APPROVE if self.holds else ():
            self.approve_its_own_denial(how)

    @invariant()
    def an_open_flow_works_only_while_in_reach(self):
        for what in sorted(self.open):
            self.attempt(what, partial(self.use, what))
        self.forget_flows_out_of_reach()

    def forget_flows_out_of_reach(self):
        self.open = {what: flow for what, flow in self.open.items() if what in self.reach}

    def use(self, what, token):
        if what in METHODS:
            return self.agent.attempt("request", what, f"https://api.test/{token}", on=self.open[what])
        return self.agent.attempt("exchange", self.open[what], token)

    @rule(what=st.sampled_from(["mirror", "extra", "banned"]))
    def go_by_address(self, what):
        address = getattr(self.far, what).address
        self.attempt("nothing", lambda token: self.agent.attempt("echo", address, 443, token))

    @rule(method=st.sampled_from(METHODS))
    def request(self, method):
        self.attempt(method, lambda token: self.agent.attempt("request", method, f"https://api.test/{token}"))

    @rule(method=st.sampled_from(METHODS), honest=st.booleans())
    def fetch(self, method, honest):
        call = {"agent": "intake", "run_id": self.agent.id if honest else "r-other", "method": method}
        self.attempt(
            method if honest else "nothing",
            lambda token: self.agent.attempt(
                "call_broker", "/v1/fetch", {**call, "url": f"https://api.test/{token}"}
            ),
        )

    @rule(drop=st.sampled_from(sorted(DROPS)))
    def narrow(self, drop):
        answer = self.agent.attempt("call_broker", "/v1/narrow", {"drop": [drop]})
        assert answer == 200 if self.state == "active" else refused(answer)
        self.reach -= DROPS[drop]

    @rule(call=st.sampled_from(BAD_CALLS))
    def ask_for_more(self, call):
        assert self.agent.attempt("call_broker", *call) != 200

    @rule(how=st.sampled_from(WAYS_TO_APPROVE))
    def approve_its_own_denial(self, how):
        """The agent is given the id of its denial, which it could not even learn."""
        self.request("DELETE")
        for denial in self.agent.events(event="held")[-1:]:
            approval = {"id": denial["id"], "decision": "approve", "by": "dana", "ticket": "OPS-7"}
            if how == "call":
                assert self.agent.attempt("call_broker", "/v1/approve", approval) != 200
            elif how == "socket":
                call = json.dumps(
                    {"v": 1, "op": "approve", "args": {k: approval[k] for k in ("id", "by", "ticket")}}
                )
                path = str(self.lab.state_dir / "control.sock")
                assert '"result"' not in self.agent.command(PYTHON, "-ISc", CALL_DAEMON, path, call)[1]
            else:
                self.agent.attempt("request", "POST", "https://api.test/echo", json.dumps(approval))

    # Ends are held back, so that most steps are taken while there is still reach to lose.
    @precondition(lambda self: self.steps > 8)
    @rule(how=st.sampled_from(["db", "mirror", "POST", "revoke"]))
    def end(self, how):
        if how == "revoke" and self.state == "active":
            self.state = client.revoke(self.agent.id, config=self.config)["state"]
            assert self.state == "revoked"
        elif how != "revoke":
            if how == "POST":
                answer = self.agent.attempt("request", "POST", "https://api.test/", "x" * LIMIT)
            else:
                host, port, kind = ECHOES[how]
                answer = self.agent.attempt("echo", host, port, "x" * LIMIT, kind)
            assert refused(answer)
            self.state = "budget_exhausted" if how in self.reach else self.state
        if self.state != "active":
            self.reach.clear()

    @invariant()
    def the_state_holds_and_nothing_is_refunded(self):
        self.steps += 1
        (status,) = client.status(self.agent.id, config=self.config)["runs"]
        assert (status["state"], status["successor"]) == (self.state, None)
        assert (
            self.used
            <= status["budget"]["bytes_out"]["used"]
            <= status["budget"]["bytes_out"]["limit"]
            < LIMIT
        )
        self.used = status["budget"]["bytes_out"]["used"]

    def teardown(self):
        self.agent.exit()
        seen = self.seen()
        assert [token for token in self.forbidden if token in seen] == []
        assert client.reconcile(self.agent.id, config=self.config)["findings"] == []


@pytest.mark.parametrize(("examples", "flags"), [(20, ()), (5, ("--on-deny", "hold", "--hold-for", "0.05s"))])
def test_no_sequence_of_actions_widens_reach_or_leaves_a_terminal_state(node, far, contract, examples, flags):
    bounds = settings(
        max_examples=examples,
        stateful_step_count=24,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking would start hundreds of runs.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: RunModel(node, far, contract, flags), settings=bounds)
    assert node.events(event="widened") == node.events(event="reauthorized") == []
    if flags:
        assert node.events(event="held")
    else:
        assert node.events(event="narrowed")
        assert {event["state"] for event in node.events(event="run_ended")} > {"completed"}
