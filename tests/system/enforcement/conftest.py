import functools

import pytest
import yaml

from tests.system.enforcement.sandboxes import KINDS


@pytest.fixture(params=KINDS)
def sandbox(request, node):
    """Starts a sandbox of each kind in turn, given policy flags: `sandbox("--allow", "api.test")`."""
    return functools.partial(KINDS[request.param], node)


@pytest.fixture
def contract(lab):
    """Writes a contract from its rules and other keys, and gives the flags that name it."""

    def write(*rules, **keys):
        document = {"version": 1, "agent": "tester", "rules": list(rules), **keys}
        return "-c", lab.write("contract.yaml", yaml.safe_dump(document))

    return write
