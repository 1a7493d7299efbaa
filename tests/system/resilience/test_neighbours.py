"""One run cannot hurt another. How little it slows another is for benchmarks/isolation.py."""

import os
import time

from benchmarks import neighbours
from tests.support.agent import PYTHON, install
from tests.support.contracts import allow
from tests.support.internals import DENIAL_QUOTA, broker_limits
from tests.support.processes import stalled
from tests.support.sandboxes import InCgroup
from tests.system.resilience.helpers import build_release

ROOMY = ("--max-bytes", "100GiB")


def serve(world):
    world.dns.set(f"*.{neighbours.ZONE}", world.new_address())
    return [world.http(host) for host in neighbours.PATHS.values()]


def flood(lab, noisy, kind):
    process = lab.popen(PYTHON, install(lab, neighbours), kind, 120, user="nobody", cgroup=noisy.cgroup)
    assert process.stdout.readline() == "flooding\n", process.stderr.read()
    return process


def test_every_request_of_a_quiet_run_succeeds_beside_each_flood(make_lab):
    lab = make_lab(broker_workers=1)
    serve(lab.world)
    daemon = lab.start_daemon()
    quiet = InCgroup(lab, *neighbours.POLICY, id="quiet")
    for kind in neighbours.FLOODS:
        noisy = InCgroup(lab, *neighbours.POLICY, *ROOMY, id=kind)
        started = time.monotonic()
        flooder = flood(lab, noisy, kind)
        assert quiet.each("get", [(host, "/small") for host in neighbours.PATHS.values()] * 5) == {"200": 10}
        assert quiet.attempt("resolve", f"{kind}.{neighbours.ZONE}") != "SERVFAIL"
        assert quiet.attempt("resolve", f"{kind}.portal.test") == "unresolved"
        lab.wait_event(run_id="quiet", host=f"{kind}.portal.test")
        pids = (daemon.pid, *lab.status()["node"]["broker_pids"])
        assert all(len(os.listdir(f"/proc/{pid}/fd")) < neighbours.SLOW_REQUESTS for pid in pids), kind
        assert flooder.poll() is None
        flooder.communicate()
        lab.egress("revoke", noisy.id, check=True)
        a_second = broker_limits.DENIALS_PER_SECOND + broker_limits.FOLDED_DENIALS
        most = DENIAL_QUOTA + a_second * (time.monotonic() - started + 1)
        assert len(lab.events(run_id=noisy.id, decision="deny")) <= most, kind
    assert lab.events(run_id="quiet", event="events_lost") == []
    assert lab.daemon_log.read_text() == ""


def test_a_flood_while_the_daemon_is_busy_costs_a_neighbour_no_connection(node, world):
    _, api = serve(world)
    quiet, noisy = (InCgroup(node, *neighbours.POLICY, id=name) for name in ("quiet", "noisy"))
    assert quiet.get(neighbours.BROKERED, "/small") == 200
    with stalled(node):
        waiting = quiet.connect(api.address, 80)
        assert quiet.send(waiting, neighbours.request(neighbours.BROKERED)) == "ok"
        assert noisy.flood_dns(world.dns.address, 150_000) == "ok"
    assert quiet.receive(waiting, 12) == b"HTTP/1.1 200"


def test_a_full_map_denies_with_a_named_reason_until_there_is_room(lab, world):
    small = (r"(MAP\(grants, .*), 1 << \d+,", r"\1, 8,")
    lab.configure(programs=build_release(lab, "small", *small))
    origins = [world.tcp(f"n{n}.example.test", 7) for n in range(10)]
    lab.start_daemon()
    first, second = (InCgroup(lab, *allow("tcp://*.example.test:7"), id=name) for name in ("first", "second"))
    results = first.each("resolve", [(f"n{n}.example.test", 4) for n in range(10)])
    assert results.keys() == {"ok", "SERVFAIL"}
    assert lab.wait_event(run_id="first", decision="deny")["reason"] == "table-full"
    assert first.echo(origins[0].address, 7) == "ok"
    assert first.attempt("echo", origins[9].address, 7) == "EPERM"
    assert second.attempt("resolve", "n9.example.test", 4) == "SERVFAIL"
    for command in ("finish", "detach"):
        lab.egress(command, first.id, check=True)
    assert second.echo("n9.example.test", 7) == "ok"
