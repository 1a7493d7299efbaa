"""Copies the audit log to an OTLP/HTTP collector: in order, at least once, and from a stored cursor."""

import base64
import contextlib
import gzip
import hashlib
import os
import time
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

import msgspec

from ebpf_egress.audit.log import records, segments
from ebpf_egress.audit.log.segments import Position
from ebpf_egress.config.header_files import read_headers
from ebpf_egress.config.settings import ExportSetting, Settings
from ebpf_egress.errors import EgressError, InvalidInput

REQUEST_SECONDS = 30
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.5, 30
_REQUEST_BYTES = 1 << 20  # Lines of this size in all are sent in two requests, as collectors limit a body.
_ANSWER_BYTES = 64 << 10
_PATH = "/v1/logs"


class _ExportCursor(msgspec.Struct):
    """The collector has taken the record with this hash, which ends at this place."""

    segment: int
    offset: int
    seq: int
    hash: str


class _TooLarge(EgressError):
    pass


class OtlpSink:
    def __init__(self, collector: ExportSetting, settings: Settings) -> None:
        self.delivered = 0
        """The collector has taken the records up to this one."""
        self._failure: str | None = None
        self._rejection: str | None = None
        self._collector, self._settings = collector, settings
        self._url = url = urlsplit(collector.otlp)
        self._label = f"the collector {url.netloc.rpartition('@')[2]}"
        path = url.path.rstrip("/").removesuffix(_PATH) + _PATH
        self._target = f"{path}?{url.query}" if url.query else path
        name = hashlib.sha256(f"{self._label}{self._target}".encode()).hexdigest()[:16]
        self._cursor_file = os.path.join(settings.state_dir, f"export-{name}.json")
        self._headers()  # A daemon must not start with a headers file that cannot be used.

    @property
    def problem(self) -> str | None:
        return self._failure or self._rejection

    def start(self, opened_at: Position) -> Position:
        """A cursor that the log does not bear out, as after a restore, sends the whole log again."""
        folder = self._settings.audit_dir
        with contextlib.suppress(OSError, *records.NOT_JSON), open(self._cursor_file, "rb") as file:
            cursor = msgspec.json.decode(file.read(), type=_ExportCursor)
            ending = f'{cursor.hash}"}}\n'.encode()
            with open(segments.path(folder, cursor.segment), "rb") as log:
                if os.pread(log.fileno(), len(ending), cursor.offset - len(ending)) == ending:
                    self.delivered = cursor.seq
                    return Position(cursor.segment, cursor.offset)
        self.delivered = min(segments.listed(folder), default=1) - 1
        return segments.START

    def write(self, lines: Sequence[bytes], cursor: Position) -> None:
        self._deliver(lines)
        if last := records.parse_header(lines[-1]):
            self.delivered = last.seq
            with contextlib.suppress(OSError):  # The next daemon then sends these again.
                with open(self._cursor_file + ".new", "wb") as file:
                    file.write(msgspec.json.encode(_ExportCursor(*cursor, last.seq, last.hash)))
                os.replace(self._cursor_file + ".new", self._cursor_file)

    def _deliver(self, lines: Sequence[bytes]) -> None:
        """Try until the collector takes them. OTLP would drop them on most errors, but they are evidence."""
        wait: float = FIRST_RETRY_SECONDS
        too_large = sum(map(len, lines)) > _REQUEST_BYTES
        while len(lines) == 1 or not too_large:
            try:
                self._post(lines)
            except EgressError as error:
                too_large = isinstance(error, _TooLarge)
                if len(lines) == 1 or not too_large:
                    self._failure = (
                        f"{self._label} has not taken the log after record {self.delivered}: {error}"
                    )
                    time.sleep(wait)
                    wait = min(2 * wait, LAST_RETRY_SECONDS)
            else:
                self._failure = None
                return
        self._deliver(lines[: len(lines) // 2])
        self._deliver(lines[len(lines) // 2 :])

    def _post(self, lines: Sequence[bytes]) -> None:
        settings = self._settings
        try:
            from http.client import HTTPException

            from ebpf_egress.audit.sinks.otlp_records import export_request, rejection
            from ebpf_egress.proxy.http_client import http_connection
        except (OSError, ImportError) as error:  # The daemon may have no descriptor to spare.
            raise EgressError(str(error)) from None
        body = gzip.compress(export_request(lines, settings.node_name), 1)
        try:
            connection = http_connection(
                self._collector.otlp, settings.proxy, settings.upstream_ca, REQUEST_SECONDS
            )
            with contextlib.closing(connection):
                connection.request("POST", self._target, body, self._headers())
                response = connection.getresponse()
                answer = response.read(_ANSWER_BYTES)
        except (OSError, HTTPException, ValueError) as error:
            raise EgressError(getattr(error, "strerror", None) or type(error).__name__) from None
        if not 200 <= response.status < 300:
            raise (_TooLarge if response.status == 413 else EgressError)(f"HTTP {response.status}")
        # The collector does not say which ones it rejected, and OTLP forbids sending them again.
        if rejected := rejection(answer):
            self._rejection = f"{self._label} rejected {rejected}, after record {self.delivered}"

    def _headers(self) -> dict[str, str]:
        """The file is read for each request, so a token can be replaced without a restart."""
        headers = {
            "Content-Type": "application/x-protobuf",
            "Content-Encoding": "gzip",
            "User-Agent": "ebpf-egress",
        }
        if self._url.username is not None:
            pair = f"{unquote(self._url.username)}:{unquote(self._url.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        try:
            return headers | (read_headers(path) if (path := self._collector.headers_file) else {})
        except ValueError as error:
            raise InvalidInput(str(error)) from None
