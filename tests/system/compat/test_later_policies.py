"""The released daemon ignores fields that it does not know, so it must never take over a run that has one."""

from tests.support.contracts import contract_flags
from tests.support.released import NEW, OLD


def test_a_rollback_waits_for_the_end_of_a_run_that_it_would_widen(lab):
    NEW.start_daemon(lab)
    policy = contract_flags(lab, {"destination": "api.test/v1", "exact": True})
    lab.egress("attach", "--cgroup", lab.cgroup(), *policy, "--id", "later", check=True)
    lab.stop_daemon()
    refused = lab.run(*OLD.program, "daemon")
    assert refused.returncode != 0
    assert "has format 2, from a later release" in refused.stderr

    NEW.start_daemon(lab)
    assert lab.status("later")["state"] == "active"
    lab.egress("finish", "later", check=True)
    lab.egress("detach", "later", check=True)
    lab.stop_daemon()
    OLD.start_daemon(lab)
    for words in (
        ["explain", "--run", "later", "api.test/v1/7"],
        ["reauthorize", "later", "--by=a", "--ticket=T-1"],
    ):
        refused = lab.run(*OLD.program, *words)
        assert refused.returncode != 0
        assert "recorded in format 2" in refused.stderr
