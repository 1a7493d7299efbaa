import functools

import pytest

from tests.support.contracts import contract_flags
from tests.support.internals import forbid_restarts
from tests.support.sandboxes import KINDS


@pytest.fixture(params=KINDS)
def sandbox(request, node):
    """Give a function that starts a sandbox, of each kind in turn: `sandbox("--allow", "api.test")`."""
    forbid_restarts(node)
    # `isolate` keeps the command of `run` alive past the run's end, to show what it can still do.
    flags = ("--on-terminal", "isolate") if request.param == "run" else ()
    return functools.partial(KINDS[request.param], node, *flags)


@pytest.fixture
def contract(lab):
    """Give a function that writes a contract from its rules and other keys, and returns the flags for it."""
    return functools.partial(contract_flags, lab)
