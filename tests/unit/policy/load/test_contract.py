import json
import re

import pytest
import yaml

from ebpf_egress.policy.credentials import Credential
from ebpf_egress.policy.rules import Budget
from tests.support.policies import EXAMPLES, NOW, contract, error, load, policy

HEAD = "version: 1\nagent: a\n"
RULE = HEAD + "rules:\n  - id: x\n    destination: a.test\n"


def redump(**style):
    return lambda text: yaml.dump(yaml.load(text, yaml.BaseLoader), **style)


def swap(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE)


RESAVINGS = {
    "CRLF": swap("\n", "\r\n"),
    "CR": swap("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "no last newline": str.rstrip,
    "document markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "trailing separator": lambda text: f"{text}---\n",
    "trailing spaces": swap("\n", " \t\n"),
    "blank lines": swap("\n", "\n\n"),
    "comments": swap("\n", "  # a note\n"),
    "indented": swap("^", "    "),
    "spaces around colons": swap(r"^( *\w+): ", r"\1 :   "),
    "upper-case hosts": swap(r"(https://)?[a-z.]+\.test\b", lambda match: match[0].upper()),
    "trailing dots": swap(r"\.test\b", ".test."),
    "default ports": swap(r"\.test/", ".test:443/"),
    "lower-case methods": swap("GET|HEAD|POST", lambda match: match[0].lower()),
    "capitalised words": swap("read-only-fetch|identifier-only|public-web", lambda match: match[0].title()),
    "spaced sizes": swap(r"(\d)([KM]iB)", r"\1 \2"),
    "lower-case sizes": swap("[KM]iB", lambda match: match[0].lower()),
    "plain bytes": swap(r"(\d+)KiB", lambda match: str(int(match[1]) * 1024)),
    "plain seconds": swap(r"(\d+)m$", lambda match: str(int(match[1]) * 60)),
    "spelt durations": swap(r"(\d+)m$", r"\1 minutes"),
    "other zone": swap("T00:00:00Z", "T01:00:00+01:00"),
    "spaced time": swap("T00:00:00Z", " 00:00 UTC"),
    "milliseconds": swap("T00:00:00Z", "t00:00:00.000z"),
    "round trip": lambda text: yaml.safe_dump(yaml.safe_load(text)),
    "flow style": lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True, width=40),
    "JSON": lambda text: json.dumps(yaml.safe_load(text), indent="\t", default=str),
}


@pytest.mark.parametrize("how", RESAVINGS)
def test_resaving_an_example_keeps_its_meaning(how):
    changed = 0
    for path in [*EXAMPLES.glob("*.yaml"), *EXAMPLES.glob("exceptions/*.yaml")]:
        text = path.read_text()
        resaved = RESAVINGS[how](text)
        changed += resaved != text
        assert load(resaved.encode()).hash == load(text.encode()).hash, path.name
    assert changed


@pytest.mark.parametrize("quote", ["'", '"'])
def test_quoting_every_value_keeps_the_meaning(quote):
    text = (EXAMPLES / "coding-agent.yaml").read_text()
    assert load(redump(default_style=quote)(text)).hash == load(text).hash


def test_a_json_schema_has_only_jsons_own_types():
    loaded = policy(top="payload_classes: {p: {json_schema: {enum: [no, 010, 1:30, 7, true, '7', null]}}}")
    assert loaded.payload_classes["p"].json_schema == {"enum": ["no", "010", "1:30", 7, True, "7", None]}


def test_defaults():
    loaded = policy("destination: a.test, credential: token")
    assert loaded.budget == Budget(256, 1 << 30, 86400, 4096, ("token",))
    assert loaded.rules[0].class_ == "unknown"


