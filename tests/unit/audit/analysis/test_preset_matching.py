import yaml

from ebpf_egress.audit.analysis.propose import propose
from tests.support.events import decision, ended, policy, started

BY_HAND = """
    version: 1
    agent: intake
    rules:
      - {id: index, destination: "https://index.test/", methods: [GET, PUT], justification: OPS-1}
      - {id: files, destination: "https://files.test/"}
      - {id: docs, destination: "https://docs.test/"}
"""


def request(rule, host, path, method="GET"):
    capability = "read-only-fetch" if method == "GET" else "authenticated-write"
    known = {"scheme": "https", "protocol": "tcp", "layer": "http", "capability": capability}
    return decision(**known, rule=rule, host=host, method=method, path=path)


INSTALL = [
    request("index", "index.test", "/simple/a/"),
    request("files", "files.test", "/ab/a-1-py3-none-any.whl"),
    request("docs", "docs.test", "/guide/start"),
]


def proposed(contract, events):
    text = propose("intake", [started(policy(contract)), *events, ended()]).as_yaml()
    assert policy(text)
    return yaml.safe_load(text)


def test_a_preset_stands_for_the_rules_whose_requests_it_allows():
    contract = proposed(BY_HAND, INSTALL)
    assert contract["include"] == [
        {
            "preset": "pypi@1",
            "with": {"registry": "https://index.test/simple", "files": "https://files.test"},
            "justification": "REVIEW: it stands for index, files",
        }
    ]
    assert [rule["id"] for rule in contract["rules"]] == ["docs"]


def test_a_rule_that_did_more_than_the_preset_allows_stays():
    contract = proposed(BY_HAND, [*INSTALL, request("index", "index.test", "/upload/a", "PUT")])
    assert [rule["id"] for rule in contract["rules"]] == ["index", "docs"]


def test_a_preset_that_the_agent_has_is_kept_as_it_is():
    include = {"preset": "claude-code@1", "with": {"credential": "key", "url": "https://model.test"}}
    contract = yaml.safe_dump({"version": 1, "agent": "intake", "include": [include]})
    found = proposed(contract, [request("claude-code-inference", "model.test", "/v1/messages", "POST")])
    assert (found["include"], found["rules"]) == ([include], [])
