"""Unmodified clients work through inspected rules against real servers, with no flag."""

import base64
import hashlib
import io
import json
import ssl
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

import grpc
import pytest
from websockets.sync.server import serve

from ebpf_egress.lab import Reply
from tests.support.contracts import contract_flags
from tests.system.broker.helpers import WRITES, numbers

HOST = "www.example.test"
URL = f"https://{HOST}"
PAGE = '<script>fetch("/pub/hello").then(r => r.text()).then(t => document.body.append(t))</script><body>'
READ = {"destination": [f"{URL}/pub", f"http://{HOST}/pub"]}
# Each prints the text of the first URL, and then the status of the second.
FETCHERS = {
    "curl": ["sh", "-c", 'curl -sS "$0" && curl -sS -o /dev/null -w " %{http_code}" "$1"'],
    "curl-http1": [
        "sh",
        "-c",
        'curl -sS --http1.1 "$0" && curl -sS --http1.1 -o /dev/null -w " %{http_code}" "$1"',
    ],
    "urllib": """
import ssl, sys, urllib.request as u
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
print(u.urlopen(sys.argv[1]).read().decode())
try:
    u.urlopen(sys.argv[2], context=strict)
except u.HTTPError as error:
    print(error.code)
""",
    "requests": "import sys, requests as c; print(c.get(sys.argv[1]).text, c.get(sys.argv[2]).status_code)",
    "httpx": "import sys, httpx as c; print(c.get(sys.argv[1]).text, c.get(sys.argv[2]).status_code)",
    "node": [
        "node",
        "--input-type=module",
        "-e",
        "console.log(await (await fetch(process.argv[1])).text(), (await fetch(process.argv[2])).status)",
    ],
    "java": ["java", "-Xshare:auto", "-XX:TieredStopAtLevel=1", "Fetch.java"],
}
JAVA = """
import java.net.URI;
import java.net.http.*;

class Fetch {
    public static void main(String[] urls) throws Exception {
        var client = HttpClient.newHttpClient();
        for (String url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            var response = client.send(request, HttpResponse.BodyHandlers.ofString());
            System.out.println(response.statusCode() == 200 ? response.body() : response.statusCode());
        }
    }
}
"""


