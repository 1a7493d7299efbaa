"""Turns lines of the audit log into an OTLP request, under OpenTelemetry's semantic conventions."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, SEVERITY_NUMBER_WARN, LogRecord

from ebpf_egress import __version__
from ebpf_egress.audit.log import records

# Each key is the path to a field of a record.
_ATTRIBUTES: dict[tuple[str, ...], str] = {
    ("hash",): "log.record.uid",
    ("agent",): "gen_ai.agent.name",
    ("identity",): "user.id",
    ("destination", "host"): "server.address",
    ("destination", "port"): "server.port",
    ("destination", "ip"): "network.peer.address",
    ("protocol",): "network.transport",
    ("method",): "http.request.method",
    ("scheme",): "url.scheme",
    ("path",): "url.path",
    ("status",): "http.response.status_code",
    ("process", "pid"): "process.pid",
    ("process", "comm"): "process.executable.name",
    ("rule",): "security_rule.name",
    ("class",): "security_rule.category",
    ("error",): "error.type",
    ("debit", "bytes_out"): "ebpf_egress.bytes_out",
    **{(name,): f"ebpf_egress.{name}" for name in ("seq", "run_id", "decision", "reason", "state", "kind")},
}
_WARNINGS = ("alert", "events_lost", "log_repaired", "log_resumed", "daemon_recovered")


def export_request(lines: Sequence[bytes], node: str) -> bytes:
    """A record's body is its line as stored, so the chain and its signatures can be checked downstream."""
    request = ExportLogsServiceRequest()
    logs = request.resource_logs.add()
    for key, text in (("service.name", "ebpf-egress"), ("service.version", __version__), ("host.name", node)):
        _set(logs.resource.attributes.add(), key, text)
    scope = logs.scope_logs.add()
    scope.scope.name = "ebpf_egress.audit"
    now = time.time_ns()
    for line in lines:
        entry = scope.log_records.add(observed_time_unix_nano=now)
        entry.body.string_value = line.decode(errors="backslashreplace").rstrip("\n")
        with contextlib.suppress(*records.NOT_JSON, ValueError):  # A damaged line is sent with no attributes.
            _describe(entry, msgspec.json.decode(line, type=dict[str, object]))
    return bytes(request.SerializeToString())


def _describe(entry: LogRecord, record: dict[str, object]) -> None:
    entry.event_name = f"ebpf_egress.{record.get('event')}"
    warns = record.get("decision") == "deny" or "would_deny" in record or record.get("event") in _WARNINGS
    entry.severity_number = SEVERITY_NUMBER_WARN if warns else SEVERITY_NUMBER_INFO
    entry.severity_text = "WARN" if warns else "INFO"
    entry.time_unix_nano = round(records.seconds(str(record.get("ts"))) * 1000) * 1_000_000
    for key, value in _attributes(record):
        _set(entry.attributes.add(), key, value)


def _attributes(record: dict[str, object]) -> Iterator[tuple[str, str | int]]:
    for path, key in _ATTRIBUTES.items():
        value = record.get(path[0])
        if isinstance(value, dict) and len(path) > 1:
            value = value.get(path[1])
        if isinstance(value, str | int):
            yield key, value


def _set(attribute: KeyValue, key: str, value: str | int) -> None:
    attribute.key = key
    if isinstance(value, str):
        attribute.value.string_value = value
    else:
        attribute.value.int_value = value


def rejection(answer: bytes) -> str | None:
    """Say what a collector's answer reports as rejected, if anything."""
    try:
        partial = ExportLogsServiceResponse.FromString(answer).partial_success
    except DecodeError:
        return None
    count = partial.rejected_log_records
    return f"{count} records ({partial.error_message[:200]})" if count else None
