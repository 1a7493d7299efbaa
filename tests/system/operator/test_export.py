"""The log reaches an OTLP collector whatever fails, and real Prometheus fires the rules that we ship."""

import contextlib
import gzip
import json
import re
import resource
import threading

import yaml
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from ebpf_egress.lab import Reply, wait_for
from tests.support.paths import REPOSITORY
from tests.support.sandboxes import InCgroup, Launched

METRICS, PROMETHEUS = "127.0.0.1:9464", "127.0.0.1:9090"


class Collector:
    """It stalls until `open` is set, and then refuses every third request and any large one."""

    def __init__(self, world):
        self.open, self.records, self.resource = threading.Event(), [], {}
        self.origin = world.https("collector.test", app=self._answer)

    def _answer(self, request):
        self.open.wait(60)
        message = ExportLogsServiceRequest.FromString(gzip.decompress(request.body))
        [logs] = message.resource_logs
        if len(self.origin.requests) % 3 == 1:
            return Reply(status=503)
        if len(logs.scope_logs[0].log_records) > 6:
            return Reply(status=413)
        self.resource = attributes(logs.resource)
        self.records += logs.scope_logs[0].log_records
        return Reply(b"")

    def lines(self):
        return list(dict.fromkeys(record.body.string_value for record in self.records))


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


def fetch(lab, url):
    return lab.run("curl", "-s", url).stdout


def test_a_stalled_collector_delays_nothing_and_then_gets_all_in_order(lab, world):
    def lag():
        return float(
            re.search(r"\nebpf_egress_export_lag_records (\S+)", fetch(lab, f"http://{METRICS}/metrics"))[1]
        )

    collector = Collector(world)
    headers = lab.write("otlp-headers", "\ufeffAuthorization: Bearer t0ken\r\n", 0o600)
    lab.configure(
        metrics=METRICS,
        node_name="node-1",
        export=[{"otlp": "https://collector.test", "headers_file": headers}],
    )
    lab.start_daemon()
    world.http("api.test")
    agent = InCgroup(lab, "--allow", "http://api.test")
    wait_for(lambda: collector.origin.requests, "the first request to stall")
    for number in range(8):
        assert agent.request("GET", f"http://api.test/{number}") == 200
    wait_for(lambda: lag() >= 9, "the lag to show")
    assert collector.records == []

    collector.open.set()
    wait_for(lambda: lag() == 0, "the collector to catch up", 60)
    lab.kill_daemon()
    lab.start_daemon()
    lab.egress("finish", agent.id, check=True)
    lab.wait_event(event="reconciled")
    logged = lab.events()
    wait_for(lambda: len(collector.lines()) >= len(logged), "the rest", 60)

    assert [json.loads(line) for line in collector.lines()][: len(logged)] == logged
    assert sum(record.event_name == "ebpf_egress.run_started" for record in collector.records) == 1
    request = collector.origin.requests[-1]
    assert (request.path, request.headers["Authorization"]) == ("/v1/logs", "Bearer t0ken")
    assert {"service.name": "ebpf-egress", "host.name": "node-1"}.items() <= collector.resource.items()
    last = next(
        found for record in collector.records if (found := attributes(record)).get("url.path") == "/7"
    )
    assert {
        "server.address": "api.test",
        "server.port": 80,
        "http.request.method": "GET",
        "http.response.status_code": 200,
        "gen_ai.agent.name": "ad-hoc",
    }.items() <= last.items()


def test_a_daemon_does_not_start_with_a_bad_headers_file(lab):
    lab.configure(
        export=[{"otlp": "https://collector.test", "headers_file": lab.write("headers", "Bearer t0ken")}]
    )
    done = lab.egress("daemon")
    assert (done.returncode > 0, "headers:1:" in done.stderr, "t0ken" in done.stderr) == (True, True, False)


def test_prometheus_fires_the_shipped_rules(lab, world, contract):
    def query(path):
        return json.loads(fetch(lab, f"http://{PROMETHEUS}/api/v1/{path}") or "{}").get("data", {})

    def expect(*names):
        def states():
            return {
                alert["labels"]["alertname"]: alert["state"] for alert in query("alerts").get("alerts", ())
            }

        # A rule that has a `for` stays pending for minutes.
        wanted = {name: "pending" if "for" in rules[name] else "firing" for name in names}
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: wanted.items() <= states().items(), "the alerts", 60)
        assert {name: states().get(name) for name in names} == wanted

    shipped = REPOSITORY / "configs/prometheus/alerts.yaml"
    rules = {rule["alert"]: rule for rule in yaml.safe_load(shipped.read_text())["groups"][0]["rules"]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(shipped)],
        "scrape_configs": [{"job_name": "ebpf-egress", "static_configs": [{"targets": [METRICS]}]}],
    }
    world.https("collector.test", app=lambda _: Reply(status=503))
    lab.configure(metrics=METRICS, export=[{"otlp": "https://collector.test"}])
    lab.start_daemon()
    flags = (
        f"--config.file={lab.write('prometheus.yaml', json.dumps(config))}",
        f"--web.listen-address={PROMETHEUS}",
    )
    lab.serve("prometheus", *flags, f"--storage.tsdb.path={lab.scratch}/tsdb", port=9090)
    wait_for(
        lambda: "ebpf_egress_healthy" in fetch(lab, f"http://{PROMETHEUS}/api/v1/label/__name__/values"),
        "a scrape",
        60,
    )

    agent = Launched(lab, *contract, "--observe", "--max-bytes", 5000)
    agent.each("resolve", [("banned.test", 4)] * 250)
    agent.begin("echo", "extra.test", 443, "x" * 20_000, "tls")
    assert agent.exit() == 123
    expect(
        "EgressBudgetExhausted",
        "EgressRunDoesNotReconcile",
        "EgressAgentDrifts",
        "EgressStillObserving",
        "EgressExportLags",
        "EgressNodeNeedsAttention",
    )

    resource.prlimit(lab.daemon_pid(), resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    lab.egress("reconcile", agent.id)
    expect("EgressLogUnwritable", "EgressNodeUnhealthy")

    lab.kill_daemon()
    expect("EgressDaemonDown")
    [path] = lab.state_dir.glob("audit/*.jsonl")
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    lab.start_daemon()
    expect("EgressLogShrank")
    assert {rule["health"] for rule in query("rules")["groups"][0]["rules"]} == {"ok"}
