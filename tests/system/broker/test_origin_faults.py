"""An odd origin works where it does for curl. Where we make it fail, we give the cause and the remedy."""

import json
import socket
import ssl
import time

import pytest

from ebpf_egress.lab import Reply, wait_for
from tests.support.contracts import contract_flags
from tests.support.odd_responses import ACCEPTED, AMBIGUOUS
from tests.system.broker.helpers import WRITES, Http2, expect_cut, read_answer, read_until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def assert_explained(agent, reason, cause, remedy):
    """The log and the run's status must agree, in JSON and in words."""
    event = agent.decisions(1)[-1]
    [row] = agent.lab.status(agent.id)["failed"]
    assert reason == row["reason"] == event.get("error", event["reason"])
    assert (row["cause"], row["remedy"]) == (event["cause"], event["remedy"])
    for words in (("status", agent.id), ("log", "--run", agent.id)):
        shown = agent.lab.egress(*words, check=True).stdout
        assert cause in shown and remedy in shown, shown


def by_curl(lab, host, *words):
    """Return what curl prints, which must be the same unenforced and under an inspected rule."""
    curl = ("curl", "-fsS", *words)
    alone = lab.run(*curl, check=True).stdout
    flags = contract_flags(lab, {"destination": f"https://{host}", "methods": ["GET"]})
    assert lab.egress("run", *flags, "--", *curl, check=True).stdout == alone
    return alone


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_response_that_curl_accepts_is_passed_on(site, host, version):
    responses = list(ACCEPTED.values())

    def answer(sock, _):
        sock.sendall(responses[int(read_until(sock, b"\r\n\r\n").split()[1][1:])])

    site.world.tls(host, handler=answer)
    assert by_curl(site, host, version, f"https://{host}/[0-{len(responses) - 1}]") == "hello" * len(
        responses
    )


def test_a_response_of_ambiguous_length_is_not_retryable(site, start, host):
    response, cause = AMBIGUOUS["two lengths"]
    site.world.tls(host, handler=lambda sock, _: read_until(sock, b"\r\n\r\n") and sock.sendall(response))
    agent = start({"destination": f"https://{host}/a"})
    answer = agent.ask("GET", f"https://{host}/a")
    assert (answer.status, json.loads(answer.body)["retryable"]) == (502, False)
    assert answer.headers["X-Should-Retry"] == "false"
    assert_explained(agent, "malformed-response", cause, "tunnel rule")


def test_an_origin_with_old_ciphers_and_a_plain_openssl_certificate_works(make_lab, host):
    """The CA has no key usage, which Python refuses from 3.13, and the leaf has only a common name."""
    lab = make_lab()
    key = "-newkey rsa:2048 -nodes"
    script = f"""openssl req -x509 {key} -keyout ca.key -out ca.crt -subj /CN=Plain
        openssl req {key} -keyout leaf.key -subj /CN={host} |
            openssl x509 -req -CA ca.crt -CAkey ca.key -out leaf.crt
        cat ca.crt >> system-trust.pem"""
    lab.run("sh", "-ec", script, check=True)
    lab.configure(upstream_ca=lab.dir / "ca.crt")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.dir / "leaf.crt", lab.dir / "leaf.key")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("AES128-SHA")
    lab.world.https(host, context=context)
    assert by_curl(lab, host, f"https://{host}/") == "ok\n"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
def test_an_origin_that_wants_a_client_certificate(site, start, host, version, protocol):
    context = site.ca.server_context(host)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    context.load_verify_locations(site.ca.path)
    context.set_alpn_protocols([protocol])
    site.world.https(host, context=context)
    agent = start({"destination": f"https://{host}/a"})
    answer = (agent.ask_http2 if protocol == "h2" else agent.ask)("GET", f"https://{host}/a")
    assert (answer.status, json.loads(answer.body)["retryable"]) == (502, False)
    assert_explained(agent, "origin-wants-certificate", "requires a client certificate", "tunnel rule")


