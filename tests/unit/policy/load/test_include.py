from hashlib import sha256

import pytest

from ebpf_egress.policy.load.assemble import assemble, extra_rules
from ebpf_egress.policy.load.include import MAX_DEPTH, MAX_INCLUDES
from tests.support.policies import DAY, NOW, error, load, reader, reason

HEAD = "version: 1\nagent: a\n"
BASE = """version: 1
rules:
  - {id: docs, destination: "https://docs.test/pages"}
  - {id: post, destination: api.test/notes, methods: [POST], payload_class: small, justification: own}
deny: [bad.test]
payload_classes: {small: {max_bytes: 1KiB}}
"""
PYPI = '{preset: pypi@1, with: {registry: "https://index.test/simple/", files: files.test}}'


def including(*entries, **files):
    text = HEAD + "include:\n" + "".join(f"  - {entry}\n" for entry in entries)
    return load(text, files={f"{name}.yaml": content for name, content in files.items()})


def test_a_rule_set_gives_its_rules_denials_and_classes_and_is_pinned():
    policy = including("file: base.yaml", base=BASE)
    assert reason(policy, "docs.test/pages/1") == "allowed"
    assert reason(policy, "POST api.test/notes", body_size=2000) == "payload-too-large"
    assert policy.denial("bad.test")
    assert policy.sources[1] == ("base.yaml", sha256(BASE.encode()).hexdigest())
    assert policy.hash == load(BASE + "agent: a\n").hash


def test_a_file_saved_on_windows_means_the_same():
    saved = ("\ufeff" + BASE.replace("\n", "\r\n")).encode()
    assert including("file: base.yaml", base=saved).hash == including("file: base.yaml", base=BASE).hash


def test_rules_inherit_what_they_do_not_state_and_the_sooner_expiry():
    outer = "version: 1\ninclude: [{file: base.yaml, expires_at: 2027-03-01T00:00:00Z}]"
    entry = "{file: outer.yaml, justification: OPS-1, expires_at: 2027-01-02T00:00:00Z}"
    policy = including(entry, outer=outer, base=BASE)
    assert [(rule.justification, rule.expires_at) for rule in policy.rules] == [
        ("OPS-1", NOW + DAY),
        ("own", NOW + DAY),
    ]


def test_an_include_can_justify_a_rule_that_writes():
    writes = BASE.replace(", justification: own", "")
    assert error(including, "file: w.yaml", w=writes) == (
        'w.yaml:4: rule "post": it permits writes (POST), so it needs a "justification" '
        "(included at c.yaml:4)"
    )
    assert including("{file: w.yaml, justification: OPS-1}", w=writes).rule("post").justification == "OPS-1"


def test_what_is_included_twice_alike_counts_once():
    outer = f"version: 1\ninclude: [{{file: base.yaml}}, {PYPI}]"
    policy = including("file: base.yaml", PYPI, "file: outer.yaml", base=BASE, outer=outer)
    assert [rule.id for rule in policy.rules] == ["docs", "post", "pypi-index", "pypi-files"]


def test_a_second_use_of_a_preset_has_ids_of_its_own():
    policy = including(PYPI, PYPI.replace("index.test", "other.test"))
    assert [rule.id for rule in policy.rules] == ["pypi-index", "pypi-files", "pypi-index-2", "pypi-files-2"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("preset: pypi", 'c.yaml:4: include: preset: "pypi": name its version, as in pypi@1'),
        ("preset: pypi@9", "the latest is pypi@1"),
        ("preset: pipy@1", "there is no such preset"),
        ("preset: pypi@1", 'c.yaml:4: include: with: "registry" is missing'),
        ("{preset: pypi@1, with: {registry: a.test, file: b.test}}", 'did you mean "files"?'),
        ("{preset: pypi@1, with: {registry: '*.a.test'}}", "name one host"),
        ("preset: anthropic@1", 'give either "credential"'),
        ("{preset: anthropic@1, with: {credential: own}}", "expected the name of a file"),
        ("{preset: openai@1, with: {credential: k, server_tools: true}}", 'needs a "justification"'),
        ("{preset: github-repo@1, with: {repo: a/b, push: refs/heads/x}}", 'needs a "credential"'),
        ("{preset: github-repo@1, with: {repo: 'a/*'}}", "write OWNER/NAME"),
        ("{preset: github-repo@1, with: {repo: a/..}}", "write OWNER/NAME"),
        ("{file: a.yaml, preset: pypi@1}", "give either"),
        ("{file: base.yaml, with: {a: b}}", "a file has no parameters"),
        ("file: https://a.test/rules.yaml", "a local file"),
        ("file: whole.yaml", 'whole.yaml:2: a rule set has no "agent"'),
        (
            "file: loop.yaml",
            "loop.yaml:2: include: the includes form a cycle: c.yaml -> loop.yaml -> loop.yaml",
        ),
        ("file: c.yaml", "the includes form a cycle"),
    ],
)
def test_a_bad_include_is_refused_with_its_line(entry, message):
    assert message in error(
        including, entry, base=BASE, whole=HEAD, loop="version: 1\ninclude: {file: loop.yaml}"
    )


