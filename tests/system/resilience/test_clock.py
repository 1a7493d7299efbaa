"""Jumps of the wall clock neither extend a window nor revive a rule. Only our own processes see them."""

import math
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.support.contracts import contract_flags
from tests.support.deadlines import before_deadline, let_pass
from tests.support.sandboxes import InCgroup
from tests.system.resilience.helpers import all_paths_work, restart, three_paths

DAY = 86400


@pytest.fixture
def shift_clock(lab):
    library = lab.dir / "wall_clock.so"
    lab.run("gcc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("wall_clock.c"), check=True)

    def shift(seconds):
        lab.write("next-shift", str(seconds)).rename(lab.dir / "shift")

    shift(0)
    lab.env |= {"LD_PRELOAD": str(library), "WALL_CLOCK_SHIFT": str(lab.dir / "shift")}
    lab.start_daemon()
    return shift


def expiring(lab, moment):
    expiry = datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    rules = {"db": "tcp://db.test:7", "api": "http://api.test/"}
    lasting = {"id": "web", "destination": "http://web.test/"}
    return contract_flags(
        lab, lasting, *({"id": id, "destination": to, "expires_at": expiry} for id, to in rules.items())
    )


def seconds_behind(event):
    return time.time() - datetime.fromisoformat(event["ts"]).timestamp()


def test_setting_the_clock_back_does_not_extend_a_window(lab, origins, shift_clock):
    agent = InCgroup(lab, *three_paths(lab), "--window", "2s")
    shift_clock(-DAY)
    restart(lab)
    ended = lab.wait_event(event="run_ended")
    assert seconds_behind(ended) > DAY / 2
    assert (ended["state"], ended["budget"]["window"]["used"]) == ("expired", pytest.approx(2, abs=0.01))
    assert agent.attempt("echo", "db.test", 7) != "ok"


def test_setting_the_clock_forward_does_not_cut_a_window_short(lab, origins, shift_clock):
    agent = InCgroup(lab, *three_paths(lab), "--window", "1h")
    shift_clock(DAY)
    restart(lab)
    assert all_paths_work(agent)
    assert seconds_behind(lab.wait_event(decision="allow")) < -DAY / 2
    assert agent.used("window") < 600


def test_setting_the_clock_back_does_not_revive_an_expired_rule(lab, world, origins, shift_clock):
    web = world.http("web.test")
    assert InCgroup(lab, *expiring(lab, time.time() + DAY), id="control").get("api.test") == 200

    def prepare(seconds):
        policy = expiring(lab, expiry := math.ceil(time.time() + seconds))
        agent = InCgroup(lab, *policy)
        agent.resolve("db.test")
        return policy, expiry, agent

    policy, expiry, agent = before_deadline(prepare)
    assert agent.get("web.test") == 200
    let_pass(expiry + 0.1, time.time)
    shift_clock(-DAY)

    def rules_are_expired(agent):
        assert agent.attempt("echo", origins.db.address, 7) == "EPERM"
        assert agent.attempt("resolve", "api.test") == "unresolved"
        # An answer already given is repeated until the daemon's next tick; its grant is dead by then.
        wait_for(lambda: agent.attempt("resolve", "db.test") == "unresolved")
        assert agent.get("web.test") == 200
        assert agent.attempt("get", "api.test", "/", web.address) != 200

    rules_are_expired(agent)
    restart(lab)
    rules_are_expired(agent)
    rules_are_expired(InCgroup(lab, *policy, id="later"))
    assert (origins.db.connections, len(origins.api.requests)) == ([], 1)
    assert seconds_behind(lab.wait_event(run_id="later", event="run_started")) > DAY / 2
