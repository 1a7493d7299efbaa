"""Serves Prometheus metrics and `/healthz`. No label holds a host, a path or a run's id."""

import asyncio
import contextlib
import errno
import functools
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, get_args

import msgspec

from ebpf_egress.errors import EgressError
from ebpf_egress.model.dimensions import BYTES_OUT
from ebpf_egress.model.events import (
    Alert,
    Authorization,
    DecisionEvent,
    Event,
    Narrowed,
    RunEnded,
    RunStarted,
)
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.status import NodeHealth, State
from ebpf_egress.node.health.reserve import KEPT_FOR_CONTROL, DescriptorReserve, ReserveServer

if TYPE_CHECKING:
    from prometheus_client import Metric

Health = Callable[[], Awaitable[NodeHealth]]

MAX_AGENTS = 64
MAX_CONNECTIONS = 16
_REQUEST_BYTES = 8192
_REQUEST_SECONDS = 5
_END_STATES = tuple(state for state in get_args(State) if state != "active")
_ALERT_KINDS = (
    "budget",
    "reconcile",
    "denial-rate",
    "new-denied-destinations",
    "denial-cluster",
    "denied-class",
    "log-size",
    "health",
    "sandbox-not-enforced",
    "record-damaged",
    "pod-not-enforced",
    "bad-contract",
)
_LEVELS = {"ok": 0, "warn": 1, "fail": 2}
_COUNTERS = {
    "decisions": ("Logged decisions.", ("agent", "decision", "layer", "reason")),
    "runs_started": ("Runs started.", ("mode",)),
    "runs_ended": ("Runs ended.", ("state",)),
    "bytes_out": ("Bytes debited to runs that have ended.", ("agent",)),
    "denials": ("Denials of runs that have ended, repeats included.", ("agent",)),
    "authorisations": ("Changes to a run's reach or budget.", ("event",)),
    "alerts": ("Alerts raised.", ("kind",)),
}


class Metrics:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[tuple[str, ...]]] = {name: Counter() for name in _COUNTERS}
        self._agents: set[str] = set()
        self._connections = 0
        # `increase()` misses the step that creates a series, so those that alerts rest on start at zero.
        for name, values in (
            ("runs_started", ("enforce", "observe")),
            ("runs_ended", _END_STATES),
            ("authorisations", ("narrowed", "widened", "reauthorized")),
            ("alerts", _ALERT_KINDS),
        ):
            self._counts[name].update({(value,): 0 for value in values})

    def observe(self, event: Event) -> None:
        counts = self._counts
        match event:
            case DecisionEvent():
                decision = "would_deny" if event.would_deny else event.decision
                counts["decisions"][self._agent_label(event.agent), decision, event.layer, event.reason] += 1
            case RunStarted():
                counts["runs_started"][("observe" if event.observe else "enforce",)] += 1
            case RunEnded():
                agent = self._agent_label(event.agent)
                counts["runs_ended"][(event.state,)] += 1
                if not event.within:  # A child's bytes are among its parent's.
                    counts["bytes_out"][(agent,)] += int(event.budget[BYTES_OUT.name]["used"])
                counts["denials"][(agent,)] += event.denials
            case Narrowed() | Authorization():
                counts["authorisations"][(event.name,)] += 1
            case Alert():
                counts["alerts"][(event.kind,)] += 1

    def decisions_for(self, reason: Reason) -> int:
        """Count the logged decisions that had this reason. Any thread may call this."""
        return sum(n for labels, n in dict(self._counts["decisions"]).items() if labels[-1] == reason.slug)

    def _agent_label(self, agent: str) -> str:
        if len(self._agents) < MAX_AGENTS:
            self._agents.add(agent)
        return agent if agent in self._agents else "(other)"

    def exposition(self, node: NodeHealth) -> bytes:
        from prometheus_client import CollectorRegistry, generate_latest
        from prometheus_client.registry import Collector

        families = [*self._counters(), *_node_metrics(node)]

        class MetricsSnapshot(Collector):
            def collect(self) -> "list[Metric]":
                return families

        registry = CollectorRegistry()
        registry.register(MetricsSnapshot())
        return generate_latest(registry)

    def _counters(self) -> "Iterator[Metric]":
        from prometheus_client.core import CounterMetricFamily

        for name, (text, labels) in _COUNTERS.items():
            family = CounterMetricFamily(f"ebpf_egress_{name}", text, labels=labels)
            for values, count in self._counts[name].items():
                family.add_metric(values, count)
            yield family

    async def serve(self, address: str, health: Health, reserve: DescriptorReserve) -> None:
        """Answer on `host:port` until cancelled."""
        answer = functools.partial(self._answer, health, reserve)
        with contextlib.ExitStack() as servers:
            try:
                for listener in await _listeners(address):
                    servers.callback(
                        ReserveServer(listener, answer, reserve, KEPT_FOR_CONTROL, _REQUEST_BYTES).close
                    )
            except (OSError, ValueError, OverflowError) as error:
                raise EgressError(f"metrics: cannot listen on {address}: {error}") from error
            await asyncio.Future()

    async def _answer(
        self,
        health: Health,
        reserve: DescriptorReserve,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        _reserved: bool,
    ) -> None:
        self._connections += 1
        try:
            if self._connections <= MAX_CONNECTIONS:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    request = await reader.readuntil(b"\r\n\r\n")
                    node = await health()
                    with reserve.lent():  # The first answer imports its libraries.
                        writer.write(self._response(request, node))
                    writer.close()
                    await writer.wait_closed()
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            pass
        finally:
            self._connections -= 1
            writer.transport.abort()

    def _response(self, request: bytes, node: NodeHealth) -> bytes:
        method, path = _method_and_path(request)
        status, media, body = "404 Not Found", "text/plain", b"try /metrics or /healthz\n"
        if method not in (b"GET", b"HEAD"):
            status = "400 Bad Request"
        elif path == b"/metrics":
            status, media = "200 OK", "text/plain; version=0.0.4; charset=utf-8"
            body = self.exposition(node)
        elif path == b"/healthz":
            status = "200 OK" if node["healthy"] else "503 Service Unavailable"
            media, body = "application/json", msgspec.json.encode(node) + b"\n"
        head = f"HTTP/1.1 {status}\r\nContent-Type: {media}\r\nContent-Length: {len(body)}\r\n"
        return f"{head}Connection: close\r\n\r\n".encode() + (b"" if method == b"HEAD" else body)


