import pytest

from tests.support.policies import policy


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("bytes_out", "10MB", 10_000_000),
        ("bytes_out", "'10 MiB'", 10 << 20),
        ("bytes_out", "1.5Gi", 3 << 29),
        ("bytes_out", "1_000_000", 1_000_000),
        ("bytes_out", "0", 0),
        ("bytes_out", "Unlimited", None),
        ("window", "1h30m", 5400),
        ("window", "1h 05m", 3900),
        ("window", "90", 90),
        ("window", "0.5", 0.5),
        ("window", "2 days", 172800),
        ("destinations", "'5'", 5),
        ("names", "unlimited", None),
    ],
)
def test_budget_spellings(key, written, value):
    assert getattr(policy(top=f"budget:\n  {key}: {written}").budget, key) == value
