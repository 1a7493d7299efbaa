import json
from hashlib import sha256
from itertools import combinations

import pytest

from ebpf_egress.policy.load.assemble import preset_policy
from ebpf_egress.policy.load.preset import use_with
from ebpf_egress.policy.presets import catalog
from ebpf_egress.policy.review.lint import warnings
from tests.support.policies import EXAMPLES, NOW, load, reason

# Never change a line here. To change a preset, add a version.
RELEASED = {
    "pypi@1": "98b7edacb2bebd61b22a4332dbea0475",
    "npm@1": "d8f6fa6d41455f9c48d0b6b7b95ba89b",
    "crates@1": "db85ae00a4cb5f544db1a13bdd914bc2",
    "go@1": "b0551883455ab8759fd253c68532c065",
    "maven@1": "d834a3c1501dbde6d6dfab693bab4cfa",
    "apt@1": "bf07440a2ef38c5ffd529b92d0f7bc87",
    "huggingface@1": "2baad8346c7dbac9a47fbd43dea8ceb2",
    "github-repo@1": "6c9533c3d8cde21ccc29141162592782",
    "anthropic@1": "55562255eb9e35d84f2625ccabf764fa",
    "claude-code@1": "f92ca8d3e36a1e26c5dcf6c818844332",
    "openai@1": "9b0402382104de134b280a6f884a8951",
    "codex@1": "104c745a25b2c45c05ee7597c9e57308",
}


def uses(preset):
    """Yield the preset with the arguments that it needs, and each choice of up to three others."""
    required = [each for each in preset.parameters if each.required]
    optional = [each for each in preset.parameters if not each.required]
    for count in range(4):
        for chosen in combinations(optional, count):
            if use := use_with(preset, {each.name: [each.example] for each in (*required, *chosen)}, []):
                yield use


def digest(preset):
    meaning = [(use.written, use.rule_set) for use in uses(preset)]
    return sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]


def test_no_released_preset_changes():
    assert {str(preset): digest(preset) for preset in catalog.PRESETS} == RELEASED


@pytest.mark.parametrize("preset", catalog.PRESETS, ids=str)
def test_a_preset_loads_with_no_warning(preset):
    every = list(uses(preset))
    for use in (every[0], every[-1]):
        found = [problem.message for problem in warnings(preset_policy(use), NOW, set())]
        assert [message for message in found if "http://" not in message] == []


@pytest.mark.parametrize("preset", catalog.PRESETS, ids=str)
def test_the_command_shows_a_preset(cli, preset):
    assert str(preset) in cli("presets").out
    shown = cli("presets", preset.name, "--json").json
    assert shown["rules"] and shown["sources"] and shown["parameters"]
    assert shown["rules"][0]["id"] in cli("presets", preset).out


@pytest.mark.parametrize("name", ["pypi", "npm", "crates", "go", "maven", "apt", "huggingface"])
def test_a_registry_is_read_only_and_alone_gets_its_credential(name):
    arguments = {"registry": ["https://r.test/"], "files": ["f.test"], "credential": ["mirror"]}
    policy = preset_policy(use_with(catalog.LATEST[name], arguments, []))
    for path in ("", "pool/x", "a/b/resolve/main/x", "legacy/", "api/v1/crates/new", "-/npm/v1/security"):
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert reason(policy, f"{method} r.test/{path}") != "allowed"
    assert reason(policy, "f.test/x.tgz", download=True) == "allowed"
    assert {to.host for rule in policy.rules if rule.credential for to in rule.destinations} == {"r.test"}


@pytest.mark.parametrize(
    ("request_line", "is_allowed"),
    [
        ("git.example.test/Acme/App.git/info/refs?service=git-upload-pack", True),
        ("git.example.test/acme/other.git/info/refs?service=git-upload-pack", False),
        ("api.git.example.test/repos/acme/app/issues/7", True),
        ("api.git.example.test/repos/acme/app/hooks", False),
        ("POST api.git.example.test/repos/acme/app/pulls", True),
        ("POST api.git.example.test/repos/acme/app/pulls/7/reviews", False),
        ("PUT api.git.example.test/repos/acme/app/pulls/7/merge", False),
        ("PATCH api.git.example.test/repos/acme/app/git/refs/heads/main", False),
        ("POST packages.example.test/-/npm/v1/security/advisories/bulk", True),
        ("PUT packages.example.test/left-pad", False),
        ("POST model.example.test/v1/files", False),
    ],
)
def test_the_shipped_coding_agent_cannot_approve_merge_or_publish(request_line, is_allowed):
    policy = load((EXAMPLES / "coding-agent.yaml").read_text())
    answer = reason(policy, request_line, *["Content-Type: application/json"] * (" " in request_line))
    assert (answer == "allowed") == is_allowed, answer
    assert policy.rule("github-git").operations == load(PUSH_TO_AGENT).rules[0].operations


PUSH_TO_AGENT = """
    version: 1
    agent: a
    rules: [{id: r, destination: "a.test/a/b", git: {push: ["refs/heads/agent/*"]}, justification: x}]
"""