def _no_cipher_in_common(site, host):
    context = site.ca.server_context(host)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE-ECDSA-NULL-SHA:@SECLEVEL=0")
    site.world.https(host, context=context)


FAULTS = {
    "refused": (
        lambda site, host: site.world.place(host),
        "origin-unreachable",
        "Connection refused",
        "curl",
    ),
    "expired": (
        lambda site, host: site.world.https(host, context=site.ca.server_context(host, days=-1)),
        "origin-unverified",
        "certificate has expired",
        "new certificate",
    ),
    "no cipher": (_no_cipher_in_common, "origin-tls-failed", "handshake failure", "tunnel rule"),
    "plain HTTP": (
        lambda site, host: site.world.tcp(host, 443, handler=lambda s, _: s.recv(4096) and s.sendall(OK)),
        "origin-tls-failed",
        "plain HTTP",
        "scheme and port",
    ),
    "no answer": (
        lambda site, host: site.world.tls(host, handler=lambda sock, _: read_until(sock, b"\r\n\r\n")),
        "origin-unreachable",
        "before any response",
        "curl",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_connection_has_its_cause(site, start, host, fault):
    serve, reason, cause, remedy = FAULTS[fault]
    serve(site, host)
    agent = start({"destination": f"https://{host}/a"})
    document = json.loads(agent.ask("GET", f"https://{host}/a").body)
    assert (document["reason"], document["retryable"]) == (reason, reason == "origin-unreachable")
    assert_explained(agent, reason, cause, remedy)


def test_an_upgrade_that_is_not_passed_on_is_logged(site, start, host):
    origin = site.world.http(host, app=lambda request: Reply(status=426))
    agent = start({"destination": f"http://{host}"})
    for protocol in ("h2c", "SPDY/3.1"):
        agent.ask("GET", f"http://{host}/", None, {"Connection": "Upgrade", "Upgrade": protocol})
    assert [request.headers["Upgrade"] for request in origin.requests] == [None, None]
    assert [event["declined_upgrade"] for event in agent.decisions(2)] == ["h2c", "SPDY/3.1"]
    assert_explained(agent, "upgrade-declined", "SPDY/3.1", "tcp://")


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_new_clients_write_never_meets_a_connection_that_is_closing(site, start, host, version):
    """This origin closes a connection just as a second request arrives on it."""

    def once(sock, _):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(OK)
        sock.recv(1)

    site.world.tls(host, handler=once)
    agent = start({"destination": f"https://{host}", **WRITES})
    ask = agent.ask if version == "1.1" else agent.ask_http2
    assert [ask(method, f"https://{host}/").status for method in ("GET", "POST", "POST", "GET")] == [200] * 4


def test_a_client_keeps_its_connection_for_writes_and_gives_it_up_when_it_leaves(site, start, host):
    origin = site.world.http(host)
    agent = start({"destination": f"http://{host}", **WRITES})
    post = f"POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 1\r\n\r\nx".encode()
    clients = [agent.connect(host) for _ in range(2)]
    for sock in clients * 3:
        sock.sendall(post)
        assert read_answer(sock).status == 200
    assert [connection.received for connection in origin.connections] == [3, 3]
    clients[0].shutdown(socket.SHUT_WR)
    expect_cut(clients[0])
    assert agent.ask("POST", f"http://{host}/", b"x").status == 200
    wait_for(lambda: [connection.closed for connection in origin.connections] == [True, False, False])


def test_an_http2_clients_write_does_not_meet_an_http1_origins_keep_alive_time(site, start, host):
    """This origin closes a connection that was idle for a second, just as the next request arrives."""

    def keep_alive(sock, _):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(OK)
        sock.recv(1)

    site.world.tls(host, handler=keep_alive)
    client = Http2(start({"destination": f"https://{host}", **WRITES}).tls(host, alpn="h2"))
    for _ in range(2):
        assert client.answer(client.send("POST", f"https://{host}/")).status == 200
        time.sleep(1)  # The idle time is the input, and a longer one changes nothing.
