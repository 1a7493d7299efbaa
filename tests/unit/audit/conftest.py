import pytest

from ebpf_egress.audit.log.writer import AuditLog


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "audit"


@pytest.fixture
def open_log(folder):
    """Open the log as a restarted daemon would, after closing the one before."""
    opened = []

    def reopen(retention=None, **options):
        while opened:
            opened.pop().close()
        opened.append(AuditLog(str(folder), "node-1", retention, **options))
        return opened[0]

    yield reopen
    while opened:
        opened.pop().close()
