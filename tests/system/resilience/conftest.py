from types import SimpleNamespace

import pytest


@pytest.fixture
def origins(world):
    """Start a host for each of the three paths, and one that no policy lists."""
    return SimpleNamespace(
        db=world.tcp("db.test", 7),
        tunnel=world.tls("tunnel.test"),
        api=world.http("api.test"),
        portal=world.tcp("portal.test", 7),
    )
