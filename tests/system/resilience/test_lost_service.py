"""A run that had no lookups for a time says so, wherever its end is told."""

import time

from ebpf_egress.cli import summary
from tests.support.internals import forbid_restarts
from tests.support.processes import stalled
from tests.support.sandboxes import Launched
from tests.system.resilience.helpers import all_paths_work, restart, three_paths


def test_a_run_that_outlived_its_daemon_says_so_and_a_later_one_does_not(node, origins):
    forbid_restarts(node)
    before = Launched(node, *three_paths(node))
    restart(node)
    after = Launched(node, *three_paths(node))
    assert all_paths_work(before)
    assert "lost service" in node.egress("status", before.id).stdout

    (loss,) = before.finish()["service_lost"]
    assert (loss["cause"], loss["times"], loss["seconds"] > 0) == ("daemon-down", 1, True)
    assert "  lost service for " in "\n".join(summary.lines(before.status()))
    assert "daemon-down" not in str(after.finish())


def test_a_graceful_restart_is_no_outage_unless_it_is_slow(node, origins):
    forbid_restarts(node)
    agent = Launched(node, *three_paths(node))
    node.stop_daemon()
    node.start_daemon()
    assert [loss for loss in agent.status()["service_lost"] if loss["seconds"] < 5] == []


def test_a_daemon_that_stood_still_for_longer_than_a_lookup_waits_is_an_outage(node, origins):
    agent = Launched(node, *three_paths(node))
    with stalled(node):
        time.sleep(5.1)  # The length of the stall is the subject.
    assert all_paths_work(agent)
    (loss,) = agent.finish()["service_lost"]
    assert (loss["cause"], loss["seconds"] >= 5) == ("daemon-stalled", True)
