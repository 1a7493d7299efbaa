"""These tests read `status`, `log`, `report` and the metrics as an operator sees them."""

import contextlib
import json
import os
import pty
import re
import resource
import select
import signal
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ebpf_egress.lab import wait_for
from tests.support.agent import refused
from tests.support.pages import Page
from tests.support.sandboxes import Launched
from tests.system.operator.helpers import AUTHORITY, egress_json

# This program sends a lookup, a server name and a path that no honest client would.
HOSTILE_AGENT = r"""
    import contextlib, socket, ssl
    open("/proc/self/comm", "wb").write(b"\x1b]0;X\x07<i>\xff\n")
    label = b"\x1b]0;Y\x07<script>[red]\xe2\x80\xae"
    dns = socket.socket(type=socket.SOCK_DGRAM)
    dns.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0%c%b\4test\0\0\1\0\1" % (len(label), label), ("203.0.113.53", 53))
    dns.recv(512)
    trust = ssl.create_default_context()
    with contextlib.suppress(OSError):
        tunnel = socket.create_connection(("mirror.test", 443))
        trust.wrap_socket(tunnel, server_hostname="\x1b]0;Z\x07<img>.test")
    for path in (b"/<script>alert(1)</script>[/bold]", b"/\xc2\x9b2J\xe2\x80\xae"):
        api = trust.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname="api.test")
        api.sendall(b"DELETE %b HTTP/1.1\r\nHost: api.test\r\n\r\n" % path)
        api.recv(512)
"""


@contextlib.contextmanager
def terminal(lab, *words):
    """Run a command on a terminal, and give a function that reads until some text shows, or to the end."""
    ours, theirs = pty.openpty()
    # A shell starts a background job with SIGINT ignored, and the command would inherit that from pytest.
    command = "env", "--default-signal=INT", *lab.program, *words
    process = lab.popen(*command, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "200"})
    os.close(theirs)

    def read(until=None):
        shown = b""
        with contextlib.suppress(OSError):
            while not (until and until.encode() in shown):
                assert select.select([ours], [], [], 20)[0], shown
                shown += os.read(ours, 1 << 16)
        return re.sub(r"\x1b\[[0-9;]*m", "", shown.decode(errors="replace"))

    try:
        yield read
    finally:
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[1] == ""
        os.close(ours)


def test_hostile_names_paths_and_process_names_stay_text(lab, contract):
    script = lab.write("hostile.py", HOSTILE_AGENT)
    lab.egress("run", *contract, "--id", "r", "--", "/usr/bin/python3", script, check=True)

    shown = {}
    for words in (["log"], ["log", "--json"], ["status", "r"], ["status", "r", "--json"], ["reconcile", "r"]):
        with terminal(lab, *words) as read:
            shown[" ".join(words)] = read() + lab.egress(*words, check=True).stdout
    shown["file"] = next(lab.state_dir.glob("audit/*.jsonl")).read_text()
    page = Page(lab.egress("report", "r", check=True).stdout)
    shown["report"] = page.text

    assert page.is_inert()
    for name, text in shown.items():
        assert all(line.isprintable() for line in re.split("\r?\n", text)), name
        assert "<img>.test" in text, name
    for name in ("log", "report"):
        assert r"\x1b]0;X\x07<i>" in shown[name]
        assert "/<script>alert(1)</script>[/bold]" in shown[name]


def test_status_shows_budgets_destinations_and_denials(lab, contract):
    agent = Launched(lab, *contract, "--id", "r", "--max-bytes", "10KiB")
    with terminal(lab, "status", "--watch") as read:
        assert "━" in read(until="━")
        agent.echo("db.test", 5432, "x" * 5120)
        assert "5 KiB of 10 KiB" in read(until="5 KiB of 10 KiB")
    assert refused(agent.attempt("resolve", "extra.test", 4))

    detail = lab.egress("status", "r", check=True).stdout
    assert re.search(r"db.test:5432 +5 KiB", detail)
    assert re.search(r"extra.test +host-not-allowed +1 .*extra.test", detail)
    assert detail.isascii()
    agent.exit()
    assert egress_json(lab, "status")["runs"] == []
    assert re.search(r"r +intake +completed", lab.egress("status", "--all").stdout)
    assert lab.egress("status", "nothing").returncode != 0