async def _listeners(address: str) -> list[socket.socket]:
    """Listen on each address of the host, or with no host on all, in each family that the kernel has."""
    host, _, port = address.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(
        host.strip("[]") or None, int(port), type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    listeners = []
    for family, _, _, _, place in dict.fromkeys(found):
        try:
            listeners.append(socket.create_server(place, family=family))
        except OSError as error:
            if error.errno != errno.EAFNOSUPPORT or len(found) == 1:
                raise
    return listeners


def _method_and_path(request: bytes) -> tuple[bytes, bytes]:
    import httptools

    class RequestTarget(bytearray):
        on_url = bytearray.extend

    target = RequestTarget()
    parser = httptools.HttpRequestParser(target)
    try:
        parser.feed_data(request)
        return parser.get_method(), httptools.parse_url(bytes(target)).path
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return b"", b""


def _node_metrics(node: NodeHealth) -> "Iterator[Metric]":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    log = node["log"]
    assert log is not None  # Only a daemon that is down has none.
    for name, text, value in (
        ("healthy", "0 while any health check fails.", node["healthy"]),
        ("runs_active", "Runs that are active.", node["runs"].get("active", 0)),
        ("outbox_pending", "Notifications that a target has yet to take.", node["outbox_pending"]),
        ("log_writable", "0 while the audit log cannot be written.", log["writable"]),
        ("log_head_seq", "The number of the audit log's last record.", log["seq"]),
        ("export_lag_records", "Records that the slowest collector has yet to take.", log.get("export_lag")),
        # As a label, each new head would be a new series. A float holds 48 bits exactly.
        ("log_head_hash", "The first 12 hex digits of that record's hash.", int(log["hash"][:12], 16)),
    ):
        yield GaugeMetricFamily(f"ebpf_egress_{name}", text, value or 0)
    checks = GaugeMetricFamily("ebpf_egress_health_check", "0 is ok, 1 warn and 2 fail.", labels=["check"])
    for check in node["checks"]:
        checks.add_metric([check["name"]], _LEVELS[check["level"]])
    yield checks
    yield CounterMetricFamily("ebpf_egress_events_lost", "Kernel events lost.", node["events_lost"] or 0)
