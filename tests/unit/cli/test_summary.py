from ebpf_egress.cli import summary


def test_a_summary_gives_the_budget_the_denials_and_the_way_on():
    denial = {"host": None, "ip": None, "port": None, "protocol": "tcp", "reason": "why", "count": 1}
    status = {
        "id": "r",
        "state": "budget_exhausted",
        "reason": "bytes_out",
        "budget": {
            "bytes_out": {"used": 1024, "limit": 2048},
            "destinations": {"used": 1, "limit": None},
            "names": {"used": 1, "limit": 4096},
            "window": {"used": 1.5, "limit": 60},
        },
        "denied": [
            denial | {"ip": "2001:db8::1", "port": 443, "count": 2, "suggestion": "--allow it"},
            denial | {"protocol": "icmp"},
        ],
    }
    assert list(summary.lines(status)) == [
        "ebpf-egress: run r budget_exhausted (bytes_out)",
        "  sent 1 KiB of 2 KiB, destinations 1 of unlimited, time 1.5s of 1m",
        "  denied [2001:db8::1]:443 (why, 2 times)",
        "    to allow it: --allow it",
        "  denied icmp (why)",
        "  to go on: ebpf-egress reauthorize r --by WHO --ticket TICKET",
    ]
