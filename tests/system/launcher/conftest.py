import pytest

from ebpf_egress.lab import Lab


@pytest.fixture(scope="session")
def shared():
    """One node, with its daemon up, serves all the tests that leave the node as they found it."""
    with Lab() as lab:
        lab.start_daemon()
        yield lab
