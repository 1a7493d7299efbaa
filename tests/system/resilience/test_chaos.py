import pytest

from tests.system.resilience.chaos import Chaos


@pytest.mark.timeout(600)
def test_a_short_form_of_make_chaos(lab):
    counts = Chaos(lab, seed=1).run(kills=4, upgrades=1, others=1)
    assert (counts["kills of the daemon"], counts["upgrades"]) == (4, 1)
    assert counts["requests found in the log"]
    assert counts["full disks"] == counts["damaged records"] == 1 <= counts["tasks that stayed held"]
