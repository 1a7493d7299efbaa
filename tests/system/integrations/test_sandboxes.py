import pytest

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes import sandboxes


def test_a_pod_needs_exactly_one_veth(lab):
    one, two = ({"name": lab.guest(bridged=True).interface} for _ in range(2))
    bridge, inside = {"name": "br0"}, {"name": "eth0", "sandbox": "/run/netns/pod"}
    with lab.entered():
        assert sandboxes.host_interface([bridge, one, inside]) == one["name"]
        for interfaces in (
            [inside],
            [bridge, inside],
            [one, two, inside],
            [one, inside, inside | {"name": "net1"}],
        ):
            with pytest.raises(CannotEnforce, match="exactly one interface"):
                sandboxes.host_interface(interfaces)
