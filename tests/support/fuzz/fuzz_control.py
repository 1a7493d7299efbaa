"""Any bytes, read as a control message, give a well-formed call or InvalidInput."""

import json

import msgspec
import orjson

from ebpf_egress.errors import InvalidInput
from ebpf_egress.node.control import Caller, NeedFile, parse_request
from ebpf_egress.policy.load.assemble import assemble

NOW = 1_800_000_000
FLAGS = {"allow": ["a.test"], "max_bytes": "1MiB", "window": 60, "reach": ["allow-1:tunnel"], "id": "r"}
FILES = {"c": [["c.yaml", "{requesting_agent: a, destination: b.test}"]]}
SEEDS = [
    json.dumps({"v": 1, "op": op, "args": args, "files": FILES, "call_id": "c1"}).encode()
    for op, args in {
        "status": {"run": "agent", "all": False},
        "launch": {"flags": FLAGS},
        "attach": {
            "flags": {"contracts": ["c"], "identity": "u", "credentials": []},
            "cgroup": "/c",
            "pid": 1,
        },
        "wait": {"run": "r", "timeout": 1.5, "follow": True},
        "narrow": {"run": "r", "drop": ["web"]},
        "widen": {
            "run": "r",
            "flags": {"spec": "c", "task": "t"},
            "by": "b",
            "ticket": "t",
            "duration": None,
        },
    }.items()
]


def check(data):
    try:
        call, files, call_id, _ = parse_request(data)
        caller = Caller(1, 0, files, call_id)
        orjson.dumps([msgspec.to_builtins(call), call_id])
        assert caller.size >= 0
        if flags := getattr(call, "flags", None):
            assert all(isinstance(flags.get(key), str | None) for key in ("id", "task", "on_terminal"))
            msgspec.json.encode(assemble(flags, caller.read, NOW).to_stored())
    except (InvalidInput, NeedFile):
        pass