@pytest.fixture(scope="module")
def nginx(site):
    """Start nginx, and give a function that returns the requests it has logged since the last call."""
    address, issued, log = site.world.place(HOST), site.ca.issue(HOST), site.dir / "access.log"
    site.write("www/pub/hello", "hello")
    site.write("www/pub/page.html", PAGE)
    site.write("www/private", "private")
    site.write("Fetch.java", JAVA)
    spools = "".join(f"{s}_temp_path /run/{s};" for s in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"""
        daemon off; master_process off; pid /run/nginx.pid; events {{}}
        http {{
            {spools}
            types {{ text/html html; application/octet-stream whl tgz; }}
            log_format brief "$request";
            access_log {log} brief;
            server {{
                listen {address}:80;
                listen {address}:443 ssl http2;
                ssl_certificate {issued.certificate};
                ssl_certificate_key {issued.key};
                root {site.dir}/www;
                gzip on;
                keepalive_requests 20;
                location /pub/moved {{ return 302 https://cdn.example.test/file; }}
                location /pub/files {{ dav_methods PUT; create_full_put_path on; client_max_body_size 0; }}
            }}
        }}
    """
    site.world.serve("nginx", "-e", "stderr", "-c", site.write("nginx.conf", config), port=443)
    with log.open() as lines:
        yield lambda: lines.read().splitlines()


@pytest.fixture(scope="module")
def python(site):
    """Gives this Python at a path that a sandbox can reach, since the checkout may lie in a private home."""
    (venv := site.dir / "venv").mkdir()
    site.run("mount", "--bind", "--read-only", sys.prefix, venv, check=True)
    return venv / Path(sys.executable).relative_to(sys.prefix)


@pytest.fixture
def run(site, python):
    """Give a function that runs a command in its own home, as `nobody` unless it needs our packages."""

    def run(rules, *command):
        home = site.scratch / f"home-{next(numbers)}"
        home.mkdir()
        home.chmod(0o777)
        user = () if command[0] == sys.executable else ("--user", "nobody")
        command = [python if word == sys.executable else word for word in command]
        policy = ("--id", home.name, *contract_flags(site, *rules), *user)
        done = site.egress("run", *policy, "--", "env", f"HOME={home}", *command, timeout=170)
        done.home, done.events = home, site.events(run_id=home.name, event="decision")
        return done

    return run


@pytest.mark.parametrize("client", FETCHERS)
def test_a_client_trusts_the_broker_and_is_judged(nginx, run, client):
    nginx()
    command = FETCHERS[client]
    command = [sys.executable, "-c", command] if isinstance(command, str) else command
    done = run([READ], *command, f"{URL}/pub/hello", f"{URL}/private")
    assert done.stdout.split() == ["hello", "403"], done.stderr
    version = "2.0" if client in ("curl", "java") else "1.1"
    assert nginx() == [f"GET /pub/hello HTTP/{version}"]


def test_chromium_loads_a_page_and_what_it_fetches(nginx, run):
    flags = ("--headless", "--no-sandbox", "--disable-gpu", "--virtual-time-budget=5000", "--dump-dom")
    done = run([READ], "chromium", *flags, f"{URL}/pub/page.html")
    assert "<body>hello</body>" in done.stdout, done.stderr


def test_curl_moves_a_large_file_both_ways_by_http2(site, nginx, run):
    source = site.write("large", hashlib.shake_128(b"large").digest(12 << 20))
    url = f"{URL}/pub/files/large"
    done = run(
        [READ | WRITES], "sh", "-c", f"curl -fsS -T {source} {url} && curl -fsS {url} | cmp - {source}"
    )
    assert done.returncode == 0, done.stderr


def test_parallel_streams_survive_the_origin_retiring_its_connections(nginx, run):
    nginx()
    done = run([READ], "curl", "-fsS", "--parallel", "--parallel-max", "10", f"{URL}/pub/hello?[1-200]")
    assert done.stdout == "hello" * 200, done.stderr
    assert len(nginx()) == 200


def test_a_redirect_to_an_unlisted_host_fails_and_the_log_names_it(site, nginx, run):
    cdn = site.world.https("cdn.example.test")
    done = run([READ], "curl", "-sSL", f"{URL}/pub/moved")
    assert done.returncode != 0
    assert [e["destination"]["host"] for e in done.events if e["decision"] == "deny"] == ["cdn.example.test"]
    assert cdn.connections == []


def test_pip_installs(site, nginx, run):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    site.write("www/pub/tiny-1-py3-none-any.whl", wheel.getvalue())
    site.write(
        "www/pub/simple/tiny/index.html", '<!DOCTYPE html><a href="/pub/tiny-1-py3-none-any.whl">tiny</a>'
    )
    done = run([READ], "sh", "-c", f"/usr/bin/python3 -m pip install -i {URL}/pub/simple --target ~/lib tiny")
    assert (done.home / "lib/tiny.py").exists(), done.stderr


def test_npm_installs(site, nginx, run):
    manifest, tarball = b'{"name": "tiny", "version": "1.0.0"}', io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        member = tarfile.TarInfo("package/package.json")
        member.size = len(manifest)
        archive.addfile(member, io.BytesIO(manifest))
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball.getvalue()).digest()).decode()
    version = json.loads(manifest) | {"dist": {"tarball": f"{URL}/pub/npm/tiny.tgz", "integrity": integrity}}
    site.write("www/pub/npm/tiny.tgz", tarball.getvalue())
    site.write("www/pub/npm/tiny", json.dumps({"name": "tiny", "versions": {"1.0.0": version}}))
    done = run([READ], "sh", "-c", f"cd && npm install --prefix . --registry {URL}/pub/npm/ tiny@1.0.0")
    assert (done.home / "node_modules/tiny/package.json").exists(), done.stderr


