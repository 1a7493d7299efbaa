from ipaddress import ip_address

import pytest

from ebpf_egress.policy.decide.guard import is_guarded
from ebpf_egress.policy.decide.synthetic import HALF_POOL, choices, is_synthetic

PUBLIC, PRIVATE = ["203.0.113.7", "2001:db8::7"], ["10.0.0.7", "127.0.0.1", "fd00::7"]


@pytest.mark.parametrize("real", PUBLIC + PRIVATE)
def test_a_synthetic_address_is_of_the_same_kind_as_the_real_one(real):
    assert not is_synthetic(real)
    for address in (*choices(real, 1, True), *choices(real, 1, False)):
        assert is_synthetic(address)
        assert ip_address(address).version == ip_address(real).version
        assert is_guarded(address) == (real in PRIVATE)
        assert ip_address(address).is_global == (real in PUBLIC), "SSRF filters ask this"


def test_inspected_names_cannot_use_up_the_addresses_of_the_others():
    inspected, others = (set(choices(PUBLIC[0], 16384, flag)) for flag in (True, False))
    assert len(inspected) == len(others) == HALF_POOL
    assert not inspected & others
    assert not {address.rpartition(".")[2] for address in inspected | others} & {"0", "255"}


def test_an_ipv4_address_is_recognised_when_it_is_mapped_into_ipv6():
    assert is_synthetic("::ffff:192.88.99.7")
