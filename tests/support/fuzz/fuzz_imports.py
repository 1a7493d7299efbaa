"""Any bytes as an allowlist, a rule set, a preset flag or a registry: a result, or a plain error."""

import contextlib

from ebpf_egress.config.sources import PolicyError, Source
from ebpf_egress.policy.importers.convert import convert
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.project.survey import without_secrets

NOW = 1_800_000_000
INCLUDER = b"{version: 1, agent: a, include: [{file: set.yaml, justification: j}]}"
SEEDS = [
    b"a.test:443 .b.test\n*.c.test, https://d.test/e\n203.0.113.0/24:22\n",
    b'// c\n{"sandbox": {"network": {"allowedDomains": ["*.a.test",], "deniedDomains": ["\\ud83d\\ude80"]}}}',
    b"jobs: {j: {steps: [{with: {allowed-endpoints: a.test:443}}]}}",
    b"endpoints: [{host: a.test, port: 443, rules: [{allow: {method: GET, path: '/**/a*'}}]}]",
    b"network_policies: {n: {endpoints: "
    b"[{host: a.test, ports: [1], protocol: graphql, access: full, path: /g}]}}",
    b"{apiVersion: v, kind: Cilium, spec: {egress: [{toFQDNs: [{matchName: a.test}]}], "
    b"egressDeny: [{toCIDR: [::/1]}]}}",
    b"{version: 1, include: [{preset: pypi@1, "
    b"with: {registry: a.test/simple, files: [b.test], credential: c}}]}",
    b"{version: 1, rules: [{id: r, destination: a.test}], "
    b"include: [{file: other.yaml, expires_at: 2099-01-01}]}",
    b"github-repo,repo=a/b,push=refs/heads/*,credential=c,host=a.test,pull_requests=yes",
    b"npm,registry=https://a.test/b,user=u,credential=c,networks=10.0.0.0/8",
    b"https://user:password@a.test:8443/simple/?token=t",
]


def check(data):
    text = data.decode(errors="replace")
    with _plain_errors():
        for draft in convert(Source("list", data)):
            contract = draft.as_yaml("a").encode()
            with _plain_errors():
                assemble({"contracts": ["c"]}, lambda path: [(path, contract)], NOW)  # noqa: B023
    with _plain_errors():
        assemble({"contracts": ["c"]}, lambda path: [(path, INCLUDER if path == "c" else data)], NOW)
    with _plain_errors():
        assemble({"presets": [text]}, lambda _: [], NOW)
    clean = without_secrets(text) or ""
    assert "?" not in clean and "@" not in "/".join(clean.split("/")[:3])


@contextlib.contextmanager
def _plain_errors():
    try:
        yield
    except PolicyError as error:
        assert error.problems and str(error).replace("\n", "").isprintable()