@pytest.mark.parametrize(
    ("written", "credential"),
    [
        ("own", Credential()),
        ("t", Credential("t", "Authorization", "Bearer ")),
        ("{name: t, header: x-api-key}", Credential("t", "X-Api-Key", "")),
        ("{name: t, prefix: 'token '}", Credential("t", "Authorization", "token ")),
        ("{name: t, prefix: ''}", Credential("t", "Authorization", "")),
        ("{name: t, basic_user: git}", Credential("t", basic_user="git")),
        (f"{{own_sha256: [{'AB' * 32}]}}", Credential(own_sha256=frozenset({"ab" * 32}))),
    ],
)
def test_credential_forms(written, credential):
    assert policy(f"destination: a.test, credential: {written}").rules[0].credential == credential


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("```yaml\n" + HEAD + "```", 1, "code fence"),
        (RULE + "    credential: own.", 6, "either end"),
        ("- a.test", 1, "expected keys and values"),
        ("agent: a\nrules: []", 1, '"version" is missing'),
        ("version: 2\nagent: a", 1, "reads version 1"),
        (HEAD + "---\n" + HEAD, 4, "second document"),
        (HEAD + "budget: {window: 1h}\nbudget: {names: 5}", 4, 'duplicate key "budget", first on line 3'),
        (HEAD + "budget:\n\twindow: 1h", 4, "tab"),
        (HEAD + "budget:\n  window: 1h\n\tnames: 5", 5, "tab"),
        (HEAD + "budget:\n\u00a0\u00a0window: 1h", 4, "ordinary space"),
        (HEAD + "Rules: []", 3, 'did you mean "rules"'),
        (HEAD + "budget: {window:1h}", 3, "space after a colon"),
        (HEAD + "budget:\n  window:", 4, "no value"),
        (HEAD + "budget: {window: no}", 3, "write a duration"),
        (HEAD + "budget: {window: 1:30}", 3, "write a duration"),
        (HEAD + "budget: {window: 1.800}", 3, "fraction or thousands"),
        (HEAD + "budget: {window: 0}", 3, "more than zero"),
        (HEAD + "budget: {destinations: 010}", 3, "leading zero"),
        (HEAD + "budget: {destinations: -1}", 3, "unlimited"),
        (HEAD + "budget: {destinations: true}", 3, "whole number"),
        (HEAD + "budget: {bytes_out: 10M}", 3, "10MiB (powers of 1024) or 10MB"),
        (HEAD + "budget: {bytes_out: 1.024}", 3, "write a size"),
        (HEAD + "budget:\n  bytes_out: 1,5MB", 4, "comma"),
        (HEAD + "budget: {bytes_out: 99999999TiB}", 3, "the most is"),
        (HEAD + "deny: [*.a.test]", 3, "in quotes"),
        (HEAD + "deny:\n- **.a.test", 4, "in quotes"),
        (HEAD + "deny: ['https://a.test']", 3, "no scheme, port or path"),
        (HEAD + "deny: [\u201ca.test\u201d]", 3, "curly quotes"),
        (HEAD + "inbound: [{port: 8080}]", 3, '"from" is missing'),
        (HEAD + "payload_classes: {none: {}}", 3, "not built in"),
        (HEAD + "payload_classes: {p: {json_schema: {type: objet}}}", 3, "objet"),
        (
            HEAD + "payload_classes: {p: {json_schema: {items: {maxlength: 5}}}}",
            3,
            'did you mean "maxLength"',
        ),
        (HEAD + "payload_classes: {p: {json_schema: {$ref: 'https://a.test/s'}}}", 3, "into this schema"),
        (HEAD + "payload_classes: {p: {json_schema: {pattern: '('}}}", 3, "regex"),
        (RULE + "    method: [GET]", 6, 'rule "x": unknown key "method"; did you mean "methods"?'),
        (RULE + "    methods: GET, HEAD", 6, "as a list: [GET, HEAD]"),
        (RULE + "    methods: [GTE]", 6, "GET"),
        (RULE + "    methods: []", 6, "empty"),
        (RULE + "    methods: [POST]", 4, '"justification"'),
        (RULE + "    capabilities: [form-submission]", 4, '"justification"'),
        (RULE + "    capabilities: [read-only]", 6, 'did you mean "read-only-fetch"'),
        (RULE + "    capabilities: [tunnel]\n    credential: t", 6, "never decrypted"),
        (RULE + "    credential: no", 6, "leave it out"),
        (RULE + "    credential: ../key", 6, "letters, digits"),
        (RULE + '    credential: {name: t, prefix: "a\\r\\nX: "}', 6, "printable ASCII"),
        (RULE + "    credential: {name: t, header: Host}", 6, "cannot carry"),
        (RULE + "    credential: {name: t, header: X, basic_user: u}", 6, "{name, basic_user}"),
        (RULE + "    payload_class: identifier_only", 4, 'did you mean "identifier-only"'),
        (RULE + "    expires_at: 2027-09-30 17:00", 6, "no zone; write 2027-09-30T17:00Z"),
        (RULE + "    expires_at: 01/02/2027", 6, "year first"),
        (RULE + "    expires_at: 2027-02-30T00:00:00Z", 6, "no such time"),
        (RULE + "    expires_at:", 6, "no value"),
        (RULE + "    justification: ticket #4821", 6, 'drops "#4821" as a comment'),
        (RULE + "    purpose: note: this", 6, "in quotes"),
        (RULE + "    purpose: !!python/name:os.system x", 6, "tag"),
        (RULE + "  - id: X\n    destination: b.test", 6, "already used at c.yaml:4"),
        (contract("destination: 'tcp://a.test:22', methods: [GET]"), 4, "cannot be inspected"),
        (contract("destination: 'https://**'"), 4, "must state its capabilities"),
        (
            contract("destination: a.test, credential: s", "destination: a.test/, credential: t"),
            5,
            "ties with",
        ),
        (contract("destination: a.test/*/y, credential: s", "destination: a.test/x/*"), 5, "ties with"),
        ((HEAD + "# café").encode("cp1252"), 3, "save the file as UTF-8"),
        (HEAD.encode("utf-16"), 1, "save the file as UTF-8"),
        (HEAD + "\x1b[2J", 3, "control character"),
    ],
)
def test_an_error_names_the_line_and_the_cause(text, line, cause):
    messages = error(load, text).split("\n")
    assert any(message.startswith(f"c.yaml:{line}: ") and cause in message for message in messages), messages


def test_all_errors_come_at_once():
    text = contract("destinaton: a.test", "destination: 'a b', class: '?'", top="budget: {window: soon}")
    assert [line.split(": ")[0] for line in error(load, text).split("\n")] == [
        f"c.yaml:{n}" for n in (4, 5, 5, 6)
    ]


def test_different_credentials_do_not_tie_if_no_request_passes_both():
    reads, writes = "destination: a.test, credential: s", "destination: a.test, credential: t"
    assert policy(reads, f"{writes}, methods: [POST], justification: T").budget.credentials == ("s", "t")
    assert not policy(reads, f"{writes}, expires_at: 2020-01-01T00:00:00Z").rules[1].live(NOW)