def test_depth_and_number_have_limits():
    chain = {f"f{n}": f"version: 1\ninclude: {{file: f{n + 1}.yaml}}" for n in range(1, MAX_DEPTH)}
    assert including("file: f1.yaml", **chain, **{f"f{MAX_DEPTH}": BASE}).rule("docs")
    chain["f0"] = "version: 1\ninclude: {file: f1.yaml}"
    assert "nested more than" in error(including, "file: f0.yaml", **chain, **{f"f{MAX_DEPTH}": BASE})
    assert f"at most {MAX_INCLUDES}" in error(including, *[PYPI] * (MAX_INCLUDES + 1))


def test_a_message_about_a_rule_names_its_include():
    text = f"{HEAD}include: [{PYPI}]"
    assert (
        'rule "pypi-index" (from pypi@1, included at c.yaml:3): this node requires "justification"'
        in error(load, text, require=["justification"])
    )


def test_a_preset_flag_takes_the_latest_version_and_combines_with_allow():
    flags = {"presets": ["PyPI, registry=index.test/simple,files=a.test,files=b.test"], "allow": ["c.test"]}
    policy = assemble(flags, reader({}), NOW)
    assert policy.agent == "ad-hoc"
    assert {reason(policy, url) for url in ("index.test/simple/x/", "a.test/x", "b.test/x", "c.test")} == {
        "allowed"
    }
    assert "can only narrow" in error(load, HEAD, presets=flags["presets"])
    assert "KEY=VALUE" in error(assemble, {"presets": ["pypi,index.test"]}, reader({}), NOW)


def test_widening_takes_a_preset_but_not_a_separate_budget():
    policy = load(f"{HEAD}budget: {{credentials: [k]}}")

    def widen(preset):
        return extra_rules(policy, {"presets": [preset]}, reader({}), NOW, "dana", "OPS-1")

    assert [rule.justification for rule in widen("maven,registry=java.test")] == ["OPS-1"]
    assert "separate" in error(widen, "anthropic,credential=k")


def test_observing_needs_no_policy():
    assert assemble({"observe": True}, reader({}), NOW).rules == ()


def test_commands_read_includes_from_the_including_files_folder(cli):
    files = {
        "org/base.yaml": BASE,
        "app/c.yaml": f"{HEAD}include:\n- file: ../org/base.yaml\n",
        "none.yaml": "",
    }
    assert cli("validate", "app/c.yaml", "org/base.yaml", files=files).status == 0
    assert (
        'rule "docs" (from app/../org/base.yaml, included at app/c.yaml:4): '
        in cli("diff", "none.yaml", "app").out
    )
    missing = cli("validate", "app/c.yaml", files={"app/c.yaml": f"{HEAD}include:\n- file: gone.yaml\n"})
    assert missing.err == "app/c.yaml:4: include: app/gone.yaml: cannot read it: No such file or directory\n"
    folder = cli("validate", "app/c.yaml", files={"app/c.yaml": f"{HEAD}include:\n- file: ../org\n"})
    assert "is a folder" in folder.err


def test_a_folder_may_hold_a_contract_and_its_rule_set(cli):
    files = {"all/base.yaml": BASE, "all/c.yaml": f"{HEAD}include: [{{file: base.yaml}}]"}
    assert cli("explain", "-c", "all", "docs.test/pages", files=files).status == 0
    assert '"agent" is missing' in cli("validate", "all/base.yaml").err
