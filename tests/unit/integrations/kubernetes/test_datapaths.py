"""Which of Cilium's configurations are refused. Its chart leaves out the keys that are at their defaults."""

import pytest

from ebpf_egress.errors import CannotEnforce
from ebpf_egress.integrations.kubernetes.datapaths import Datapath

REPLACING = {"kube-proxy-replacement": "true"}
NO_MASQUERADE = {"enable-ipv4-masquerade": "false", "enable-ipv6": "false"}


@pytest.mark.parametrize(
    ("config", "has_host_routing"),
    [
        ({}, False),
        ({"enable-bpf-masquerade": "true"}, False),
        (REPLACING, False),
        (REPLACING | {"enable-ipv4-masquerade": "false"}, False),
        (REPLACING | NO_MASQUERADE, True),
        (REPLACING | {"enable-bpf-masquerade": " True"}, True),
        ({"kube-proxy-replacement": "strict", "enable-bpf-masquerade": "true"}, True),
        (REPLACING | NO_MASQUERADE | {"enable-host-legacy-routing": "true"}, False),
    ],
)
def test_bpf_host_routing_is_on_unless_netfilter_is_needed(config, has_host_routing):
    try:
        Datapath(config).check_node()
        refusal = ""
    except CannotEnforce as error:
        refusal = str(error)
    assert ("bpf.hostLegacyRouting=true" in refusal) == has_host_routing
