from tests.system.resilience.chaos import Chaos


def test_a_short_form_of_make_chaos(lab):
    tally = Chaos(lab, seed=1).run(kills=6, upgrades=1)
    assert (tally["kills of the daemon"], tally["upgrades"]) == (6, 1)
