"""Makes one attempt to hand a notification to a webhook or a command."""

import asyncio
import base64
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol
from urllib.parse import unquote, urlsplit

from ebpf_egress.config.header_files import read_headers
from ebpf_egress.config.targets import NotifySetting, WebhookSetting
from ebpf_egress.model.proxy import UpstreamProxy

WEBHOOK_SECONDS = 10
COMMAND_SECONDS = 30
ANSWER_BYTES = 16 << 10


class NotDelivered(Exception):
    """The message is the cause, fit to show an operator."""


class NotifyTarget(Protocol):
    label: str

    async def send(self, body: bytes, key: str) -> None: ...

    async def ask(self, body: bytes) -> bytes | None:
        """Send a question, and give the answer, or None if the target wants to be asked again."""


def from_setting(setting: NotifySetting, ca: str | None, proxy: UpstreamProxy | None = None) -> NotifyTarget:
    return (
        WebhookTarget(setting, ca, proxy) if isinstance(setting, WebhookSetting) else ExecTarget(setting.argv)
    )


class WebhookTarget:
    """Only a 2xx is a delivery. Redirects are not followed: they would turn the POST into a GET."""

    def __init__(self, setting: WebhookSetting, ca: str | None, proxy: UpstreamProxy | None = None) -> None:
        self._url, self._headers_file, self._ca = urlsplit(setting.url), setting.headers_file, ca
        self._proxy = proxy
        self._address = self._url.netloc.rpartition("@")[2]
        self.label = f"webhook {self._address}"  # The rest of such a URL is often its secret.

    async def send(self, body: bytes, key: str) -> None:
        status, _ = await self._post(body, {"Idempotency-Key": key}, 0)
        if not 200 <= status < 300:
            raise NotDelivered(f"HTTP {status}")

    async def ask(self, body: bytes) -> bytes | None:
        status, answer = await self._post(body, {}, ANSWER_BYTES)
        if status not in (200, 202):
            raise NotDelivered(f"HTTP {status}")
        return answer if status == 200 else None

    async def _post(self, body: bytes, more: dict[str, str], wanted: int) -> tuple[int, bytes]:
        """Give the response's status, and up to `wanted` bytes of its body."""
        from http.client import HTTPConnection, HTTPException

        from ebpf_egress.proxy.http_client import http_connection

        headers = self._headers() | more
        answer: Future[tuple[int, bytes]] = Future()
        answer.set_running_or_notify_cancel()
        opened: list[HTTPConnection] = []

        def post() -> None:
            try:
                connection = http_connection(self._url.geturl(), self._proxy, self._ca, WEBHOOK_SECONDS)
                opened.append(connection)
                with contextlib.closing(connection):
                    path = self._url._replace(scheme="", netloc="", fragment="").geturl()
                    connection.request("POST", path or "/", body, headers)
                    response = connection.getresponse()
                    answer.set_result((response.status, response.read(wanted) if wanted else b""))
            except (OSError, HTTPException, ValueError) as error:
                answer.set_exception(NotDelivered(getattr(error, "strerror", None) or type(error).__name__))

        # In a pool of threads, a stalled target would hold up the others, and the daemon's exit.
        threading.Thread(target=post, daemon=True).start()
        try:
            async with asyncio.timeout(WEBHOOK_SECONDS):  # 3.11's `wait_for` can swallow a cancellation.
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            with contextlib.suppress(IndexError, AttributeError, OSError):
                opened[0].sock.shutdown(socket.SHUT_RDWR)
            raise NotDelivered(f"no answer in {WEBHOOK_SECONDS} s") from None

    def _headers(self) -> dict[str, str]:
        """The file is read each time, so a rotated secret needs no restart."""
        headers = {"Content-Type": "application/json", "User-Agent": "ebpf-egress"}
        if self._url.username is not None:
            pair = f"{unquote(self._url.username)}:{unquote(self._url.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        try:
            return headers | (read_headers(self._headers_file) if self._headers_file else {})
        except ValueError as error:
            raise NotDelivered(str(error)) from None


class ExecTarget:
    """The notification goes to standard input, never into arguments. Only exit status 0 is a delivery."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self.label = f"command {argv[0]}"

    async def send(self, body: bytes, key: str) -> None:
        await self._run(body, asyncio.subprocess.DEVNULL)

    async def ask(self, body: bytes) -> bytes | None:
        """A command that prints nothing is asked again."""
        try:
            with open(os.memfd_create("answer"), "w+b") as output:
                await self._run(body, output.fileno())
                return os.pread(output.fileno(), ANSWER_BYTES, 0).strip() or None
        except OSError as error:
            raise NotDelivered(error.strerror) from None

    async def _run(self, body: bytes, output: int) -> None:
        try:
            # With a file in place of a pipe, a command that exits without reading it has not failed.
            with open(os.memfd_create("notification"), "w+b") as message:
                message.write(body + b"\n")
                message.seek(0)
                process = await asyncio.create_subprocess_exec(
                    *self._argv, stdin=message, stdout=output, start_new_session=True
                )
        except OSError as error:
            raise NotDelivered(error.strerror) from None
        try:
            async with asyncio.timeout(COMMAND_SECONDS):
                status = await process.wait()
        except TimeoutError:
            raise NotDelivered(f"still running after {COMMAND_SECONDS} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if status:
            raise NotDelivered(f"exit status {status}")
