"""The node fetches tokens from commands and OAuth servers, and the agent never sees one."""

import base64
import fcntl
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote_plus

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from ebpf_egress.lab import Reply, wait_for
from tests.system.broker.helpers import read_answer

# A token lasts this many seconds, which stand for five minutes, so twelve of them make an hour.
LIFETIME, EXPIRIES = 4, 12


class OAuthServer:
    def __init__(self):
        self.expiries = {}

    def __call__(self, request):
        pair = f"agents:{quote_plus(self.client_secret)}".encode()
        if request.headers["Authorization"] != f"Basic {base64.b64encode(pair).decode()}":
            return Reply(json.dumps({"error": "invalid_client", "sent": self.client_secret}).encode(), 401)
        assert parse_qs(request.body.decode()) == {"grant_type": ["client_credentials"], "scope": ["read"]}
        token = self.mint()
        self.expiries[f"Bearer {token}"] = time.monotonic() + self.lifetime
        return Reply(json.dumps({"access_token": token, "expires_in": self.lifetime}).encode())

    def api(self, request):
        """Judge a token at the time when its request was sent, so that a slow machine fails nothing."""
        sent = request.headers["Authorization"]
        return Reply(sent.encode(), 200 if self.expiries.get(sent, 0) > float(request.path[1:]) else 401)


@pytest.fixture(scope="module")
def token_server(site):
    return site.world.https("id.example.test")


@pytest.fixture
def oauth(site, vault, token_server, host):
    server = token_server.app = OAuthServer()
    server.mint, server.client_secret, server.lifetime = vault.secret, vault.secret(), 3600
    site.write("client-secret", server.client_secret, 0o600)
    site.world.https(host, app=server.api)
    return server


def problems(site):
    return " ".join(site.status()["node"]["problems"])


def test_expiry_fails_no_request(oauth, agent_for, host):
    oauth.lifetime = LIFETIME
    agent = agent_for({"destination": host, "credential": "crm"}, flags=["--identity", "hour"])
    connection, statuses = agent.http(f"https://{host}/"), []

    def enough_have_expired():
        statuses.append(agent.ask("GET", f"https://{host}/{time.monotonic()}", on=connection).status)
        return sum(expiry < time.monotonic() for expiry in oauth.expiries.values()) >= EXPIRIES

    wait_for(enough_have_expired, "the expiries", 150)
    assert set(statuses) == {200}


def test_a_revoked_token_is_replaced_after_one_401(oauth, agent_for, host):
    agent = agent_for({"destination": host, "credential": "crm"}, flags=["--identity", "revoked"])
    statuses = [agent.ask("GET", f"https://{host}/1").status for _ in range(2)]
    oauth.expiries.clear()
    statuses += [agent.ask("GET", f"https://{host}/1").status for _ in range(3)]
    assert (statuses, len(oauth.expiries)) == ([200, 200, 401, 200, 200], 1)


def test_a_wrong_client_secret_shows_in_status_until_it_is_mended(site, oauth, agent_for, host):
    site.write("client-secret", "another-secret", 0o600)
    agent = agent_for({"destination": host, "credential": "crm"}, flags=["--identity", "wrong"])
    assert agent.denial(agent.ask("GET", f"https://{host}/1")) == "credential-unavailable"
    wait_for(lambda: "id.example.test answered HTTP 401 (invalid_client)" in problems(site))
    site.write("client-secret", oauth.client_secret, 0o600)
    wait_for(lambda: agent.ask("GET", f"https://{host}/1").status == 200)
    wait_for(lambda: "invalid_client" not in problems(site))


def test_a_command_runs_once_for_all_who_wait_and_once_for_each_identity(
    site, vault, agent_for, host, origin
):
    secret, calls = vault.secret(), site.dir / "calls"
    script = f'#!/bin/sh\necho "$EBPF_EGRESS_IDENTITY" >>{calls}\necho "{secret}$EBPF_EGRESS_IDENTITY"\n'
    site.write("minted", script, 0o700)
    rule = {"destination": host, "credential": "minted"}
    agents = [agent_for(rule, flags=["--identity", who]) for who in ("ann", "ann", "bob")]
    socks = [agent.tls(host) for agent in agents for _ in range(4)]
    for number, sock in enumerate(socks):
        sock.sendall(f"GET /{'ann' if number < 8 else 'bob'} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    assert [read_answer(sock).status for sock in socks] == [200] * 12
    assert sorted(calls.read_text().split()) == ["ann", "bob"]
    assert all(r.headers["Authorization"] == f"Bearer {secret}{r.path[1:]}" for r in origin.requests)


def test_a_source_that_fails_or_hangs_denies_only_its_own_requests(site, vault, agent_for, host, origin):
    secret, gate = vault.secret("stored"), site.dir / "gate"
    site.write("failing", f"#!/bin/sh\necho {secret}; echo {secret} >&2; exit 3\n", 0o700)
    site.write("hanging", f"#!/bin/sh\ntouch {gate}-$EBPF_EGRESS_CREDENTIAL\nexec flock {gate} true\n", 0o700)
    names = ("failing", "hanging", "slow", "stored")
    agent = agent_for(*({"destination": f"{host}/{name}", "credential": name} for name in names))
    waiting = agent.http(f"https://{host}/")
    with ThreadPoolExecutor() as pool, gate.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        hung = pool.submit(agent.ask, "GET", f"https://{host}/hanging", on=waiting)
        wait_for((site.dir / "gate-hanging").exists)
        assert agent.ask("GET", f"https://{host}/stored").status == 200 and not hung.done()
        for name in ("failing", "slow"):
            assert agent.denial(agent.ask("GET", f"https://{host}/{name}")) == "credential-unavailable"
    assert agent.denial(hung.result()) == "credential-unavailable"
    assert [request.path for request in origin.requests] == ["/stored"]
    causes = ("failing ended with status 3", '"slow" fails: it gave no answer in 1 s', "its answer is empty")
    wait_for(lambda: all(cause in problems(site) for cause in causes))
    vault.seen.append(problems(site))


def test_the_recipe_for_a_github_app(site, vault, agent_for):
    key, token, host = rsa.generate_private_key(65537, 2048), vault.secret(), "github.example.test"
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    site.write("app.pem", key.private_bytes(*pem, serialization.NoEncryption()), 0o600)

    def github(request):
        presented = request.headers["Authorization"].removeprefix("Bearer ")
        if request.path != "/app/installations/56/access_tokens":
            return Reply(presented.encode(), 200 if presented == token else 401)
        _, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in presented.split("."))
        key.public_key().verify(
            signature, presented.rpartition(".")[0].encode(), padding.PKCS1v15(), hashes.SHA256()
        )
        claims = json.loads(claims)
        assert claims["iss"] == "1234" and claims["iat"] < time.time() < claims["exp"] < time.time() + 600
        assert json.loads(request.body) == {"repositories": ["app"]}
        expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
        return Reply(json.dumps({"token": token, "expires_at": expiry}).encode(), 201)

    origin = site.world.https(host, app=github)
    agent = agent_for({"destination": f"{host}/repos/acme/app", "credential": "github-token"})
    assert [agent.ask("GET", f"https://{host}/repos/acme/app").status for _ in range(2)] == [200, 200]
    assert len(origin.requests) == 3
