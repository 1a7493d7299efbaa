"""What a frozen or superseded sandbox was sending goes out once under its reauthorization."""

import hashlib
import json
import random

import pytest

from ebpf_egress import client
from ebpf_egress.lab import Lab, wait_for
from tests.support.agent import PYTHON, refused
from tests.support.contracts import allow, contract_flags
from tests.support.model_api import ANSWER, ModelApi
from tests.support.real_clients import model_turn
from tests.support.sandboxes import KINDS, Launched
from tests.system.broker.helpers import WRITES, new_name, numbers
from tests.system.operator.helpers import AUTHORITY, payloads

FREEZE = "--on-terminal", "freeze"
UPLOAD_BYTES = 50_000_000
UPLOAD = f"""
import http.client, random, socket, ssl, sys
how, host = sys.argv[1:]
data = random.Random(1).randbytes({UPLOAD_BYTES})
if how == "chunked":
    connection = http.client.HTTPSConnection(host)
    connection.request("POST", "/", (data[at : at + 65536] for at in range(0, len(data), 65536)))
    print(connection.getresponse().status)
else:
    sock = socket.create_connection((host, 443))
    sock = ssl.create_default_context().wrap_socket(sock, server_hostname=host) if how == "tunnel" else sock
    sock.sendall(data)
    print(sock.recv(3).decode())
"""


@pytest.fixture(scope="module")
def site():
    with Lab(broker_workers=1) as lab:
        lab.pager = lab.world.https("pager.test")
        lab.configure(notify=[{"webhook": "https://pager.test/"}])
        lab.start_daemon()
        lab.options = {"config": str(lab.config)}
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


def reauthorize(lab, run, **options):
    lab.wait_event(60, event="run_ended", run_id=run)
    limits = {"max_bytes": "100MB", "max_destinations": 10, "window": "1h"}
    return client.reauthorize(run, by="dana", ticket="OPS-7", **limits, **options, config=str(lab.config))[
        "id"
    ]


def reconcile(lab, *runs):
    assert [client.reconcile(run, config=str(lab.config))["findings"] for run in runs] == [[]] * len(runs)


@pytest.mark.parametrize("name", ["openai", "anthropic", "claude"])
def test_a_model_client_with_no_retries_finishes_across_a_reauthorization(site, name):
    host, run, key = new_name(), f"model-{name}", f"key-{next(numbers)}-of-the-model"
    origin = site.world.https(host, app=ModelApi(key=key))
    (site.credentials_dir / name).write_text(key)
    presented = {} if name == "openai" else {"header": "X-Api-Key", "replaces": ["Authorization"]}
    credential = {"name": name, **presented}
    flags = contract_flags(site, {"destination": f"https://{host}/v1", "credential": credential, **WRITES})
    command = [
        str(word)
        .replace("Anthropic()", "Anthropic(max_retries=0)")
        .replace("OpenAI()", "OpenAI(max_retries=0)")
        for word in model_turn(name, f"https://{host}")
    ]
    assert name == "claude" or "max_retries=0" in "".join(command)
    (home := site.scratch / run).mkdir()
    words = "--id", run, "--max-bytes", 200, *FREEZE, "--", "env", f"HOME={home}", "CLAUDE_CODE_MAX_RETRIES=0"
    job = site.egress_popen("run", *flags, *words, *command)

    wait_for(
        lambda: payloads(site.pager, event="run_ended", run_id=run) or job.poll() is not None, "the end", 90
    )
    assert job.poll() is None, job.communicate()
    (notice,) = payloads(site.pager, event="run_ended", run_id=run)
    assert f"is held (`POST {host.replace('.', '[.]')}:443/v1/" in notice["text"]
    assert origin.requests == []
    second = reauthorize(site, run)

    output, errors = job.communicate("", timeout=90)
    assert (output.strip(), job.returncode) == (ANSWER, 0), errors
    assert len(origin.requests) == len(origin.app.calls) == 1
    reconcile(site, run, second)


