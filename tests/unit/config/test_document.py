import pytest

from ebpf_egress.config import document
from tests.support.policies import error, load

HEAD = "version: 1\nagent: a\n"


@pytest.mark.parametrize(
    "word", ["no", "Off", "yes", "true", "010", "0x1F", "1e3", "1.10", "1_000", "2027-01-01"]
)
def test_a_scalar_that_yaml_would_convert_stays_text(word):
    loaded = load(
        f"version: 1\nagent: {word}\nrules: [{{id: {word}, destination: a.test, justification: {word}}}]"
    )
    assert (loaded.agent, loaded.rules[0].id, loaded.rules[0].justification) == (word, word, word)


def test_anchors_and_merges_work_and_own_keys_win():
    loaded = load(
        HEAD
        + "rules:\n- &base {id: x, destination: a.test, methods: GET}\n- {<<: *base, id: y, methods: [HEAD]}"
    )
    assert [(rule.id, rule.methods) for rule in loaded.rules] == [("x", {"GET"}), ("y", {"HEAD"})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (document.MAX_BYTES + 1), "limit of 4 MiB"),
        ("[" * 100_000, "limit of 32 levels"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
            "limit of 32 levels",
        ),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "500,000 values",
        ),
        (f"a: &a {'x' * 1_000_000}\nb: [{'*a, ' * 20}]", "16 MiB"),
        ("a: &a [*a]", "no anchor"),
    ],
    ids=["size", "nesting", "nesting by alias", "aliases", "aliased text", "cycle"],
)
def test_a_file_past_a_limit_is_refused_before_the_rest_is_read(text, cause):
    assert cause in error(load, text + "\n\t@ this would be a syntax error")
