"""Each placement puts the secret where the origin wants it, and an echo of it gives nothing away."""

import base64
import gzip
import json
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, quote, unquote

import grpc
import pytest
import yaml
from websockets.sync.client import connect
from websockets.sync.server import serve

from ebpf_egress.lab import Reply, wait_for
from ebpf_egress.policy.credentials import PLACEHOLDER
from tests.support.contracts import contract_flags
from tests.support.model_api import ANSWER, ModelApi
from tests.support.real_clients import model_turn
from tests.support.runc import Container
from tests.support.sandboxes import InCgroup
from tests.system.broker.helpers import WRITES, new_name, read_until

# The client sends each word only once it has the answer to the last.
CHAT = """
import grpc, queue, sys
words = queue.Queue()
channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())
call = channel.stream_stream("/open/Chat")(iter(words.get, None), timeout=90)
for word in (b"one ", b"two "):
    words.put(word)
    print(next(call).decode())
words.put(None)
assert not list(call)
print(dict(call.trailing_metadata())["echo"])
"""


def test_every_echo_is_masked_and_raises_one_alert(site, vault, agent_for, host):
    secret, seen = vault.secret("echoed"), []

    def echo(request):
        seen.append(request.headers["Authorization"] or seen[-1])
        value = seen[-1].encode()
        return {
            "header": Reply(headers={"X-Echo": seen[-1], "Set-Cookie": f"id={secret}"}),
            "body": Reply(value),
            "bytewise": Reply(bytes([byte]) for byte in value),
            "base64": Reply(base64.b64encode(value)),
            "gzip": Reply(gzip.compress(value), headers={"Content-Encoding": "gzip"}),
            "gzip-stream": Reply([gzip.compress(value * 50_000)], headers={"Content-Encoding": "gzip"}),
            "unknown": Reply(value[::-1], headers={"Content-Encoding": "reversed"}),
        }[request.path.split("/")[2]]

    site.world.https(host, app=echo)
    agent = agent_for({"destination": f"{host}/a", "credential": "echoed"}, {"destination": f"{host}/b"})
    masked = b"Bearer " + b"*" * len(secret)
    for ask in (agent.ask, agent.ask_http2):
        assert ask("GET", f"https://{host}/a/header").headers["x-echo"].encode() == masked
        for path in ("a/body", "a/bytewise", "a/gzip", "b/body"):
            assert ask("GET", f"https://{host}/{path}").body == masked
        assert b"*" * 30 in ask("GET", f"https://{host}/a/base64").body
        refused = ask("GET", f"https://{host}/a/unknown")
        assert (refused.status, json.loads(refused.body)["reason"]) == (502, "response-unreadable")
    assert agent.ask("GET", f"https://{host}/a/gzip-stream").body == masked * 50_000
    vault.seen[-1] = "It has been compared whole."
    assert masked in agent.ask_fetch("GET", f"https://{host}/a/body").body
    assert set(seen) == {f"Bearer {secret}"}
    site.wait_event(run_id=agent.id, kind="credential-masked")
    (alert,) = site.events(run_id=agent.id, kind="credential-masked")
    assert (alert["credential"], alert["destinations"]) == ("echoed", [host])
    notifications = site.dir / "notifications"
    wait_for(lambda: notifications.exists() and alert["message"][-40:] in notifications.read_text())


def test_curl_cannot_follow_a_redirect_with_it_to_another_host(site, vault, host):
    secret, other = vault.secret("redirected"), new_name()
    site.world.https(host, app=lambda _: Reply(b"", 302, {"Location": f"https://{other}/?k={quote(secret)}"}))
    far = site.world.https(other)
    rules = [{"destination": host, "credential": "redirected"}, {"destination": other}]
    assert vault.run(rules, "curl", "-sSLi", f"https://{host}/").returncode == 0
    assert [request.path.rstrip("*") for request in far.requests] == ["/?k="]


def test_an_event_arrives_before_the_origin_sends_the_next(site, vault, agent_for, host):
    secret, read = vault.secret("streamed"), threading.Semaphore(0)

    def events():
        for text in ("one", secret, "three"):
            yield f"data: {text}\n\n".encode()
            read.acquire(timeout=60)

    site.world.https(host, app=lambda _: Reply(events(), headers={"Content-Type": "text/event-stream"}))
    sock = agent_for({"destination": host, "credential": "streamed"}).tls(host)
    sock.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    for text in ("one", "*" * len(secret), "three"):
        assert read_until(sock, b"\n\n").endswith(f"data: {text}\n\n".encode())
        read.release()


