from types import SimpleNamespace

import pytest

from tests.system.operator.helpers import CONTRACT


@pytest.fixture
def far(world):
    """Start the origins that the contract allows, and two that it does not."""
    return SimpleNamespace(
        db=world.tcp("db.test", 5432),
        stats=world.udp("stats.test", 8125),
        mirror=world.tls("mirror.test"),
        api=world.https("api.test"),
        extra=world.tls("extra.test"),
        banned=world.tls("banned.test"),
    )


@pytest.fixture
def contract(lab, far):
    """Write the contract, and give the flags that name it."""
    return "-c", lab.write("contract.yaml", CONTRACT)


@pytest.fixture
def webhook(lab):
    """Start an origin that the node notifies. A test must ask for this before its daemon starts."""
    origin = lab.world.https("pager.test")
    lab.configure(notify=[{"webhook": "https://pager.test/hook"}])
    return origin
