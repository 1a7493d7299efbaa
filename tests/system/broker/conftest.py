import pytest

from tests.system.broker.helpers import Agent, new_name


@pytest.fixture(scope="module")
def site():
    """One lab and daemon for a file's tests. Each test has its own run and its own origins."""
    from ebpf_egress.lab import Lab

    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()


@pytest.fixture
def start(site):
    """Starts a run with these rules."""
    agents = []

    def start(*rules, lab=site, **options):
        agents.append(Agent(lab, rules, **options))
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
