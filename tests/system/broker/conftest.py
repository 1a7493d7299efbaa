import pytest

from ebpf_egress.lab import Lab
from tests.system.broker.helpers import Client, new_name


@pytest.fixture(scope="module")
def site():
    """Give one lab and daemon to a file's tests. Each test must use its own run and its own host names."""
    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@pytest.fixture
def start(site):
    """Give a function that starts a run with these rules, and returns its `Client`."""
    agents = []

    def start(*rules, lab=site, **options):
        agents.append(Client(lab, rules, **options))
        return agents[-1]

    yield start
    print(site.daemon_log.read_text())
    for agent in agents:
        agent.close()


@pytest.fixture
def host():
    return new_name()


@pytest.fixture
def origin(site, host):
    return site.world.https(host)
