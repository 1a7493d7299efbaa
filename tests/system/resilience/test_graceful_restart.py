"""A graceful restart costs an agent nothing, and what survives it is still enforced on.

Set FULL_RESTARTS=1 for twenty restarts under a stream that lasts a minute.
"""

import itertools
import os
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ebpf_egress.config.paths import START_LOCK
from ebpf_egress.lab import Reply, wait_for
from ebpf_egress.lab.origins import echo
from tests.support.contracts import contract_flags
from tests.support.internals import MAX_RUN_CONNECTIONS, kill_fd_store
from tests.support.processes import has_exited
from tests.support.released import OLD
from tests.support.sandboxes import KINDS, InCgroup
from tests.system.broker.helpers import WRITES, Client, broker_pids, read_answer, read_until
from tests.system.resilience.helpers import chain_verifies

RESTARTS, STREAM_SECONDS = (20, 60) if os.environ.get("FULL_RESTARTS") else (2, 0)
PAUSE_SECONDS = 0.02  # This is the pace of the stream's events and of the new requests.


def graceful_restart(lab):
    lab.stop_daemon()
    lab.start_daemon()


def is_locked(path):
    return f":{path.stat().st_ino} " in Path("/proc/locks").read_text()


def websocket_echo(sock, connection):
    read_until(sock, b"\r\n\r\n")
    sock.sendall(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
    echo(sock, connection)


def open_websocket(sock, host):
    sock.sendall(
        f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
    )
    read_until(sock, b"\r\n\r\n")
    return sock


def echoes(sock):
    sock.sendall(b"hello\n")
    return read_until(sock, b"\n") == b"hello\n"


def get(path, host="web.test", more=""):
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n".encode()


@pytest.mark.parametrize("kind", ["run", "veth"])
def test_restarts_under_a_stream_and_steady_requests_lose_no_event_and_fail_no_request(lab, world, kind):
    sent, over = [], threading.Event()

    def server_sent_events():
        while not over.wait(PAUSE_SECONDS):
            sent.append(b"data: %d\n\n" % len(sent))
            yield sent[-1]

    world.https(
        "llm.test", app=lambda _: Reply(server_sent_events(), 200, {"Content-Type": "text/event-stream"})
    )
    world.tcp("chat.test", 80, handler=websocket_echo)
    world.tls("tunnel.test")
    web = world.http("web.test")
    lab.configure(splice_tunnels=True)
    lab.start_daemon()
    rules = ("https://llm.test/events", "http://chat.test", "http://web.test", "tunnel.test")
    agent = KINDS[kind](lab, *contract_flags(lab, *({"destination": rule} for rule in rules)))

    def tls(host, ca):
        context = ssl.create_default_context(cafile=ca)
        return context.wrap_socket(agent.take_socket(host, 443), server_hostname=host)

    statuses = []

    def steady_requests():
        """Each makes a lookup and a connection of its own."""
        for number in itertools.takewhile(lambda _: not over.wait(PAUSE_SECONDS), itertools.count()):
            statuses.append(agent.attempt("get", "web.test", f"/{number}"))

    with (
        tls("llm.test", lab.write("node-ca.pem", lab.egress("ca", check=True).stdout)) as stream,
        tls("tunnel.test", lab.ca.path) as tunnel,
        open_websocket(agent.take_socket("chat.test", 80), "chat.test") as chat,
        ThreadPoolExecutor() as threads,
    ):
        [first_worker] = broker_pids(lab)
        stream.sendall(get("/events", "llm.test"))
        began = time.monotonic()
        streamed, requesting = threads.submit(read_answer, stream), threads.submit(steady_requests)
        try:
            wait_for(lambda: sent and echoes(tunnel), "the stream and the tunnel")
            for done in range(1, RESTARTS + 1):
                lab.stop_daemon()
                assert echoes(tunnel) and echoes(chat)
                lab.start_daemon()
                served, due = len(statuses), began + STREAM_SECONDS * done / RESTARTS
                wait_for(lambda: len(statuses) > served + 3 and time.monotonic() > due, "requests")  # noqa: B023
        finally:
            over.set()
        requesting.result()
        assert streamed.result().body == b"".join(sent)
        assert echoes(tunnel) and echoes(chat)
        assert first_worker in broker_pids(lab)

    print(f"{len(sent)} events and {len(statuses)} requests in {time.monotonic() - began:.0f} s")
    assert set(statuses) == {200}
    wait_for(lambda: has_exited(first_worker) and len(broker_pids(lab)) == 1, "the old workers to exit")
    agent.finish()
    paths = [f"/{number}" for number in range(len(statuses))]
    assert [request.path for request in web.requests] == paths
    assert [event["path"] for event in agent.events(layer="http", host="web.test")] == paths
    flows = Counter(e["destination"]["host"] for e in agent.events(decision="allow") if e["layer"] != "dns")
    assert flows == {"llm.test": 1, "chat.test": 1, "tunnel.test": 1, "web.test": len(paths)}
    denials = [event for event in agent.events(decision="deny") if event["layer"] != "dns"]
    assert not denials, str(denials)
    assert lab.wait_event(event="reconciled", run_id=agent.id)["findings"] == []
    assert chain_verifies(lab)
    assert "Traceback" not in lab.daemon_log.read_text()


def test_what_is_asked_between_two_daemons_waits_and_a_session_survives(node, world):
    def app(request):
        return Reply(headers={"Set-Cookie": f"{request.path[1:]}=1"})

    web = world.http("web.test", app=app)
    agent = Client(
        node,
        [
            {"destination": "http://web.test/", "methods": ["GET"]},
            {"id": "spare", "destination": "http://spare.test"},
        ],
    )
    kept, denied, api = agent.connect("web.test"), agent.connect("web.test"), agent.connect("192.0.0.8")
    kept.sendall(get("/before"))
    assert read_answer(kept).status == 200
    node.stop_daemon()

    new, body = agent.connect(web.address), '{"drop": ["spare"]}'
    new.sendall(get("/new", more="Cookie: before=1\r\n"))
    kept.sendall(get("/kept"))
    api.sendall(
        f"POST /v1/narrow HTTP/1.1\r\nHost: api\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    # The worker answers this by itself, so by then it has read the request that was sent earlier.
    denied.sendall(get("/denied", more="Cookie: invented=1\r\n"))
    assert read_answer(denied).status == 403
    assert [request.path for request in web.requests] == ["/before"]

    node.start_daemon()
    answers = [read_answer(sock) for sock in (new, kept, api)]
    assert [answer.status for answer in answers] == [200, 200, 200]
    assert answers[1].headers["Connection"] == "close"  # The client's next request goes to a new worker.
    assert len(node.events(event="narrowed")) == 1
    paths = sorted(event["path"] for event in agent.decisions(4, layer="http"))
    assert paths == ["/before", "/denied", "/kept", "/new"]
    graceful_restart(node)
    assert (
        agent.ask("GET", "http://web.test/after", None, {"Cookie": "before=1; new=1; kept=1"}).status == 200
    )


def test_more_connections_may_wait_than_a_run_may_have_open(node, world):
    web = world.http("web.test")
    agent = InCgroup(node, "--allow", "http://web.test")
    agent.resolve("web.test")
    node.stop_daemon()
    handles = [agent.connect(web.address, 80) for _ in range(MAX_RUN_CONNECTIONS + 50)]
    for handle in handles:
        agent.send(handle, get("/"))
    node.start_daemon()
    for handle in handles:
        assert agent.receive(handle, 12) == b"HTTP/1.1 200"
        agent.close(handle)


def test_an_adopted_worker_obeys_narrowing_revoking_and_the_budget(node, world):
    chat = world.tcp("chat.test", 80, handler=websocket_echo)
    rules = [{"id": "chat", "destination": "http://chat.test"}]
    agents = narrowed, revoked, spent = [Client(node, rules, budget={"bytes_out": 5000}) for _ in range(3)]
    socks = [open_websocket(agent.connect("chat.test"), "chat.test") for agent in agents]
    workers = broker_pids(node)
    graceful_restart(node)
    assert all(map(echoes, socks))
    received = chat.received

    node.egress("narrow", narrowed.id, "--drop", "chat", check=True)
    node.egress("revoke", revoked.id, check=True)
    for sock, size in zip(socks, (1, 1, 5000), strict=True):
        with pytest.raises(ConnectionError):
            sock.sendall(bytes(size))
            sock.recv(1)
    chat.settle()
    assert chat.received == received
    assert node.wait_event(event="run_ended", run_id=spent.id)["state"] == "budget_exhausted"
    wait_for(lambda: all(map(has_exited, workers)), "the drained workers to exit")


def test_a_request_under_way_is_logged_even_if_no_daemon_comes(node, world):
    listener = world.listen(world.place("web.test"), 80)
    agent = Client(node, [{"destination": "http://web.test", **WRITES}])
    sock = agent.connect("web.test")
    sock.sendall(get("/slow"))
    [worker] = wait_for(lambda: broker_pids(node), "a worker")
    with listener.accept()[0] as origin:
        read_until(origin, b"\r\n\r\n")
        node.stop_daemon()
        assert [event["path"] for event in node.events(layer="http")] == ["/slow"]
        kill_fd_store(node)
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    wait_for(lambda: has_exited(worker), "the worker to exit")


def test_the_released_daemon_leaves_no_worker_that_it_cannot_narrow(node, world):
    chat = world.tcp("chat.test", 80, handler=websocket_echo)
    agent = InCgroup(node, "--allow", "http://chat.test")
    with open_websocket(agent.take_socket("chat.test", 80), "chat.test") as sock:
        node.stop_daemon()
        assert echoes(sock)
        OLD.start_daemon(node)
        with pytest.raises(ConnectionError):
            echoes(sock)
    assert chat.received == len("hello\n")
    with open_websocket(agent.take_socket("chat.test", 80), "chat.test") as sock:
        assert echoes(sock)


def patched(lab, name, code):
    """Return the environment in which a daemon runs this code first."""
    folder = lab.write(f"{name}/sitecustomize.py", code).parent
    return {"PYTHONPATH": f"{folder}:{lab.env.get('PYTHONPATH', '')}"}


@pytest.mark.parametrize(
    "code",
    [
        "from ebpf_egress.ipc import fd_store\nfd_store.TAKE = b'take 0'",
        "from ebpf_egress.model import worker\nworker.WORKER_PROTOCOL = b'0'",
    ],
    ids=["store", "workers"],
)
def test_a_daemon_of_another_protocol_adopts_no_worker(node, world, code):
    world.tcp("chat.test", 80, handler=websocket_echo)
    agent = Client(node, [{"destination": "http://chat.test"}])
    sock = open_websocket(agent.connect("chat.test"), "chat.test")
    node.stop_daemon()
    node.start_daemon(env=patched(node, "other", code))
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    assert echoes(open_websocket(agent.connect("chat.test"), "chat.test"))


def test_past_the_limit_of_draining_workers_one_with_only_idle_connections_goes(lab, world):
    world.tcp("chat.test", 80, handler=websocket_echo)
    world.http("web.test")
    env = patched(lab, "few", "from ebpf_egress.node import workers\nworkers.MAX_DRAINING_WORKERS = 1")
    lab.start_daemon(env=env)
    agent = Client(lab, [{"destination": ["http://chat.test", "http://web.test"]}])
    chat = open_websocket(agent.connect("chat.test"), "chat.test")
    lab.stop_daemon()
    lab.start_daemon(env=env)
    idle = agent.http("http://web.test")
    assert agent.ask("GET", "http://web.test/", on=idle).status == 200
    lab.stop_daemon()
    with pytest.raises(ConnectionError):
        agent.ask("GET", "http://web.test/", on=idle)
    assert echoes(chat)
    assert [event["count"] for event in lab.events(reason="service-down")] == [1]


def test_a_daemon_that_takes_over_from_one_that_has_just_started_loses_nothing(node, world):
    world.tcp("chat.test", 80, handler=websocket_echo)
    agent = Client(node, [{"destination": "http://chat.test"}])
    sock = open_websocket(agent.connect("chat.test"), "chat.test")
    for _ in range(3):
        node.stop_daemon()
        autostarting = node.egress_popen("run", "--allow", "chat.test", "--", "true")
        wait_for(lambda: is_locked(node.state_dir / START_LOCK) or node.daemon_pid(), "an autostart")
        node.start_daemon()
        autostarting.communicate()
        assert echoes(sock)


def test_a_daemon_that_fails_to_start_loses_nothing(node, world):
    world.tcp("chat.test", 80, handler=websocket_echo)
    agent = Client(node, [{"destination": "http://chat.test"}])
    sock = open_websocket(agent.connect("chat.test"), "chat.test")
    node.stop_daemon()
    node.configure(programs=node.write("broken.o", "not an object"))
    assert "nothing was changed" in node.egress("daemon").stderr
    node.configure(programs=None)
    node.start_daemon()
    assert echoes(sock)
