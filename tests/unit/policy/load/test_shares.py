"""Shares are read strictly, stored whole, and compared by `diff`."""

import msgspec
import pytest

from ebpf_egress.model.stored_policy import ClassShare
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import extra_rules
from ebpf_egress.policy.review.diff import diff
from tests.support.policies import NOW, contract, error, policy, reader

MODEL = "destination: 'a.test/v1/'"
WEB = "class: web, destination: b.test"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (f"{MODEL}, budget: {{separate: true}}", "separate needs a limit"),
        (f"{MODEL}, budget: {{bytes_out: unlimited, separate: true}}", "separate needs a limit"),
        (f"{MODEL}, budget: {{bytes_out: 1MiB, separate: maybe}}", 'separate: "maybe"'),
        ("destination: a.test, budget: {bytes_out: 1MiB, separate: true}", "needs an inspected rule"),
        ("destination: '*.a.test/v1/', budget: {bytes_out: 1MiB, separate: true}", "no wildcard"),
        ("destination: 'a.test/*/v1/', budget: {bytes_out: 1MiB, separate: true}", "no wildcard"),
        ("destination: a.test, budget: {requests: 1}", "is not inspected"),
        ("destination: 'tcp://a.test:22', budget: {requests: 1}", "is not inspected"),
        (f"{MODEL}, budget: {{requests: -1}}", "whole number"),
        (f"{MODEL}, budget: {{request: 1}}", 'did you mean "requests"'),
    ],
)
def test_a_rules_share_that_cannot_be_enforced_is_refused(rule, message):
    assert (text := error(policy, rule)).startswith("c.yaml:4: ")
    assert message in text


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("{classes: {wbe: {bytes_out: 1}}}", 'no rule has the class "wbe"'),
        ("{classes: {web: {}}}", "give bytes_out, destinations or both"),
        ("{classes: {web: 64KiB}}", "expected keys and values"),
        ("{classes: {web: {bytes_out: 1}, Web: {bytes_out: 2}}}", "has a share already"),
        ("{classes: {web: {window: 1h}}}", 'unknown key "window"'),
        ("{per: tasks}", 'did you mean "task"'),
    ],
)
def test_a_bad_class_share_is_refused(budget, message):
    assert (text := error(policy, WEB, top=f"budget: {budget}")).startswith("c.yaml:5: ")
    assert message in text


def test_shares_come_back_from_the_stored_form():
    top = "budget: {per: Task, classes: {Web: {bytes_out: 1KiB, destinations: 2}}}"
    loaded = policy(WEB, f"{MODEL}, budget: {{bytes_out: 5, requests: 0, separate: True}}", top=top)
    assert (loaded.budget.per, loaded.budget.classes) == ("task", (ClassShare("web", 1024, 2),))
    assert (loaded.rules[1].bytes_out, loaded.rules[1].requests, loaded.rules[1].separate) == (5, 0, True)
    assert Policy.from_json(msgspec.json.encode(loaded.to_stored())) == loaded


def test_defaults_that_are_written_out_keep_the_hash():
    stated = policy(
        f"{MODEL}, budget: {{bytes_out: 5, separate: false}}", top="budget: {per: run, classes: {}}"
    )
    assert stated.hash == policy(f"{MODEL}, budget: {{bytes_out: 5}}").hash


def test_a_run_spec_can_only_tighten_shares():
    def under(budget):
        top = "budget: {per: task, classes: {web: {bytes_out: 100}}}"
        return policy(WEB, top=top, spec="s.yaml", files={"s.yaml": f"version: 1\nbudget: {budget}"})

    assert under("{classes: {web: {destinations: 1}}}").budget.classes == (ClassShare("web", 100, 1),)
    assert "can only ask for less" in error(under, "{classes: {web: {bytes_out: 101}}}")
    assert "can only ask for less" in error(under, "{per: run}")


def test_widen_cannot_add_a_separate_rule():
    files = reader({"w.yaml": contract(f"id: m, {MODEL}, budget: {{bytes_out: 1GiB, separate: true}}")})
    message = error(extra_rules, policy(WEB), {"contracts": ["w.yaml"]}, files, NOW, "dana", "T-1")
    assert "widen adds none" in message


SHARE = "budget: {classes: {web: {bytes_out: 100}}}"


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        (
            ([f"{MODEL}, budget: {{bytes_out: 9}}"], ""),
            ([f"{MODEL}, budget: {{bytes_out: 9, separate: true}}"], ""),
        ),
        (([f"{MODEL}, budget: {{requests: 1}}"], ""), ([f"{MODEL}, budget: {{requests: 2}}"], "")),
        (([f"{MODEL}, budget: {{requests: 1}}"], ""), ([f"{MODEL}, budget: {{requests: 1}}"] * 2, "")),
        (([WEB], "budget: {per: task}"), ([WEB], "")),
        (([WEB], SHARE), ([WEB], "")),
        (([WEB], SHARE), ([WEB], SHARE.replace("100", "101"))),
        (([WEB, f"class: web, {MODEL}"], SHARE), ([WEB, MODEL], SHARE)),
        (([WEB], SHARE), ([WEB, "destination: 'b.test/v1/'"], SHARE)),
    ],
)
def test_diff_calls_a_looser_share_a_widening(tight, loose):
    old, new = (policy(*rules, top=top) for rules, top in (tight, loose))
    assert {change.aspect.split(".")[0] for change in diff(old, new, NOW).widened} == {"budget"}
    assert diff(old, old, NOW).widened == diff(new, new, NOW).widened == []
