"""The lab is a closed network of namespaces, for the demo, tests and benchmarks. It needs root.

    guests ──veth── node ──veth── world        (there is no other link, so no way out)

    with Lab() as lab:
        api = lab.world.https("api.example.test")            # a name, an address and a recording origin
        witness = lab.world.witness()                         # sees every packet that reaches the world
        done = lab.egress("run", "--allow", "api.example.test", "--", "curl", "https://api.example.test/")
        assert done.returncode == 0 and api.requests[0].path == "/"
        assert lab.events(event="run_ended")[0]["state"] == "completed"

`node.py` has the lab itself, `world.py` the remote servers, and `host.py` what node, world and guests share.
"""

from ebpf_egress.lab.authority import Authority
from ebpf_egress.lab.host import Host, wait_for
from ebpf_egress.lab.network import Guest
from ebpf_egress.lab.node import Lab
from ebpf_egress.lab.origins import Reply, Request

__all__ = ["Authority", "Guest", "Host", "Lab", "Reply", "Request", "wait_for"]
