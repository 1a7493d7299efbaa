"""Each real client does the same work unenforced and enforced, and the client and its server see the same.

`make test-clients` sets ALL_CLIENTS, which takes every client over the lossy link and through Squid too.
"""

import os

import pytest

from ebpf_egress.lab import Lab, wait_for
from ebpf_egress.lab.impairment import impaired
from tests.support.squid import behind_squid
from tests.system.clients.comparison import Comparison
from tests.system.clients.work import WORK

pytestmark = pytest.mark.timeout(700)


def some_of(*clients):
    return WORK if os.environ.get("ALL_CLIENTS") else clients


def cases(clients):
    paths = {client: ("tcp",) if WORK[client].tcp_port else ("tunnel", "inspected") for client in clients}
    table = [(c, sandbox, path) for c in clients for sandbox in ("run", "interface") for path in paths[c]]
    return pytest.mark.parametrize(("client", "sandbox", "path"), table)


def rule_for(work, path):
    if path == "tcp":
        return {"destination": f"tcp://{work.host}:{work.tcp_port}"}
    return {"destination": work.host} | (work.inspected if path == "inspected" else {})


def compare(site, client, sandbox, path):
    work = WORK[client]
    control = site.unenforced(work)
    assert (control.status, control.printed) == (0, work.prints.split())
    run_id, outcome = site.enforced(work, sandbox, rule_for(work, path))
    ending = site.lab.wait_event(run_id=run_id, event="run_ended")
    # Chromium also looks up hosts of its own, which are denied.
    decisions = site.lab.events(run_id=run_id, event="decision", host=work.host)
    assert [event for event in decisions if event["decision"] != "allow"] == []
    assert (outcome.status, outcome.printed) == (control.status, control.printed)
    assert outcome.requests == control.requests
    assert ending["state"] == "completed"
    assert decisions and any(event["layer"] == "http" for event in decisions) == (path == "inspected")


@pytest.fixture(scope="module")
def direct():
    with Lab() as lab:
        yield Comparison(lab, control=lab)
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@cases(WORK)
def test_on_a_perfect_link(direct, client, sandbox, path):
    compare(direct, client, sandbox, path)


@cases(some_of("anthropic-node", "grpc", "uv"))
def test_at_100_ms_and_1_percent_loss(direct, client, sandbox, path):
    direct.unenforced(WORK[client])  # The control's result is the one on a perfect link.
    with impaired(direct.lab, rtt=0.1, loss=0.01):
        compare(direct, client, sandbox, path)


@pytest.fixture(scope="module")
def proxied():
    """Only Squid is routable from the node, so the unenforced clients run beside the servers."""
    with Lab() as lab:
        squid = behind_squid(lab)
        yield Comparison(lab, control=lab.world), squid
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@cases(some_of("boto3", "claude", "curl", "git-lfs", "git-ssh", "grpc", "headless-shell", "psql", "uv"))
def test_through_squid_with_no_outside_dns(proxied, client, sandbox, path):
    (site, squid), work = proxied, WORK[client]
    before = len(squid.accesses)
    compare(site, client, sandbox, path)
    tunnel = ("CONNECT", f"{work.host}:{work.tcp_port or 443}", 200)
    wait_for(lambda: tunnel in [access[:3] for access in squid.accesses[before:]], f"Squid to log {tunnel}")
    assert {access.target.partition(":")[0] for access in squid.accesses} <= {w.host for w in WORK.values()}
