import pytest

from ebpf_egress.broker import limits
from ebpf_egress.broker.http.windows import ReceiveWindow, WindowBudget


@pytest.mark.parametrize(
    ("pause", "size"), [(0.001, limits.FAST_UPLOAD_WINDOW_BYTES), (0.1, limits.BUFFER_BYTES)]
)
def test_only_a_fast_upload_gets_a_larger_window_and_it_gives_that_back(pause, size):
    budget = WindowBudget()
    window = ReceiveWindow(budget)
    for piece in range(100):
        window.grow_if_fast(limits.BUFFER_BYTES, piece * pause)
    assert window.take_increment() == limits.WINDOW_BYTES - budget.left == size - limits.BUFFER_BYTES
    window.close()
    assert budget.left == limits.WINDOW_BYTES
