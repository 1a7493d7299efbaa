import pytest

from ebpf_egress.audit.guard_advice import remedy


@pytest.mark.parametrize(("address", "network"), [("10.20.0.5", "10.20.0.5/32"), ("fd12::5", "fd12::5/128")])
def test_a_private_address_has_the_networks_to_add(address, network):
    assert f'networks: ["{network}"]' in remedy("db.test", address)


@pytest.mark.parametrize(
    "address",
    ["169.254.169.254", "168.63.129.16", "fd00:ec2::254", "64:ff9b::a9fe:a9fe", "0.0.0.0", "224.0.0.1"],
)
def test_nobody_is_advised_to_open_a_metadata_service_or_a_group_address(address):
    assert remedy("db.test", address) is None
