"""For each kind of denial and each way to ask, the agent gets a 403 and the origin sees no request."""

import gzip
import hashlib
import json

import pytest

from ebpf_egress.lab import Reply
from tests.system.broker.helpers import WRITES, Http2, expect_cut, new_name, read_answer

HOST = "api.example.test"
URL = f"https://{HOST}"
TOKEN = b"ghp_" + b"a1" * 18
INJECTED = b"injected-0123456789"
JSON = {"Content-Type": "application/json"}
GZIP = JSON | {"Content-Encoding": "gzip"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
FIELD = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n' + b"x" * 20000 + b"\r\n"
FILE = b'--b\r\nContent-Disposition: form-data; name="f"; filename="f.txt"\r\n\r\ntext\r\n'
END = b"--b--\r\n"

CLASSES = {
    "small": {"max_bytes": 200, "content_types": ["application/json"], "json_schema": {"type": "object"}},
    "clean": {"forbid": ["secrets"]},
    "short": {"max_bytes": 10},
}
RULES = {
    "pub": {},
    "ids": {"payload_class": "identifier-only"},
    "small": {**WRITES, "payload_class": "small"},
    "short": {**WRITES, "payload_class": "short"},
    "clean": {**WRITES, "payload_class": "clean"},
    "form": {"capabilities": ["form-submission"], "justification": "test"},
    "upload": {"capabilities": ["file-transfer-outbound"], "justification": "test"},
    "write": {"capabilities": ["authenticated-write"], "justification": "test"},
    "own": {"credential": {"own_sha256": [hashlib.sha256(b"mine").hexdigest()]}},
    "injected": {"credential": "token"},
    "unbudgeted": {"credential": "other"},
    "missing": {"credential": "missing"},
}
DENIED = {
    "method": ("method-not-allowed", "POST", "/pub/x", b"a", None),
    "method override": ("method-not-allowed", "GET", "/pub/x", None, {"X-HTTP-Method-Override": "DELETE"}),
    "path": ("path-not-allowed", "GET", "/private", None, None),
    "longer segment": ("path-not-allowed", "GET", "/public", None, None),
    "dot segments": ("path-not-allowed", "GET", "/pub/../x", None, None),
    "escaped dots": ("path-not-allowed", "GET", "/pub/%2e%2e/x", None, None),
    "escaped slash": ("path-ambiguous", "GET", "/pub/..%2fx", None, None),
    "path override": ("path-ambiguous", "GET", "/pub/x", None, {"X-Original-URL": "/private"}),
    "body on a read": ("capability-not-allowed", "GET", "/pub/x", b"a", None),
    "file late in a form": ("capability-not-allowed", "POST", "/form", FIELD + FILE + END, FORM),
    "form with no file": ("capability-not-allowed", "POST", "/upload", FIELD + END, FORM),
    "archive called json": ("capability-not-allowed", "POST", "/write", gzip.compress(b"a"), JSON),
    "compressed binary": ("capability-not-allowed", "POST", "/write", gzip.compress(b"\x7fELF"), GZIP),
    "long identifier": ("payload-not-allowed", "GET", "/ids/x?q=" + "a" * 200, None, None),
    "size": ("payload-too-large", "POST", "/short", b"a" * 11, None),
    "size once unpacked": (
        "payload-too-large",
        "POST",
        "/small",
        gzip.compress(b"{" + b" " * 300 + b"}"),
        GZIP,
    ),
    "content type": ("content-type-not-allowed", "POST", "/small", b"{}", {"Content-Type": "text/plain"}),
    "schema": ("schema-mismatch", "POST", "/small", b"[]", JSON),
    "secret": ("secret-in-payload", "POST", "/clean", b"a " * 9000 + TOKEN, None),
    "compressed secret": ("secret-in-payload", "POST", "/clean", gzip.compress(TOKEN), GZIP),
    "injected value": ("secret-in-payload", "POST", "/clean", INJECTED, None),
    "secret in the path": ("secret-in-payload", "GET", f"/clean/{TOKEN.decode()}", None, None),
    "secret in a header": ("secret-in-payload", "GET", "/clean", None, {"X-Note": TOKEN.decode()}),
    "unknown coding": ("payload-unreadable", "POST", "/clean", b"a", {"Content-Encoding": "rot13"}),
    "own credential": ("credential-not-allowed", "GET", "/pub/x", None, {"Authorization": "Bearer mine"}),
    "api key": ("credential-not-allowed", "GET", "/injected", None, {"X-Api-Key": "mine"}),
    "cookie": ("credential-not-allowed", "GET", "/pub/x", None, {"Cookie": "session=stolen"}),
    "another's credential": (
        "credential-not-allowed",
        "GET",
        "/own",
        None,
        {"Authorization": "Bearer theirs"},
    ),
    "unbudgeted credential": ("credential-not-budgeted", "GET", "/unbudgeted", None, None),
    "missing credential": ("credential-unavailable", "GET", "/missing", None, None),
    "another host": ("host-mismatch", "GET", "/pub/x", None, {"Host": "other.example.test"}),
    "another port": ("host-mismatch", "GET", "/pub/x", None, {"Host": f"{HOST}:8443"}),
}
ALLOWED = {
    "read": ("GET", "/pub/a%20b/c?d=e", None, None),
    "identifier": ("GET", "/ids/7?q=a", None, None),
    "size": ("POST", "/short", b"a" * 10, None),
    "schema": ("POST", "/small", b'{"a": 1}', JSON),
    "compressed": ("POST", "/small", gzip.compress(b"{}"), GZIP),
    "no secret": ("POST", "/clean", b"a " * 9000, None),
    "form": ("POST", "/form", FIELD + END, FORM),
    "file": ("POST", "/upload", FILE + END, FORM),
    "text": ("PUT", "/write", b"text", None),
    "own credential": ("GET", "/own", None, {"Authorization": "Bearer mine"}),
}
WAYS = pytest.mark.parametrize("way", ["ask", "ask_http2", "ask_fetch"])


@pytest.fixture(scope="module")
def api(site):
    return site.world.https(HOST, "other.example.test")


@pytest.fixture
def agent(site, api, start):
    site.write("credentials/token", INJECTED)
    site.write("credentials/other", "other-value")
    rules = [{"id": name, "destination": f"{URL}/{name}", **rule} for name, rule in RULES.items()]
    return start(*rules, payload_classes=CLASSES, budget={"credentials": ["token", "missing"]})


@WAYS
def test_a_denied_request_is_refused_logged_and_never_sent(site, api, agent, way):
    seen = len(api.requests)
    ask = getattr(agent, way)
    answers = {case: ask(method, URL + path, *rest) for case, (_, method, path, *rest) in DENIED.items()}
    reasons = {case: answer.status == 403 and agent.denial(answer) for case, answer in answers.items()}
    assert reasons == {case: reason for case, (reason, *_) in DENIED.items()}
    assert api.requests[seen:] == []
    events = agent.decisions(len(DENIED), decision="deny")
    assert [(event["reason"], event["method"]) for event in events] == [row[:2] for row in DENIED.values()]
    assert all(event["debit"] == {"bytes_out": 0, "destinations": 0} for event in events)
    assert TOKEN.decode() not in json.dumps(site.events())


@WAYS
def test_the_same_rules_pass_what_fits_them(api, agent, way):
    seen = len(api.requests)
    ask = getattr(agent, way)
    statuses = {
        case: ask(method, URL + path, *rest).status for case, (method, path, *rest) in ALLOWED.items()
    }
    assert statuses == dict.fromkeys(ALLOWED, 200)
    assert [(r.method, r.path, r.body or None) for r in api.requests[seen:]] == [
        r[:3] for r in ALLOWED.values()
    ]
    assert len(agent.decisions(len(ALLOWED), decision="allow")) == len(ALLOWED)


def test_a_denial_is_logged_with_its_nearest_rule_and_no_query(agent):
    agent.ask("DELETE", f"{URL}/pub/7?q=private")
    [event] = agent.decisions(1, method="DELETE")
    assert event["destination"]["host"] == HOST
    assert (event["path"], event["rule"], event["nearest_rule"]) == ("/pub/7", None, "pub")
    assert (event["capability"], event["process"]["comm"]) == ("authenticated-write", "python3")
    assert event["remaining"]["bytes_out"] > 0


def test_each_request_on_a_connection_is_judged(api, agent):
    seen = len(api.requests)
    connection = agent.http(URL)
    paths = ["/pub/1", "/private", "/pub/2"]
    assert [agent.ask("GET", URL + path, on=connection).status for path in paths] == [200, 403, 200]
    client = Http2(agent.tls(HOST, alpn="h2"))
    streams = [client.send("GET", URL + path) for path in paths]
    assert [client.answer(stream).status for stream in streams] == [200, 403, 200]
    assert sorted(request.path for request in api.requests[seen:]) == ["/pub/1", "/pub/1", "/pub/2", "/pub/2"]


def test_a_stream_too_large_for_its_class_sends_nothing(api, agent):
    seen = len(api.requests)
    assert agent.denial(agent.ask("POST", f"{URL}/short", iter([b"a" * 6] * 2))) == "payload-too-large"
    assert api.requests[seen:] == []


def test_a_client_that_sends_all_of_a_large_body_first_still_reads_the_denial(agent):
    assert agent.denial(agent.ask("POST", f"{URL}/pub/x", bytes(20 << 20))) == "method-not-allowed"


@pytest.mark.parametrize(
    ("reason", "head"),
    [
        (
            "malformed-request",
            "POST /write HTTP/1.1\r\n{}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n",
        ),
        ("malformed-request", "GET /pub/x HTTP/1.1\r\n"),
        (
            "malformed-request",
            "POST /clean HTTP/1.1\r\n{}Transfer-Encoding: chunked\r\n\r\n0\r\nCookie: a\r\n",
        ),
        ("host-mismatch", "GET https://other.example.test/pub/x HTTP/1.1\r\n{}"),
        ("method-not-allowed", "CONNECT other.example.test:443 HTTP/1.1\r\n{}"),
        ("capability-not-allowed", "GET /pub/x HTTP/1.1\r\n{}Connection: Upgrade\r\nUpgrade: websocket\r\n"),
        ("payload-not-allowed", "GET /clean HTTP/1.1\r\n{}Connection: Upgrade\r\nUpgrade: websocket\r\n"),
    ],
    ids=["framing", "no host", "trailer", "absolute target", "connect", "websocket", "unreadable websocket"],
)
def test_what_only_http1_can_say_is_refused(api, agent, reason, head):
    seen = len(api.requests)
    sock = agent.tls(HOST)
    sock.sendall(head.format(f"Host: {HOST}\r\n").encode() + b"\r\n")
    assert agent.denial(read_answer(sock)) == reason
    assert api.requests[seen:] == []


def test_what_only_http2_can_say_is_refused(api, agent):
    seen = len(api.requests)
    client = Http2(agent.tls(HOST, alpn="h2"))
    for reason, fields in [
        ("host-mismatch", {":authority": "other.example.test"}),
        ("scheme-not-allowed", {":scheme": "http"}),
    ]:
        assert agent.denial(client.answer(client.send("GET", f"{URL}/pub/x", None, fields))) == reason
    assert api.requests[seen:] == []


def test_an_unlisted_host_on_a_listed_address_is_refused(site, api, start):
    plain = site.world.http(HOST)
    agent = start({"destination": f"http://{HOST}"}, {"destination": f"{URL}/pub"})
    answer = agent.ask("GET", f"http://{HOST}/", None, {"Host": "other.example.test"})
    assert agent.denial(answer) == "host-not-allowed"
    with pytest.raises(OSError):
        agent.tls(HOST, name="other.example.test")
    assert agent.decisions(1, layer="tls")[0]["destination"]["host"] == "other.example.test"
    assert plain.connections == []
    assert "other.example.test" not in site.world.dns.names


def test_bytes_that_are_not_tls_get_nowhere_on_a_tls_port(api, agent):
    seen = len(api.connections)
    sock = agent.connect(HOST, 443)
    sock.sendall(f"GET /pub/x HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
    expect_cut(sock)
    assert agent.decisions(1, layer="tls", reason="not-tls")
    assert len(api.connections) == seen


@pytest.mark.parametrize("fault", ["another name", "expired", "unknown issuer"])
def test_an_origin_that_is_not_verified_gets_no_request(site, start, host, fault, tmp_path):
    ca = type(site.ca)(tmp_path, "Stranger") if fault == "unknown issuer" else site.ca
    context = ca.server_context(
        new_name() if fault == "another name" else host, days=-1 if fault == "expired" else 1
    )
    origin = site.world.https(host, context=context)
    site.write("credentials/token", INJECTED)
    agent = start({"destination": f"https://{host}", "credential": "token"})
    assert agent.denial(agent.ask("GET", f"https://{host}/")) == "origin-unverified"
    assert (origin.requests, agent.decisions(1)[0]["debit"]["bytes_out"]) == ([], 0)


def test_a_download_needs_its_capability(site, start, host):
    kinds = {"/zip": "application/zip", "/png": "image/png"}
    site.world.https(host, app=lambda request: Reply(b"data", headers={"Content-Type": kinds[request.path]}))
    agent = start({"destination": f"https://{host}", "capabilities": ["read-only-fetch"]})
    assert agent.ask("GET", f"https://{host}/png").body == b"data"
    assert agent.denial(agent.ask("GET", f"https://{host}/zip")) == "capability-not-allowed"
    assert [(event["decision"], event["capability"]) for event in agent.decisions(3)] == [
        ("allow", "read-only-fetch"),
        ("allow", "read-only-fetch"),
        ("deny", "file-transfer-inbound"),
    ]


def test_a_private_address_serves_only_the_rule_that_lists_it(site, start, host):
    origin = site.world.https(host, address=site.world.private)
    agent = start(
        {"destination": f"https://{host}/in", "networks": [f"{site.world.private}/32"]},
        {"destination": f"https://{host}/out"},
    )
    assert agent.ask("GET", f"https://{host}/in").status == 200
    assert agent.denial(agent.ask("GET", f"https://{host}/out")) == "address-guard"
    assert [request.path for request in origin.requests] == ["/in"]