def test_a_websocket_is_masked_although_both_ends_offer_compression(site, vault, agent_for, host):
    secret = vault.secret("socket")

    def echo(peer):
        value = peer.request.headers["Authorization"]
        for _ in peer:
            peer.send(value)
            peer.send([value[:20], value[20:]])

    listener = site.world.listen(site.world.place(host), 443)
    with serve(echo, sock=listener, ssl=site.ca.server_context(host)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = agent_for({"destination": host, "credential": "socket", **WRITES})
        trust = ssl.create_default_context(cafile=site.state_dir / "ca/ca.pem")
        with connect(f"wss://{host}/", sock=agent.connect(host, 443), ssl=trust, proxy=None) as client:
            client.send("go")
            assert [client.recv(30), client.recv(30)] == ["Bearer " + "*" * len(secret)] * 2


def test_a_grpc_stream_is_masked_message_by_message_and_in_its_trailers(site, vault, host):
    secret = vault.secret("grpc")

    def chat(words, context):
        value = dict(context.invocation_metadata())["authorization"]
        yield from (word + value.encode() for word in words)
        context.set_trailing_metadata([("echo", value)])

    methods = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    handlers = [grpc.method_handlers_generic_handler("open", methods)]
    server, issued = grpc.server(ThreadPoolExecutor(2), handlers), site.ca.issue(host)
    address, pair = site.world.place(host), (issued.key.read_bytes(), issued.certificate.read_bytes())
    with site.world.entered():
        server.add_secure_port(f"{address}:443", grpc.ssl_server_credentials([pair]))
        server.start()
    rule = {"destination": host, "credential": "grpc", **WRITES}
    try:
        done = vault.run([rule], sys.executable, "-c", CHAT, host, timeout=120)
    finally:
        server.stop(0).wait()
    masked = "Bearer " + "*" * len(secret)
    assert done.stdout.splitlines() == [f"one {masked}", f"two {masked}", masked], done.stderr


def test_several_go_in_headers_the_query_and_the_path_and_are_counted(site, vault, agent_for, host):
    names = ("key", "user:alice/app", "param", "bot")
    key, app, param, bot = map(vault.secret, names)
    origin = site.world.https(host, app=lambda request: Reply(request.path.encode()))
    credentials = [
        {"name": "key", "header": "X-Key", "replaces": "X-Auth-Token"},
        {"name": "app", "header": "X-App"},
        {"name": "param", "query": "key"},
        {"name": "bot", "path": True},
    ]
    rule = {"id": "bot", "destination": f"{host}/bot{{credential}}/send", "credential": credentials}
    agent = agent_for(rule, flags=["--identity", "user:alice"])
    sent = {"X-Auth-Token": "mine", "X-Key": "mine", "Authorization": f"Bearer {PLACEHOLDER}"}
    for ask in (agent.ask, agent.ask_http2):
        assert ask("GET", f"https://{host}/botx/send?a=%41&K%65y=mine;key=too&b", None, sent).status == 200
        request = origin.requests[-1]
        path, _, query = request.path.partition("?")
        assert (unquote(path), query.partition("key=")[0]) == (f"/bot{bot}/send", "a=%41&b&")
        assert parse_qs(query)["key"] == [param]
        names = ("X-Key", "X-App", "X-Auth-Token", "Authorization")
        assert [request.headers.get_all(name) for name in names] == [[key], [app], None, None]
    assert agent.ask("GET", f"https://{host}/botx/send", None, {"Authorization": "Bearer mine"}).status == 403
    assert site.wait_event(run_id=agent.id, decision="deny")["detail"] == "authorization"
    owners = {"key": "shared", "app": "user:alice", "param": "shared", "bot": "shared"}
    assert [event.get("credential_owners") for event in agent.decisions(3)] == [owners, owners, None]
    rows = [
        {"name": n, "owner": o, "host": host, "port": 443, "rule": "bot", "count": 2}
        for n, o in owners.items()
    ]
    assert site.status(agent.id)["credentials"] == rows
    shown = [line.split() for line in site.egress("status", agent.id).stdout.splitlines()]
    assert ["app", "user:alice", f"{host}:443", "bot", "2"] in shown
    site.egress("finish", agent.id, check=True)
    assert site.wait_event(run_id=agent.id, event="run_ended")["credentials"] == rows
    site.egress("report", agent.id, "-o", site.dir / "page.html", check=True)
    assert f"<td>app</td><td>user:alice</td><td>{host}:443</td>" in (site.dir / "page.html").read_text()


def test_a_token_and_its_count_outlast_the_daemon(make_lab):
    lab = make_lab(credentials={"token": {"exec": ["/bin/echo", "fetched-token"]}})
    lab.world.https("api.example.test", app=lambda request: Reply(request.headers["Authorization"].encode()))
    lab.start_daemon()
    agent = InCgroup(lab, *contract_flags(lab, {"destination": "api.example.test", "credential": "token"}))
    trust = lab.write("node-ca.pem", lab.egress("ca", check=True).stdout)
    for count, restart in enumerate((lab.kill_daemon, lab.stop_daemon, None), 1):
        curl = ("curl", "-sS", "--cacert", trust, "https://api.example.test/")
        assert lab.run(*curl, cgroup=agent.cgroup).stdout == "Bearer *************"
        wait_for(lambda: len(agent.events(credential="token", event="decision")) == count)  # noqa: B023
        if restart:
            restart()
            lab.start_daemon()
    assert [row["count"] for row in agent.finish()["credentials"]] == [3]


def test_propose_keeps_each_placement(site, vault, agent_for, host, origin):
    vault.secret("proposed")
    credential = [{"name": "proposed", "path": True, "env": ["BOT"]}, {"name": "proposed", "query": "key"}]
    rule = {"destination": f"https://{host}/v1/bot{{credential}}", "credential": credential}
    agent = agent_for(rule, agent="proposer")
    assert agent.ask("GET", f"https://{host}/v1/x/send").status == 200
    agent.decisions(1)
    proposal = site.egress("propose", "--agent", "proposer", check=True).stdout
    assert yaml.safe_load(proposal)["rules"][0].items() >= rule.items()
    site.egress("validate", site.write("proposal.yaml", proposal), check=True)


@pytest.mark.parametrize("path", ["/bot123456:{}/sendMessage", "/services/T0123/B0456/{}"])
def test_an_agents_own_token_in_a_path_is_not_logged(vault, agent_for, host, origin, path):
    vault.secrets.append(token := "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw")
    agent = agent_for({"destination": f"{host}/{path.split('/')[1][:8]}x"})
    assert agent.ask("GET", f"https://{host}{path.format(token)}").status == 403
    assert "[secret]" in agent.decisions(1)[0]["path"]


def test_a_client_certificate_serves_its_own_rule_alone(site, vault, agent_for, host):
    certificate = site.dir / "client.crt"
    key = site.credentials_dir / "client"
    make = ("req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=agents", "-days", "2")
    site.run("openssl", *make, "-keyout", key, "-out", certificate, check=True)
    vault.secrets.append(key.read_text().splitlines()[1])
    key.write_bytes((key.read_bytes() + certificate.read_bytes()).replace(b"\n", b"\r\n"))
    context = site.ca.server_context(host)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(certificate)
    origin = site.world.https(host, context=context)
    rule = {"destination": f"{host}/a", "credential": {"name": "client", "client_cert": True}}
    agent = agent_for(rule, {"destination": f"{host}/b"})
    assert [agent.ask("GET", f"https://{host}/{path}").status for path in "aaba"] == [200, 200, 502, 200]
    assert [request.path for request in origin.requests] == ["/a"] * 3


def test_one_rule_serves_an_agent_cli_and_both_sdks(site, vault, host):
    key, callers = vault.secret("model-key"), vault.secret()
    origin = site.world.https(host, app=ModelApi(key=key))
    variables = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY"]
    rule = {"destination": host, "credential": {"name": "model-key", "header": "X-Api-Key", "env": variables}}
    home = site.scratch / "home"
    home.mkdir()
    for client in ("claude", "anthropic", "anthropic-node", "openai"):
        command = model_turn(client, f"https://{host}", key=None)
        done = vault.run([rule | WRITES], *command, env={"HOME": str(home)}, timeout=150)
        assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr
    assert {(r.headers["X-Api-Key"], r.headers["Authorization"]) for r in origin.requests} == {(key, None)}
    vault.seen += [path.read_text("latin-1") for path in home.rglob("*") if path.is_file()]
    options = {"flags": ["--user", "nobody"], "env": dict.fromkeys(variables, callers)}
    assert vault.run([rule], "printenv", *variables, **options).stdout.split() == [PLACEHOLDER] * 3


def test_a_container_gets_the_placeholder_in_place_of_its_own_value(site, vault, host):
    rule = {"id": "a", "destination": host, "credential": {"name": "boxed", "env": "API_KEY"}}
    site.write("contracts/boxed.yaml", json.dumps({"version": 1, "agent": "boxed", "rules": [rule]}))
    box = Container(site, "printenv", "API_KEY", annotations={"ebpf-egress/contract": "boxed"}, wrapped=True)
    box.spec["process"]["env"].append(f"API_KEY={vault.secret()}")
    assert not box.create() and not box.runtime("start").returncode
    wait_for(lambda: box.status == "stopped", "the container to exit")
    assert box.output.split() == [PLACEHOLDER]


def test_a_near_miss_is_refused_and_a_suspect_file_is_warned_of(site, vault, host):
    vault.secret("personal")
    rules = [{"destination": host, "credential": "personal"}]
    set_for_alice = ("credential", "set", "personal", "--identity", "user:alice")
    stored = site.egress(*set_for_alice, input=f"Bearer {vault.secret()}\r\n", check=True)
    file = site.credentials_dir / "user:alice/personal"
    assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (0, 0o600)
    refused = vault.run(rules, "true", flags=["--identity", "user:Alice"])
    assert refused.returncode == 125 and "near miss" in refused.stderr
    warned, doctor = vault.run(rules, "true", flags=["--identity", "user:alice"]), site.egress("doctor")
    for text in (stored.stderr, warned.stderr, doctor.stdout):
        assert f"{file} starts with a word" in text
        vault.seen.append(text)
    before = file.read_bytes()
    assert "nothing was stored" in site.egress(*set_for_alice, input="two\nlines").stderr
    assert file.read_bytes() == before