def test_status_off_a_terminal_imports_nothing_heavy(node):
    imports = node.run(sys.executable, "-X", "importtime", "-m", "ebpf_egress", "status", check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "ebpf_egress.client" in loaded
    assert not loaded & {"rich", "yaml", "orjson", "asyncio", "sqlite3", "dataclasses", "ebpf_egress.policy"}


def test_log_filters_and_follows_with_or_without_a_daemon(node, contract):
    def logged(*flags):
        return [
            json.loads(line) for line in node.egress("log", "--json", *flags, check=True).stdout.splitlines()
        ]

    with terminal(node, "log", "--follow", "--decision", "deny") as read:
        agent = Launched(node, *contract)
        agent.echo("db.test", 5432, "x")
        assert agent.request("DELETE", "https://api.test/1") == 403
        assert "DELETE api.test:443/1  method-not-allowed, nearest rule records" in read(until="\n")
    agent.exit()
    node.stop_daemon()

    assert logged() == node.events()
    assert logged("--host", "DB.test.", "--class", "internal-service") == node.events(host="db.test") != []
    assert [e["method"] for e in logged("--rule", "records", "--reason", "method-not-allowed")] == ["DELETE"]
    node.egress("log", "reindex", check=True)
    assert logged("--run", agent.id, "--after-seq", 2, "--since", "1h") == node.events(run_id=agent.id)[2:]
    assert 'did you mean "host-not-allowed"' in node.egress("log", "--reason", "host-not-alowed").stderr


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["log", "--since", "last week"], 2, "give an age"),
        (["log", "verify", "--head", "12"], 2, "SEQ:HASH"),
        (["log", "verify", "--run", "r"], 2, "takes no filter"),
        (["log", "verify", "--dir", "."], 1, "holds no audit log"),
        (["report", "r"], 1, 'no run "r"'),
        (["propose", "--agent", "a"], 1, 'no run of the agent "a"'),
    ],
)
def test_bad_usage_names_its_cause(lab, words, status, cause):
    done = lab.egress(*words)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr


def test_the_report_tells_a_run_from_grant_to_reauthorization(lab, contract):
    agent = Launched(lab, *contract, "--id", "r", "--on-terminal", "isolate")
    agent.request("DELETE", "https://api.test/1")
    lab.egress("widen", "r", "--allow", "extra.test", *AUTHORITY, check=True)
    lab.egress("narrow", "r", "--drop", "mirror", check=True)
    agent.echo("db.test", 5432, "x" * 1000)
    agent.attempt("echo", "db.test", 5432, "x" * 200_000)
    lab.egress("reauthorize", "r", *AUTHORITY, "--id", "next", check=True)

    lab.egress("report", "r", "-o", "report.html", check=True)

    page = Page((lab.dir / "report.html").read_text())
    assert page.is_inert()
    for fact in (
        "budget_exhausted (bytes_out)",
        "internal-service db.test:5432 db",
        "api.test:443 method-not-allowed 1",
        "by dana (uid 0), ticket OPS-7: https://extra.test",
        "the operator dropped mirror",
        "reauthorized as next",
        "the log accounts for it",
    ):
        assert fact in page.text


def test_metrics_and_health(lab, contract):
    def get(path):
        status_last = lab.run("curl", "-s", "-w", "%{http_code}", f"http://127.0.0.1:9464{path}").stdout
        return int(status_last[-3:]), status_last[:-3]

    lab.configure(metrics="127.0.0.1:9464", notify=[{"exec": ["false"]}])
    lab.start_daemon()
    wait_for(lambda: get("/healthz")[0] == 200, "the metrics port")
    agent = Launched(lab, *contract)
    agent.attempt("resolve", "extra.test", 4)
    lab.egress("revoke", agent.id, check=True)
    assert agent.exit() == 122

    families = text_string_to_metric_families(get("/metrics")[1])
    values = {
        (s.name.removeprefix("ebpf_egress_"), *s.labels.values()): s.value
        for f in families
        for s in f.samples
    }
    assert values["decisions_total", "intake", "deny", "dns", "host-not-allowed"] == 1
    assert values["runs_ended_total", "revoked"] == values["outbox_pending",] == 1
    head = f"{values['log_head_seq',]:.0f}:{int(values['log_head_hash',]):012x}"
    assert lab.egress("log", "verify", "--head", head).returncode == 0
    wait_for(lambda: "command false is owed 1" in get("/healthz")[1], "the failing command to show")
    assert (get("/healthz")[0], get("/other")[0]) == (200, 404)

    resource.prlimit(lab.daemon_pid(), resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert lab.egress("reconcile", agent.id).returncode == 0
    assert get("/healthz")[0] == 503
    assert "ebpf_egress_log_writable 0.0" in get("/metrics")[1]
