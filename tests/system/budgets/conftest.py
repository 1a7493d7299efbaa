import pytest

from ebpf_egress.lab import Lab


@pytest.fixture(scope="module")
def site():
    """Give one lab and daemon to a file's tests. Each test must use its own runs, tasks and host names."""
    with Lab(broker_workers=1) as lab:
        lab.start_daemon()
        yield lab
        assert "Traceback" not in lab.daemon_log.read_text(), lab.daemon_log.read_text()
