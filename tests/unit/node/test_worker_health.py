import errno
import os

from ebpf_egress.node.worker_health import WINDOW_SECONDS, WorkerHealth


def test_one_killed_worker_is_no_problem_but_three_in_a_minute_are():
    health = WorkerHealth()
    for now in (0, 10):
        health.died(-9, now)
        assert health.problem(now) is None
    health.died(-9, 20)
    health.served()
    assert health.problem(21) == "broker workers keep dying: 3 in the last 60 s"
    assert health.problem(WINDOW_SECONDS) is None


def test_a_failure_to_start_is_a_problem_until_a_worker_serves():
    health = WorkerHealth()
    health.cannot_start(OSError(errno.EMFILE, os.strerror(errno.EMFILE)), 0)
    assert health.problem(1) == "a broker worker cannot start: Too many open files"
    health.served()
    assert health.problem(1) is None
    health.died(1, 2)
    assert "exited with 1" in health.problem(3)
    assert health.problem(2 + WINDOW_SECONDS) is None
