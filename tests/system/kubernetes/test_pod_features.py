"""Includes, presets, the proxy, credential sources and `reach` work for pods as they do elsewhere."""

import json
import random

from ebpf_egress.lab.origins import Reply
from tests.support.squid import behind_squid
from tests.system.kubernetes.control_plane import eventually

CONTRACTS = {
    "base.yaml": "version: 1\nrules: [{id: drop, destination: 'tcp://drop.example.test:9000'}]\n",
    "writer.yaml": """\
version: 1
agent: writer
include:
  - file: base.yaml
  - {preset: pypi@1, with: {registry: "https://index.example.test/simple/"}}
rules:
  - {id: crm, destination: "https://crm.example.test/v1/", methods: [GET], credential: crm}
  - {id: app, destination: "https://app.example.test/v1/", credential: {name: app, env: [APP_TOKEN]}}
""",
}


def test_a_pod_behind_a_proxy_uses_includes_presets_and_credential_sources(make_node, namespace):
    proxies = []

    def prepare(lab):
        proxies.append(behind_squid(lab))
        token = json.dumps({"access_token": "from-oauth", "token_type": "Bearer", "expires_in": 600})
        lab.world.https("id.example.test", app=lambda _: Reply(token.encode()))
        client = {"token_url": "https://id.example.test/token", "client_id": "agents"}
        client["client_secret_file"] = lab.write("client-secret", "the-client-secret", 0o600)
        lab.configure(
            credentials={"crm": {"oauth2": client}, "app": {"exec": ["/bin/echo", "from-a-command"]}}
        )

    node = make_node(prepare=prepare, contracts=CONTRACTS)
    origins = {name: node.lab.world.https(f"{name}.example.test") for name in ("index", "crm", "app")}
    sandbox = node.start(namespace.pod())

    def status_of(url, *options):
        script = f'. {sandbox.trust}/env && exec curl -so /dev/null -w "%{{http_code}}" "$@"'
        return sandbox.run(
            "sh", "-c", script, "-", "--cacert", sandbox.trust / "ca.pem", *options, url
        ).stdout

    assert sandbox.send(100) and node.drop.received == 100
    assert status_of("https://index.example.test/simple/idna/") == "200"
    assert status_of("https://index.example.test/simple/idna/", "-dupload") == "403"
    for name, token in (("crm", "from-oauth"), ("app", "from-a-command")):
        assert status_of(f"https://{name}.example.test/v1/7") == "200"
        assert origins[name].requests[0].headers["Authorization"] == f"Bearer {token}"
    assert "export APP_TOKEN=" in (sandbox.trust / "env").read_text()
    proxies[0].wait_for("CONNECT", "drop.example.test:9000")


def test_reach_answers_over_what_the_nodes_printed(make_node, namespace, tmp_path):
    nodes = [make_node(settings={"audit_stdout": True}) for _ in range(2)]
    sender, quiet = (node.start(namespace.pod()) for node in nodes)
    assert sender.send(1000)
    nodes[0].lab.stop_daemon()
    nodes[0].start_daemon()
    assert sender.send(500)
    for node, sandbox in zip(nodes, (sender, quiet), strict=True):
        sandbox.stop()
        eventually(lambda node=node: '"run_ended"' in node.lab.daemon_log.read_text())
        node.lab.stop_daemon()
    lines = [
        f"[pod/{n.name}/daemon] {line}\n" for n in nodes for line in n.lab.daemon_log.read_text().splitlines()
    ]
    lab, keys = nodes[0].lab, []
    for node in nodes:
        keys += ["--key", lab.write(f"{node.name}.pem", node.lab.egress("key", check=True).stdout)]

    def reach(folder, lines):
        mixed = random.Random(1).sample(lines * 2, 2 * len(lines))
        lab.egress("kubernetes", "collect", "-o", tmp_path / folder, input="".join(mixed), check=True)
        return json.loads(
            lab.egress("reach", "drop.example.test", "--dir", tmp_path / folder, *keys, "--json").stdout
        )

    answer = reach("whole", lines)
    assert (answer["complete"], answer["bytes_out"]) == (True, 1500), answer["causes"]
    did = {run["node"]: (run["could"], run["did"]) for run in answer["runs"]}
    assert did == {nodes[0].name: (True, True), nodes[1].name: (True, False)}
    answer = reach("lossy", [line for line in lines if '"event":"decision"' not in line])
    assert not answer["complete"] and nodes[0].name in answer["causes"][0]
