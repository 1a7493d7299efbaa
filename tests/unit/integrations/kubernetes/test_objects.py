import pytest

from ebpf_egress.integrations.kubernetes import objects
from ebpf_egress.model.control import RemoteAuthorization
from ebpf_egress.model.events import RunEnded

RUN = {"metadata": {"namespace": "team", "name": "r"}, "spec": {}}
FIGURES = {
    "state": "budget_exhausted",
    "reason": "bytes_out",
    "agent": "a",
    "denials": 2,
    "budget": {
        "bytes_out": {"used": 1024, "limit": 2048},
        "destinations": {"used": 1, "limit": None},
        "names": {"used": 1, "limit": 4096},
        "window": {"used": 1.6, "limit": 60},
    },
}


@pytest.mark.parametrize(
    "run",
    [FIGURES | {"identity": None}, RunEnded(**FIGURES, destinations=[], denied=[], exit_status=None)],
    ids=["status", "event"],
)
def test_a_status_and_an_event_give_the_same_object(run):
    status = objects.status_of(objects.progress_of(run), 0)
    assert status == FIGURES | {
        "identity": None,
        "updatedAt": "1970-01-01T00:00:00Z",
        "budget": {
            "bytesOut": {"used": 1024, "limit": 2048, "display": "1 KiB/2 KiB"},
            "destinations": {"used": 1, "limit": None, "display": "1/unlimited"},
            "names": {"used": 1, "limit": 4096, "display": "1/4096"},
            "window": {"used": 2, "limit": 60, "display": "1.6s/1m"},
        },
    }
    assert objects.ending(RUN, status) == (
        "EgressBudgetExhausted",
        "Run r is budget_exhausted (bytes_out): bytes out 1 KiB/2 KiB, destinations 1/unlimited, denials 2. "
        f"To go on: {objects.reauthorize_command('team', 'r')}",
    )


def test_a_reauthorization_is_read_as_flags():
    assert objects.authorization(RUN) is None
    given = {"by": "b", "ticket": "t", "maxBytes": "1MiB", "maxDestinations": 3, "window": "1h"}
    assert objects.authorization(RUN | {"spec": {"reauthorize": given}}) == RemoteAuthorization(
        "b", "t", "r", {"max_bytes": "1MiB", "max_destinations": 3, "window": "1h"}
    )
