"""The approver relays a person's decision. Without one, a hold ends in a refusal."""

import io
import json
import sys
import zipfile

import pytest

from ebpf_egress import client
from ebpf_egress.lab import Lab, Reply, wait_for
from tests.support.agent import PYTHON, refused
from tests.support.paths import REPOSITORY
from tests.support.sandboxes import InCgroup, Launched
from tests.system.broker.helpers import new_name

HOLD = "--allow", "listed.test", "--on-deny", "hold"
APPROVAL = {"decision": "approve", "by": "dana", "ticket": "OPS-7"}


def answer(**fields):
    return Reply(json.dumps(fields).encode())


@pytest.fixture(scope="module")
def site():
    with Lab(broker_workers=1) as lab:
        lab.approver = lab.world.https("approver.test")
        lab.configure(approver={"webhook": "https://approver.test/", "reauthorizations": 2})
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


def test_pip_meets_an_unlisted_host_and_the_same_process_finishes(site):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    page = b'<!DOCTYPE html><a href="https://wheels.example.test/tiny-1-py3-none-any.whl">tiny</a>'
    site.world.https("index.example.test", app=lambda _: Reply(page, headers={"Content-Type": "text/html"}))
    archive_type = {"Content-Type": "application/zip"}
    files = site.world.https(
        "wheels.example.test", app=lambda _: Reply(wheel.getvalue(), headers=archive_type)
    )
    witness, seen = site.world.witness(), []

    def approver(request):
        seen.append((json.loads(request.body), witness.packets(files.address), witness.payload(port=53)))
        return Reply(status=202) if len(seen) == 1 else answer(**APPROVAL, once=True)

    site.approver.app, target = approver, site.scratch / "pip"
    pip = PYTHON, "-m", "pip", "--isolated", "install", "--retries=0", "--no-cache-dir", "--timeout=60"
    options = "--disable-pip-version-check", "-i", "https://index.example.test/simple", "--target", target
    done = site.egress("run", "--allow", "index.example.test", *HOLD[2:], "--", *pip, *options, "tiny")

    assert (done.returncode, (target / "tiny.py").exists()) == (0, True), done.stderr
    assert [question["path"] for question, _, _ in seen] == ["/tiny-1-py3-none-any.whl"] * 2
    assert all(packets == [] and b"index" in dns and b"wheels" not in dns for _, packets, dns in seen)
    assert len(files.requests) == 1
    site.wait_event(event="widened", run_id=seen[0][0]["run_id"], by="dana", via="approver", once=True)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(status=202),
        Reply(json.dumps(APPROVAL).encode(), 500),
        Reply(b"approve"),
        answer(decision="approve", by="dana"),
        answer(**APPROVAL, onse=True),
    ],
    ids=["undecided", "an error", "not JSON", "no ticket", "a misspelt key"],
)
def test_with_no_usable_answer_a_hold_ends_in_a_refusal(site, reply):
    host = new_name()
    origin, site.approver.app = site.world.http(host), lambda _: reply
    agent = Launched(site, *HOLD, "--hold-for", "1s")

    assert agent.get(host) == "host-not-allowed"

    assert agent.denial(layer="http")["held"] == "expired"
    assert origin.connections == agent.events(event="widened") == []


def test_a_rejection_is_logged_and_a_broken_approver_raises_an_alert(site):
    site.approver.app = lambda _: Reply(status=500)
    agent = Launched(site, *HOLD)
    agent.begin("get", new_name())
    assert "HTTP 500" in site.wait_event(run_id=agent.id, event="alert", kind="approver")["message"]

    site.approver.app = lambda _: answer(decision="reject", by="dana")

    assert agent.outcome() == "host-not-allowed"
    site.wait_event(run_id=agent.id, event="rejected", by="dana", via="approver")


def test_it_reauthorizes_a_chain_only_so_often_and_with_the_old_limits(site):
    host = new_name()
    origin, site.approver.app = site.world.sink(host, 5432), lambda _: answer(**APPROVAL)
    agent = Launched(site, "--allow", f"tcp://{host}:5432", "--max-bytes", 1000, "--on-terminal", "freeze")
    agent.begin("deliver", host, 5432, b"x" * 1001)

    def last_run():
        run = site.status(agent.id)
        for _ in range(2):
            run = run["successor"] and site.status(run["successor"])
            if not run:
                return None
        return run if run["state"] == "budget_exhausted" else None

    last = wait_for(last_run, "two reauthorizations", 60)
    site.wait_event(event="reconciled", run_id=last["id"])
    site.egress("revoke", last["id"], check=True)

    assert (last["budget"]["bytes_out"]["limit"], site.status(last["id"])["successor"]) == (1000, None)
    assert origin.received == 0
    assert last["id"] not in [json.loads(request.body)["id"] for request in site.approver.requests]


def test_a_hold_survives_a_restart_and_is_refused_when_the_daemon_dies(lab):
    origin = lab.world.http("new.test")
    script = f"test -e {lab.dir}/yes && echo '{json.dumps(APPROVAL)}'; exit 0"
    lab.configure(approver={"exec": ["sh", "-c", script]})
    lab.start_daemon()
    agent, config = InCgroup(lab, *HOLD), str(lab.config)
    agent.begin("request", "GET", "http://new.test/first", timeout=120)
    (before,) = wait_for(lambda: client.pending(config=config), "the hold")
    lab.stop_daemon()
    lab.start_daemon()
    assert wait_for(lambda: client.pending(config=config), "the hold again")[0]["id"] == before["id"]
    yes = lab.write("yes", "")
    assert agent.outcome() == 200

    yes.unlink()
    agent.begin("request", "GET", "http://new.test/second")
    wait_for(lambda: client.pending(config=config), "the second hold")
    lab.kill_daemon()

    assert refused(agent.outcome())
    assert ([request.path for request in origin.requests], client.pending(config=config)) == (["/first"], [])


def test_the_example_approver_asks_a_person(lab):
    lab.world.https("new.test")
    example = sys.executable, REPOSITORY / "configs/approver/approver.py", "127.0.0.1:8700"
    approver = lab.popen(*example, "--token-file", lab.write("token", "s3cret\n"))
    assert "Listening" in approver.stdout.readline()
    headers = lab.write("headers", "Authorization: Bearer s3cret\n")
    lab.configure(approver={"webhook": "http://127.0.0.1:8700/", "headers_file": headers})
    agent = Launched(lab, *HOLD)
    agent.begin("request", "GET", "https://new.test/")

    assert "holds `GET new[.]test:443/`" in approver.stdout.readline() + approver.stdout.readline()
    print("approve OPS-9", file=approver.stdin, flush=True)

    assert agent.outcome() == 200
    lab.wait_event(event="widened", ticket="OPS-9", via="approver")
