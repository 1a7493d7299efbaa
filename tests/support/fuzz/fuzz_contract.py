"""Any bytes as a contract or run spec: a policy that survives storage, or an error fit for a terminal."""

import msgspec

from ebpf_egress.config.sources import PolicyError
from ebpf_egress.policy.decide.reach import name_decision, network_routes, routes
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.request import RequestFacts

NOW = 1_800_000_000
CONTRACT = b"""\
version: 1
agent: a
budget: {destinations: 5, bytes_out: 10MiB, window: 1h30m, names: unlimited, credentials: [t]}
rules:
- id: api
  destination: https://api.a.test/v1/*/
  class: third-party-api
  methods: [GET, POST]
  payload_class: small
  credential: {name: t, header: X-Key, prefix: "k "}
  budget: {bytes_out: 1MB}
  justification: OPS-1
  expires_at: 2099-09-30T00:00:00Z
- {id: web, destination: [b.test, "**.c.test:8443"]}
payload_classes:
  small: {max_bytes: 4KiB, content_types: [application/json], json_schema: {type: object}, forbid: [secrets]}
"""
FINE_RULES = b"""\
version: 1
agent: a
rules:
- {id: a, destination: api.a.test/v1/*%2F*, except: [/v1/*/keys], ignore_case: true, then_drop: [b, c]}
- {id: b, destination: g.test/o/r, git: {push: [refs/heads/a/*], options: [ci.skip]}, justification: T}
- {id: c, destination: "tcp://db.a.test:400-5000", expires_at: 2099-01-02}
- {id: d, destination: g.test/graphql, graphql: [query, mutation.a], cookies: strip, justification: T}
- {id: e, destination: m.test/mcp, exact: true, mcp: {tools: [a*]}, payload_class: p, justification: T}
payload_classes: {p: {redact: [secrets]}}
inbound: [{port: "*", from: 192.0.2.0/24}]
"""
SEEDS = [
    CONTRACT,
    FINE_RULES,
    b"\xef\xbb\xbf" + CONTRACT.replace(b"\n", b"\r\n"),
    b"{version: 1, agent: a, rules: [{id: db, destination: 'tcp://db.a.test:5', networks: [10.20.0.0/16]}]}",
    b"{version: 1, agent: a, rules: [{id: n, destination: ['udp://203.0.113.0/24:1', 'tcp://[2001:db8::1]:2']}]}",
    b"{version: 1, agent: a, rules: [], deny: ['**.a.test', {id: d, class: c, hosts: [192.0.2.0/24]}]}",
    b"{version: 1, agent: a, rules: [], inbound: [{port: 8080, from: [192.0.2.0/24]}]}",
    b"requesting_agent: a\ndestination: &d http://**\ncapabilities: [read-only-fetch]\npurpose: *d\n",
    "requesting_agent: a\ndestination: b\u00fccher.test\nexpires_at: 2099-01-02 03:04 +01:00\n".encode(),
    b"version: 1\nidentity: user:a\nreach: {api: [read-only-fetch]}\nbudget: {window: 10m}\n",
]


def check(data):
    def read(path):
        return [(path, data if path == "fuzzed.yaml" else CONTRACT)]

    for flags in ({"contracts": ["fuzzed.yaml"]}, {"contracts": ["good.yaml"], "spec": "fuzzed.yaml"}):
        try:
            policy = assemble(flags, read, NOW)
        except PolicyError as error:
            assert error.problems
            assert str(error).replace("\n", "").isprintable()
        else:
            check_policy(policy)


def check_policy(policy):
    stored = Policy.from_json(msgspec.json.encode(policy.to_stored()))
    assert stored.hash == policy.hash
    network_routes(policy, NOW)
    for host in ("api.a.test", "db.a.test", "x.c.test"):
        request = RequestFacts("https", host, 443, "GET", "/v1/x/y")
        verdict = decide(policy, request, NOW)
        assert decide(stored, request, NOW).reason == verdict.reason
        if verdict.allowed:
            assert name_decision(policy, host, NOW).allowed
        assert routes(policy, host, "203.0.113.1", NOW, own={"203.0.113.1"}) == [] or any(
            rule.networks for rule in policy.rules
        )
