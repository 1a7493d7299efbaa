import asyncio
import contextlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvloop

from ebpf_egress.audit.notify import outbox, targets
from ebpf_egress.audit.notify.outbox import Outbox
from ebpf_egress.config.targets import ExecSetting, WebhookSetting
from tests.support.events import HOSTILE


@pytest.fixture
def webhook():
    """Answers each payload with `status(payload)`, and keeps those that it took."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.status(payload)
            server.requests.append((self.path, self.headers, payload))
            if status == 200:
                server.taken.append(payload["n"])
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.taken, server.status = [], [], lambda _: 200
        server.target = WebhookSetting(f"http://me:s%40cret@127.0.0.1:{server.server_port}/hook?key=s3cret")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def deliver(box, *steps):
    """Deliver until each step in turn gives a true value."""

    async def main():
        task = asyncio.create_task(box.deliver())
        async with asyncio.timeout(8):
            for step in steps:
                while not step():
                    assert not task.done(), task.exception()
                    await asyncio.sleep(0.005)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())


def filled(tmp_path, settings, count=1):
    box = Outbox(str(tmp_path / "outbox"), settings, None)
    for n in range(count):
        box.put({"n": n, "text": HOSTILE})
    return box


def test_each_target_gets_each_notification(tmp_path, webhook):
    command = ExecSetting(("sh", "-c", 'cat >> "$0"', str(tmp_path / "paged")))
    box = filled(tmp_path, [webhook.target, command])
    assert box.pending == 2
    deliver(box, lambda: not box.pending)

    ((path, headers, payload),) = webhook.requests
    assert (path, headers["Authorization"]) == ("/hook?key=s3cret", "Basic bWU6c0BjcmV0")
    assert (payload["text"], payload["notification_id"]) == (HOSTILE, headers["Idempotency-Key"])
    assert json.loads((tmp_path / "paged").read_text()) == payload
    assert filled(tmp_path, [webhook.target, command], 0).pending == 0


@pytest.mark.parametrize("status", [503, 404, 302])
def test_a_refused_notification_outlives_a_restart(tmp_path, webhook, status):
    webhook.status = lambda _: status
    box = filled(tmp_path, [webhook.target])
    deliver(box, lambda: box.problems)
    assert box.problems == [
        f"webhook 127.0.0.1:{webhook.server_port} is owed 1 notification(s): HTTP {status}"
    ]

    webhook.status = lambda _: 200
    box = filled(tmp_path, [webhook.target], 0)
    deliver(box, lambda: not box.pending)
    assert webhook.taken == [0]
    assert len({payload["notification_id"] for _, _, payload in webhook.requests}) == 1
    assert box.problems == []


def test_retries_back_off_to_a_ceiling(tmp_path, webhook, monkeypatch):
    delays, timeout = [], asyncio.timeout
    webhook.status = lambda _: 200 if len(webhook.requests) == 8 else 500

    def hurried(delay):
        if delay == targets.WEBHOOK_SECONDS or asyncio.current_task().get_coro().__name__ != "retry":
            return timeout(delay)
        delays.append(delay)
        return timeout(0)

    monkeypatch.setattr(asyncio, "timeout", hurried)
    box = filled(tmp_path, [webhook.target])
    deliver(box, lambda: not box.pending)
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]


def test_a_first_attempt_does_not_wait_for_back_off_or_a_stalled_target(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 3600)
    webhook.status = lambda payload: 400 if payload["n"] == 0 else 200
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stalled = WebhookSetting(f"http://127.0.0.1:{silent.getsockname()[1]}/")
        box = filled(tmp_path, [stalled, ExecSetting(("sleep", "20")), webhook.target])
        deliver(
            box,
            lambda: box.problems,
            lambda: [box.put({"n": n}) for n in range(1, 10)],
            lambda: len(webhook.taken) == 9,
        )
    assert sorted(webhook.taken) == list(range(1, 10))


@pytest.mark.parametrize(
    ("argv", "cause"),
    [(["false"], "exit status 1"), (["/no/such"], "No such file"), (["sleep", "20"], "still running")],
)
def test_a_failed_command_is_still_owed(tmp_path, monkeypatch, argv, cause):
    monkeypatch.setattr(targets, "COMMAND_SECONDS", 0.1 if argv[0] == "sleep" else 30)
    box = filled(tmp_path, [ExecSetting(tuple(argv))])
    deliver(box, lambda: box.problems)
    assert cause in box.problems[0]
    assert box.pending == 1


def test_a_corrected_url_gets_what_the_wrong_one_was_owed(tmp_path, webhook):
    filled(tmp_path, [WebhookSetting(webhook.target.url + "typo")], 2)
    box = filled(tmp_path, [webhook.target], 0)
    deliver(box, lambda: not box.pending)
    assert sorted(webhook.taken) == [0, 1]


def test_a_notification_that_cannot_be_saved_still_goes_out(tmp_path, webhook):
    box = filled(tmp_path, [webhook.target], 0)
    shutil.rmtree(tmp_path / "outbox")
    box.put({"n": 7})
    deliver(box, lambda: not box.pending)
    assert webhook.taken == [7]


def test_past_the_limit_the_oldest_go_and_status_says_so(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_PENDING", 8)
    box = filled(tmp_path, [webhook.target], 10)
    deliver(box, lambda: not box.pending)
    assert sorted(webhook.taken) == list(range(2, 10))
    assert "missed 2" in box.problems[0]


def test_each_target_keeps_the_folder_that_earlier_releases_gave_it(tmp_path):
    filled(tmp_path, [WebhookSetting("https://pager.test/h\u00f6k"), ExecSetting(("page", "-u"))], 0)
    assert {path.name for path in (tmp_path / "outbox").iterdir()} == {"b8b0fb9289dbf491", "7917f5719f2ca8ea"}
