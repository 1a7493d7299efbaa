"""These fixtures serve every test that needs the kernel. `ebpf_egress.lab` describes what a lab offers."""

import contextlib
import signal

import pytest


@pytest.fixture(scope="session", autouse=True)
def _hangup_is_not_inherited():
    """Under `nohup` every command would ignore SIGHUP. A handler is not inherited, and shields us as well."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def make_lab():
    """Give a function that makes labs with other options: `make_lab(ipv6=False, broker_workers=2)`."""
    from ebpf_egress.lab import Lab

    with contextlib.ExitStack() as labs:

        def make(**options):
            lab = labs.enter_context(Lab(**options))
            labs.callback(_show_daemon_log, lab)
            return lab

        yield make


@pytest.fixture
def lab(make_lab):
    """Give a new lab with no daemon. `run` starts one on demand."""
    return make_lab()


@pytest.fixture
def node(lab):
    """Give the same lab, with its daemon up."""
    lab.start_daemon()
    return lab


@pytest.fixture
def world(lab):
    return lab.world


def _show_daemon_log(lab):
    """Print the daemon's output, which pytest shows beside a failure."""
    for log in (lab.daemon_log, lab.state_dir / "daemon.log"):
        if log.exists():
            print(log.read_text(errors="replace"), end="")
