from tests.system.resilience.chaos import Chaos


def test_a_short_form_of_make_chaos(lab):
    counts = Chaos(lab, seed=1).run(kills=6, upgrades=1)
    assert (counts["kills of the daemon"], counts["upgrades"]) == (6, 1)
