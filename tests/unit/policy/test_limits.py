"""Each row of the table of dimensions works in contracts, flags, merging, narrowing, storage and diff."""

from dataclasses import fields

import pytest

from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.model.stored_policy import StoredBudget
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.limits import limit_parser, spell_limit
from ebpf_egress.policy.review.diff import diff
from ebpf_egress.policy.rules import Budget
from tests.support.policies import NOW, contract, error, policy

each_dimension = pytest.mark.parametrize("dimension", DIMENSIONS.values(), ids=list(DIMENSIONS))


def budget(dimension, limit):
    return f"budget: {{{dimension.name}: {limit}}}"


def test_the_budget_its_stored_form_and_the_flags_have_every_dimension():
    keys = {*DIMENSIONS, "credentials", "per", "classes"}
    assert {field.name for field in fields(Budget)} == set(StoredBudget.__struct_fields__) == keys
    assert {dimension.flag for dimension in DIMENSIONS.values()} <= {None, *PolicyFlags.__annotations__}


@each_dimension
def test_a_limit_is_read_back_as_it_is_spelled(dimension):
    for limit in (1, 5400, dimension.default, None):
        assert limit_parser(dimension)(spell_limit(dimension, limit)) == limit


@each_dimension
def test_the_default_holds_unless_a_file_states_a_limit_and_then_the_tightest_does(dimension):
    assert policy().budget.limit(dimension) == dimension.default
    for first, second in ((7, 9), (9, 7), ("unlimited", 7)):
        files = {"d.yaml": contract(top=budget(dimension, second))}
        merged = policy(top=budget(dimension, first), files=files, contracts=["c.yaml", "d.yaml"])
        assert Policy.from_stored(merged.to_stored()).budget.limit(dimension) == 7


@each_dimension
def test_a_run_can_only_ask_for_less(dimension):
    def asking(limit):
        yield {"files": {"s.yaml": f"version: 1\n{budget(dimension, limit)}"}, "spec": "s.yaml"}
        if dimension.flag:
            yield {dimension.flag: limit}

    for flags in asking(7):
        assert policy(top=budget(dimension, 8), **flags).budget.limit(dimension) == 7
    for flags in asking(9):
        assert "can only ask for less" in error(policy, top=budget(dimension, 8), **flags)


@each_dimension
def test_a_higher_limit_is_a_widening(dimension):
    changes = diff(policy(top=budget(dimension, 7)), policy(top=budget(dimension, 9)), NOW)
    assert ([change.aspect for change in changes.widened], changes.narrowed) == (
        [f"budget.{dimension.name}"],
        [],
    )
