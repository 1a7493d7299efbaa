import pytest

from tests.support.fuzz.harness import HERE, TARGETS, load


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds_and_past_findings(name):
    target = load(name)
    assert target.SEEDS
    for data in [*target.SEEDS, *(path.read_bytes() for path in HERE.glob(f"findings/{name}/*"))]:
        target.check(data)
