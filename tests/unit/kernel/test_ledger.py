"""A ledger's struct is built from limits, and read back as a plain value."""

import pytest

from ebpf_egress.kernel import ledger, structs
from ebpf_egress.kernel.ledger import ExhaustingDebit
from ebpf_egress.kernel.structs import CRunState, CTallyKind
from ebpf_egress.kernel.tallies import TallyKey
from ebpf_egress.model.dimensions import DIMENSIONS
from ebpf_egress.model.reasons import Reason

UNLIMITED = dict.fromkeys(DIMENSIONS)


def limits_of(held):
    return held.bytes_limit, held.destinations_limit, held.names_limit, held.deadline


def test_every_dimension_has_a_place_in_the_ledger():
    assert ledger.DIMENSION_FIELDS.keys() == DIMENSIONS.keys()


def test_each_limit_goes_to_its_own_field():
    held = ledger.new_entry({"bytes_out": 1, "destinations": 0, "names": 3, "window": 4})
    assert limits_of(held) == (1, 0, 3, 4)


@pytest.mark.parametrize("limit", [None, 2**64 + 5])
def test_no_limit_or_one_too_large_for_its_field_does_not_wrap_round(limit):
    held = ledger.new_entry(dict.fromkeys(DIMENSIONS, limit))
    assert limits_of(held) == (2**64 - 1, 2**32 - 1, 2**32 - 1, 2**64 - 1)


@pytest.mark.parametrize("limits", [{"bytes_out": 1}, UNLIMITED | {"no_such_dimension": 1}])
def test_a_missing_or_unknown_dimension_is_refused(limits):
    with pytest.raises(ValueError, match="a ledger has limits for"):
        ledger.new_entry(limits)


def test_an_active_run_has_its_use_by_dimension_and_no_end():
    held = ledger.new_entry(UNLIMITED)
    held.bytes_used, held.destinations_used, held.names_used, held.denials, held.events_lost = 1, 2, 3, 4, 5
    entry = ledger.read_entry(held)
    assert entry.used == {"bytes_out": 1, "destinations": 2, "names": 3}
    assert (entry.state, entry.reason, entry.denials, entry.events_lost) == ("active", Reason.ALLOWED, 4, 5)
    assert (entry.deadline, entry.ended_at, entry.refused) == (None, None, None)
    assert not entry.is_due(2**64)


def test_a_run_is_due_from_its_deadline_on():
    entry = ledger.read_entry(ledger.new_entry(UNLIMITED | {"window": 100}))
    assert [entry.is_due(now) for now in (99, 100, 101)] == [False, True, True]


@pytest.mark.parametrize(
    ("number", "state"),
    [(CRunState.COMPLETED, "completed"), (CRunState.EXPIRED, "expired"), (CRunState.REVOKED, "revoked")],
)
def test_an_ended_run_has_its_state_and_time(number, state):
    entry = ledger.read_entry(structs.CLedger(state=number, ended_at=7))
    assert (entry.state, entry.ended_at, entry.refused) == (state, 7, None)


@pytest.mark.parametrize(
    ("number", "kind", "destinations"),
    [
        (CTallyKind.DESTINATION, "destination", 1),
        (CTallyKind.LOOKUP, "lookup", 0),
        (CTallyKind.INBOUND, "inbound", 0),
    ],
)
def test_an_exhausted_run_has_the_debit_that_did_not_fit(number, kind, destinations):
    held = structs.CLedger(
        state=CRunState.EXHAUSTED,
        reason=Reason.BYTES_EXHAUSTED,
        refused=structs.CTallyKey(name=9, port=443, kind=number),
        refused_bytes=1000,
        refused_first=1,
        refused_rule=2,
    )
    entry = ledger.read_entry(held)
    assert (entry.state, entry.reason) == ("budget_exhausted", Reason.BYTES_EXHAUSTED)
    assert entry.refused == ExhaustingDebit(TallyKey(kind, 9, None, 443), 1000, destinations, 2)