@pytest.mark.parametrize(
    ("how", "hook"),
    [("tunnel", "run"), ("tcp", "run"), ("chunked", "run"), ("tunnel", "runc"), ("tcp", "runc")],
)
def test_a_large_upload_arrives_whole(site, how, hook):
    host, digest = new_name(), hashlib.sha256()

    def receive(sock, connection):
        while connection.received < UPLOAD_BYTES and (piece := sock.recv(1 << 18)):
            connection.note(piece)
            digest.update(piece)
        sock.sendall(b"200")

    if how == "chunked":
        origin, rule = site.world.https(host), {"destination": f"https://{host}/", **WRITES}
    else:
        origin = (site.world.tls if how == "tunnel" else site.world.tcp)(host, 443, handler=receive)
        rule = {"destination": host if how == "tunnel" else f"tcp://{host}:443"}
    agent = KINDS[hook](site, *contract_flags(site, rule), "--max-bytes", "20MB", *FREEZE)
    agent.begin("command", PYTHON, "-c", UPLOAD, how, host)

    first = agent.ending()
    assert first["keeps_connections"] and origin.received <= 20_000_000
    second = reauthorize(site, agent.id)

    assert agent.outcome() == [0, "200\n", ""]
    digest.update(origin.requests[0].body if how == "chunked" else b"")
    assert digest.digest() == hashlib.sha256(random.Random(1).randbytes(UPLOAD_BYTES)).digest()
    assert len(origin.connections) == 1
    used = (
        first["budget"]["bytes_out"]["used"]
        + client.finish(second, **site.options)["budget"]["bytes_out"]["used"]
    )
    assert UPLOAD_BYTES <= used < 1.02 * UPLOAD_BYTES
    reconcile(site, agent.id, second)


@pytest.mark.parametrize("limit", ["lookup", "connect", "hello", "window"])
def test_whichever_step_meets_the_limit_goes_on(site, limit):
    host = new_name()
    origin = site.world.tls(host)
    flags = {
        "lookup": (*allow(host), "--max-bytes", 3),
        "connect": (*allow(f"tcp://{host}:443"), "--max-destinations", 0),
        "hello": (*allow(host), "--max-bytes", 100),
        "window": (*allow(host), "--window", "4s"),
    }
    agent = Launched(site, *flags[limit], *FREEZE)
    if limit == "window":
        kept = agent.connect(host, 443, "tls")
        agent.ending()
        agent.begin("exchange", kept)
    else:
        agent.begin("echo", host, 443, "hello", "tls")

    second = reauthorize(site, agent.id)

    assert (agent.outcome(), agent.exit(), len(origin.connections)) == ("ok", 0, 1)
    assert site.status(second)["budget"]["destinations"]["used"] == 1
    reconcile(site, agent.id, second)


def test_a_datagram_that_meets_the_limit_is_dropped(site):
    host = new_name()
    origin = site.world.udp(host, 8125)
    agent = Launched(site, *allow(f"udp://{host}:8125"), "--max-bytes", 100, *FREEZE)
    agent.begin("send_datagram", host, 8125, "x" * 200)

    reauthorize(site, agent.id)

    assert (agent.outcome(), agent.datagram(host, 8125, "next")) == ("ok", b"next")
    assert origin.datagrams == [b"next"]


@pytest.mark.parametrize("way", ["tcp", "request"])
@pytest.mark.parametrize("ending", ["discard", "revoke"])
def test_a_send_that_is_discarded_or_revoked_never_leaves(site, way, ending):
    host = new_name()
    db, api = site.world.tcp(host, 5432), site.world.http(host)
    rules = {"destination": f"tcp://{host}:5432"}, {"destination": f"http://{host}/", **WRITES}
    agent = KINDS["cgroup"](site, *contract_flags(site, *rules), "--max-bytes", 500, *FREEZE)
    calls = {"tcp": ("echo", host, 5432), "request": ("request", "POST", f"http://{host}/")}
    agent.begin(*calls[way], "secret" * 200)
    agent.ending()

    if ending == "discard":
        reauthorize(site, agent.id, discard=True)
    else:
        site.egress("revoke", agent.id, check=True)
        site.egress("detach", agent.id, check=True)

    outcome = agent.outcome()
    assert refused(outcome) and outcome != 403
    assert agent.attempt(*calls[way], "next") in ("ok", 200)
    assert [bytes(c.data) for c in (*db.connections, *api.connections) if c.data] == [b"next"]


