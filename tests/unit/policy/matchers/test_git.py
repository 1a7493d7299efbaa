import gzip

import pytest

from tests.support.operations import PUSH, allows, inspect, pkt_line, push
from tests.support.policies import contract, error, policy, reason

FETCHES = policy("destination: a.test/acme/app, git: fetch")
RULE = "destination: a.test/acme/app.git, justification: T"
PUSHES = policy(RULE + ", git: {push: ['refs/heads/agent/*'], options: [ci.skip]}")
RECEIVE = "POST /acme/app.git/git-receive-pack"
LFS = "application/vnd.git-lfs+json"
BATCH = "POST /acme/app.git/info/lfs/objects/batch"
OBJECT = "/acme/app.git/info/lfs/objects/" + "a" * 64
MINE = "refs/heads/agent/a/b"


@pytest.mark.parametrize(
    ("line", "body", "kind", "by_fetch", "by_push"),
    [
        ("GET /acme/app/info/refs?service=git-upload-pack", b"", None, True, True),
        ("GET /acme/app.git/info/refs?service=git-receive-pack", b"", None, False, True),
        ("POST /acme/app/git-upload-pack", b"0000", "application/x-git-upload-pack-request", True, True),
        (BATCH, b'{"operation": "download"}', LFS, True, True),
        (BATCH, b'{"operation": "upload"}', LFS, False, True),
        (BATCH, b'{"operation": "download", "OPERATION": "upload"}', LFS, False, False),
        (f"GET {OBJECT}", b"", None, True, True),
        (f"PUT {OBJECT}/1", b"\0", "application/octet-stream", False, True),
        ("POST /acme/app.git/info/lfs/locks/1/unlock", b"{}", LFS, False, False),
        ("GET /acme/app/settings", b"", None, False, False),
        ("GET /acme/app/raw/info/refs?service=git-upload-pack", b"", None, False, False),
        ("GET /acme/app/info/refs?service=git-upload-pack&service=git-receive-pack", b"", None, False, False),
        ("POST /acme/app/git-upload-pack", push("refs/heads/main"), PUSH, False, False),
        (f"{RECEIVE}?a=/git-upload-pack", b"0000", "application/x-git-upload-pack-request", False, False),
    ],
)
def test_endpoints(line, body, kind, by_fetch, by_push):
    assert [allows(rules, line, body, kind) for rules in (FETCHES, PUSHES)] == [by_fetch, by_push]


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        (push(MINE, shallow=True), True),
        (push(MINE, options=["ci.skip"]), True),
        (b"0000", True),
        (push(MINE, options=["repo.private=false"]), False),
        (push("refs/heads/main"), False),
        (push(MINE, "refs/tags/v1"), False),
        (push(f":{MINE}"), False),
        (push("refs/heads/agent/../main"), False),
        (push(MINE)[:60], False),
        (pkt_line("push-cert\0 report-status") + push(MINE), False),
        (push(MINE).replace(b"0000PACK", b"0001") + push("refs/heads/main"), False),
    ],
)
def test_pushes(body, allowed, pack, step):
    headers = {} if pack is bytes else {"Content-Encoding": "gzip"}
    assert allows(PUSHES, RECEIVE, pack(body), PUSH, headers=headers, step=step) == allowed


def test_a_push_is_held_only_until_its_commands_end():
    verdict, held = inspect(PUSHES, RECEIVE, push(MINE) + bytes(1 << 20), PUSH, step=200)
    assert (verdict.decision.allowed, verdict.facts.operations, held) == (True, (f"push {MINE}",), 200)


def test_too_many_commands_are_refused_early():
    verdict, held = inspect(PUSHES, RECEIVE, push(*[MINE] * 9000), PUSH, step=65536)
    assert (verdict.decision.detail, held) == ("unreadable: the push has too many commands", 256 << 10)


def test_a_wildcard_is_one_repository():
    rules = policy("destination: a.test/acme/*, git: fetch")
    lines = [
        f"GET /acme/{name}/info/refs?service=git-upload-pack" for name in ("x.git", "x%2Fkeys%3F", "x/y")
    ]
    assert [allows(rules, line) for line in lines] == [True, False, False]


def test_narrowing_to_reads_leaves_a_fetch():
    narrowed = PUSHES.narrowed(["r1:file-transfer-outbound"])
    assert not inspect(narrowed, RECEIVE, push(MINE), PUSH)[0].decision.allowed
    assert allows(narrowed, BATCH, b'{"operation": "download"}', LFS)


def test_explain_takes_an_operation():
    line = "POST a.test/acme/app/git-receive-pack"
    asked = [(), [f"push {MINE}"], ["push refs/heads/main"]]
    assert [reason(PUSHES, line, operations=names) for names in asked] == [
        *["allowed"] * 2,
        "operation-not-allowed",
    ]
    assert reason(FETCHES, line) == "operation-not-allowed"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RULE + ", git: {push: 'agent/*'}", "as in refs/heads/agent/*"),
        (RULE + ", git: push", "write fetch, or"),
        (RULE + ", git: fetch, methods: [GET]", "cannot have methods too"),
        (RULE + ", git: fetch, exact: true", "remove exact"),
        ("destination: a.test, git: fetch", "the URL that you would clone"),
        ("destination: a.test/a, git: {push: refs/heads/a}", 'needs a "justification"'),
    ],
)
def test_mistakes(rule, message):
    assert message in error(policy, rule)


@pytest.mark.parametrize(
    "rule",
    [
        "destination: a.test/acme/*, except: /acme/app.git",
        "destination: a.test/acme/app, except: /acme/app/info",
    ],
)
def test_an_except_holds_with_and_without_the_suffix(rule):
    rules = policy(f"{rule}, git: fetch")
    for name in ("app", "app.git"):
        assert reason(rules, f"a.test/acme/{name}/info/refs?service=git-upload-pack") == "path-not-allowed"


def test_a_manifest_is_served_by_rules_with_matchers(cli):
    rules = contract(
        "destination: a.test/acme/app, git: fetch", "destination: a.test/mcp, mcp: {}, justification: T"
    )
    tools = (
        "tools: [{name: clone, origins: a.test/acme/app}, {name: call, origins: a.test/mcp, methods: POST}]"
    )
    result = cli("validate", "c.yaml", "--manifest", "t.yaml", files={"c.yaml": rules, "t.yaml": tools})
    assert result.status == 0, result
