"""`exact`, `except`, `ignore_case`, and a wildcard beside an encoded slash."""

import pytest

from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.review.diff import diff
from ebpf_egress.policy.review.lint import warnings
from tests.support.policies import NOW, error, policy, reason

EXACT = "destination: a.test/app/pulls, exact: true"
EXCEPT = "destination: a.test/app, except: [/app/ci/secrets, /app/*/keys]"
ANY_CASE = "destination: a.test/Acme/app, ignore_case: true"
PROJECT = "destination: 'a.test/projects/*%2F*/issues'"


@pytest.mark.parametrize(
    ("rule", "allowed", "denied"),
    [
        (EXACT, "/app/pulls /app/pulls/ /app/pulls?a=b", "/app/pulls/1 /app/pulls/1/.. /app/pulls// /app"),
        ("destination: a.test, exact: true", "/ /?a", "/a /a/.. //"),
        ("destination: 'a.test/a/*', exact: true", "/a/1", "/a /a/1/b /a/1%2Fb /a/1%252Fb /a/%2e%2e"),
        (ANY_CASE, "/acme/APP/x /%41cme/app", "/acme/apps /acme/app/../x"),
        ("destination: a.test/Acme/app", "/Acme/app", "/acme/app"),
        (
            PROJECT,
            "/projects/acme%2Fapp/issues /projects/acme%2fapp/issues/7",
            "/projects/7/issues /projects/a%2Fb%2Fc/issues /projects/a%2F../issues /projects/a%2Fb%3F/issues"
            " /projects/a%2Fb%252Fc/issues /projects/%2Fb/issues",
        ),
        (
            EXCEPT,
            "/app /app/ci /app/ci/secrets-faq /app/x/ci/secrets /app/src/a/b/../c /app/a/b/keys",
            "/app/ci/secrets /app/ci/secrets/x /app/CI/Secrets /app/ci/%73ecrets /app/ci/%2573ecrets"
            " /app/ci%2Fsecrets /app/ci%5Csecrets /app//ci/./secrets /app/ci;x/secrets /app/ci;x%2Fy/secrets"
            " /app/x/../ci/secrets /app/ci/secrets/../x /app/ci/secrets.json /app/ci/secrets%20"
            " /app/ci/%C5%BFecrets /app/ci/%EF%BD%93ecrets /app/a%2Fb/keys /app/x/%2e%2e/ci/secrets",
        ),
    ],
)
def test_paths(rule, allowed, denied):
    loaded = policy(rule)
    for one in (loaded, Policy.from_stored(loaded.to_stored())):
        paths = [*allowed.split(), *denied.split()]
        assert [path for path in paths if reason(one, f"a.test{path}") == "allowed"] == allowed.split()


def test_a_path_override_cannot_leave_an_exact_root():
    exact = policy("destination: a.test, exact: true")
    assert reason(exact, "a.test/", "X-Original-URL: /admin") == "path-ambiguous"


def test_an_exact_rule_outranks_a_prefix_with_another_credential():
    both = policy("destination: a.test/app/pulls, credential: s", f"{EXACT}, credential: t")
    assert [entry.rule.id for entry in both.index.entries] == ["r2", "r1"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["destination: a.test/app, except: [/secrets]"], "/secrets is not under https://a.test/app"),
        (["destination: a.test/app, except: [/APP]"], "leaves nothing of"),
        (["destination: a.test/app, except: [secrets]"], "starts with a slash"),
        (["destination: a.test, ignore_case: true"], "no destination has one"),
        (["destination: a.test/a, exact: maybe"], "write true or false"),
        (["destination: 'tcp://a.test:1', exact: true"], "cannot be inspected"),
        ([EXCEPT, "destination: '*.test'"], 'the tunnel "r2" still permits /app/'),
        ([EXCEPT, "destination: a.test/APP/ci"], 'rule "r2" still permits /app/'),
    ],
)
def test_mistakes(rules, message):
    assert message in error(policy, *rules)


def test_another_credential_may_reach_an_excepted_path():
    both = policy(f"{EXCEPT}, credential: s", "destination: a.test/")
    assert reason(both, "a.test/app/ci/secrets") == "allowed"


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (EXACT, "destination: a.test/app/pulls"),
        (EXCEPT, "destination: a.test/app"),
        (EXCEPT, "destination: a.test/app, except: /app/ci/secrets"),
        ("destination: a.test/app/src/lib", EXCEPT),
        ("destination: a.test/Acme/app", ANY_CASE),
    ],
)
def test_diff(narrow, wide):
    assert diff(policy(narrow), policy(wide), NOW).widened
    assert not diff(policy(wide), policy(narrow), NOW).widened


def test_anonymous_access_to_any_host_is_only_warned_of():
    both = policy(EXCEPT, "destination: 'https://**', capabilities: [read-only-fetch]")
    assert "still permits the paths in except" in str(warnings(both, NOW)[0])