def test_git_clones_on_a_read_only_rule_but_cannot_push(site, run, host):
    def backend(request):
        path, _, query = request.path.partition("?")
        variables = {
            "HTTP_" + name.upper().replace("-", "_"): value for name, value in request.headers.items()
        }
        variables |= {"GIT_PROJECT_ROOT": str(site.dir), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "agent"}
        variables |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.method}
        variables["CONTENT_TYPE"] = request.headers.get("Content-Type", "")
        output = subprocess.check_output(
            ["git", "http-backend"], input=request.body, env=site.env | variables
        )
        head, _, body = output.partition(b"\r\n\r\n")
        return Reply(body, headers=dict(line.split(": ", 1) for line in head.decode().splitlines()))

    origin = site.world.https(host, app=backend)
    commit = "git -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m"
    # With this many branches, git compresses what it posts.
    branches = "for n in $(seq 40); do git branch b$n; " + commit + " $n; done"
    site.run("sh", "-ec", f"git init -q -b main repo; cd repo; {commit} first; {branches}", check=True)
    script = (
        f"cd && git clone -q https://{host}/repo && cd repo && {commit} mine && git push -q origin HEAD:mine"
    )

    done = run(
        [{"destination": f"https://{host}/repo", "capabilities": ["read-only-fetch"]}], "sh", "-c", script
    )
    assert (done.home / "repo/.git/HEAD").exists() and "(capability-not-allowed)" in done.stderr, done.stderr
    assert not any(request.path.endswith("/git-receive-pack") for request in origin.requests)
    assert not (site.dir / "repo/.git/refs/heads/mine").exists()

    done = run([{"destination": f"https://{host}/repo", **WRITES}], "sh", "-c", script)
    assert (site.dir / "repo/.git/refs/heads/mine").exists(), done.stderr


GRPC = """
import grpc, queue, sys
host = sys.argv[1]
for channel in grpc.secure_channel(host, grpc.ssl_channel_credentials()), grpc.insecure_channel(f"{host}:80"):
    print(len(channel.unary_unary("/open/Echo")(bytes(1 << 20))))
    words = queue.Queue()
    answers = channel.stream_stream("/open/Chat")(iter(words.get, None))
    for word in b"one", b"two":
        words.put(word)
        print(next(answers).decode())
    words.put(None)
    print(list(answers), dict(answers.trailing_metadata())["count"])
    for method in "/open/Missing", "/closed/Echo":
        try:
            channel.unary_unary(method)(b"")
        except grpc.RpcError as error:
            print(error.code().name)
"""


def test_grpc_works_and_is_judged_by_the_stream(site, run, host):
    called = []

    def chat(words, context):
        yield from words
        context.set_trailing_metadata([("count", "2")])

    class Service(grpc.GenericRpcHandler):
        def service(self, details):
            called.append(details.method)
            return {
                "Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
                "Chat": grpc.stream_stream_rpc_method_handler(chat),
            }.get(details.method.rpartition("/")[2])

    address, issued = site.world.place(host), site.ca.issue(host)
    server = grpc.server(ThreadPoolExecutor(4), [Service()])
    with site.world.entered():
        pair = (issued.key.read_bytes(), issued.certificate.read_bytes())
        server.add_secure_port(f"{address}:443", grpc.ssl_server_credentials([pair]))
        server.add_insecure_port(f"{address}:80")
        server.start()
    rule = {
        "destination": [f"https://{host}/open", f"http://{host}/open"],
        "capabilities": ["authenticated-write"],
    }
    try:
        done = run([rule | {"justification": "test"}], sys.executable, "-c", GRPC, host)
    finally:
        server.stop(0).wait()
    assert (
        done.stdout.split() == ["1048576", "one", "two", "[]", "2", "UNIMPLEMENTED", "PERMISSION_DENIED"] * 2
    ), done.stderr
    assert called == ["/open/Echo", "/open/Chat", "/open/Missing"] * 2


def test_a_websocket_client_works(site, run, host):
    def echo(connection):
        for message in connection:
            connection.send(message)

    client = f"""
from websockets.sync.client import connect
with connect("wss://{host}/chat") as chat:
    for message in "hello", __import__("os").urandom(500_000):
        chat.send(message)
        print(chat.recv() == message)
print(chat.close_code)
"""
    listener = site.world.listen(site.world.place(host), 443)
    with serve(echo, sock=listener, ssl=site.ca.server_context(host)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        done = run([{"destination": f"https://{host}/chat", **WRITES}], sys.executable, "-c", client)
    assert done.stdout.split() == ["True", "True", "1000"], done.stderr


def test_ca_prints_the_certificate_that_only_sandboxes_trust(site, run):
    pem = site.egress("ca", check=True).stdout
    digest = json.loads(site.egress("ca", "--json", check=True).stdout)["sha256"]
    assert digest == hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    assert pem in run([READ], "cat", bundle).stdout
    store = ("-keystore", "/run/ebpf-egress/cacerts", "-storepass", "changeit")
    assert digest in run([READ], "keytool", "-list", *store).stdout.replace(":", "").lower()
    assert pem not in site.run("cat", bundle).stdout + Path(bundle).read_text()
    assert not site.inside("/etc/chromium/policies/managed/ebpf-egress.json").exists()
