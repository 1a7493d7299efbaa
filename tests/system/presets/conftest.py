import pytest

from ebpf_egress.lab import Lab


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        lab.start_daemon()
        yield lab
        print(lab.daemon_log.read_text())