def test_a_connection_that_the_far_side_has_dropped_is_reset(site):
    host = new_name()
    origin = site.world.https(host)
    agent = Launched(
        site,
        *contract_flags(site, {"destination": f"https://{host}/", **WRITES}),
        "--max-bytes",
        "1MB",
        *FREEZE,
    )
    agent.begin("command", PYTHON, "-c", UPLOAD, "chunked", host)
    agent.ending()
    origin.close()
    origin.settle()

    reauthorize(site, agent.id)

    status, output, errors = agent.outcome()
    assert (status, output) == (1, "") and (
        "Connection" in errors or "EOF" in errors or "BrokenPipe" in errors
    )


def test_a_held_request_outlives_a_restart_of_the_daemon(make_lab):
    lab = make_lab()
    origin = lab.world.http("api.test")
    lab.start_daemon()
    flags = contract_flags(lab, {"destination": "http://api.test/", **WRITES})
    agent = KINDS["cgroup"](lab, *flags, "--max-bytes", 500, *FREEZE)
    agent.begin("request", "POST", "http://api.test/", "x" * 1000, timeout=120)
    lab.wait_event(event="reconciled")
    lab.stop_daemon()
    lab.start_daemon()

    reauthorize(lab, agent.id)

    assert (agent.outcome(), len(origin.requests)) == (200, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_now_supersedes_an_active_run_under_load_and_cuts_nothing(site, kind):
    db, api = new_name(), new_name()
    site.world.tcp(db, 5432)
    site.world.tls(db)
    origin = site.world.http(api)
    rules = {"destination": [f"tcp://{db}:5432", db]}, {"destination": f"http://{api}/", **WRITES}
    agent = KINDS[kind](site, *contract_flags(site, *rules), "--max-bytes", "10MB")
    kept, web = [agent.connect(db, 5432), agent.connect(db, 443, "tls")], agent.connect(api, 80)
    waiting = site.egress_popen("wait", agent.id, "--json")
    agent.begin("each", "request", [["POST", f"http://{api}/{n}", "{}"] for n in range(300)], 4)
    wait_for(lambda: origin.requests, "the load to begin")

    second = client.reauthorize(agent.id, by="dana", ticket="OPS-7", now=True, **site.options)["id"]

    assert agent.outcome() == {"200": 300}
    assert sorted(request.path for request in origin.requests) == sorted(f"/{n}" for n in range(300))
    assert [*map(agent.exchange, kept), agent.request("GET", f"http://{api}/", on=web)] == ["ok", "ok", 200]
    third = site.egress("reauthorize", second, "--now", *AUTHORITY, check=True).stdout.strip()
    assert agent.exchange(kept[0]) == "ok"
    assert agent.ending().items() >= {"state": "completed", "reason": "superseded"}.items()
    assert wait_for(lambda: payloads(site.pager, run_id=agent.id, reason="superseded"), "the notification")
    assert waiting.poll() is None
    agent.finish()
    assert json.loads(waiting.communicate(timeout=60)[0])["id"] == third
    reconcile(site, agent.id, second, third)


def test_now_carries_a_runs_children_on_too(site):
    host = new_name()
    site.world.tcp(host, 5432)
    parent = Launched(site, *allow(f"tcp://{host}:5432"), "--max-bytes", "1MB")
    child = Launched(site, "--within", parent.id)
    kept = child.connect(host, 5432)
    assert site.egress("reauthorize", child.id, "--now", *AUTHORITY, "--max-bytes", "2MB").returncode == 2

    site.egress("reauthorize", parent.id, "--now", *AUTHORITY, check=True)

    assert (child.exchange(kept), child.ending()["reason"]) == ("ok", "superseded")
    assert (child.exit(), parent.exit()) == (0, 0)
