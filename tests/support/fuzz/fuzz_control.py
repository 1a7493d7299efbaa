"""Any bytes as a control message: a call that fits its operation, or InvalidInput."""

import inspect
import json

import orjson

from ebpf_egress.errors import InvalidInput
from ebpf_egress.node import run_requests
from ebpf_egress.node.control import Caller, NeedFile, parse_request
from ebpf_egress.node.operations import Operations
from ebpf_egress.policy.load.assemble import assemble

NOW = 1_800_000_000
OPERATIONS = object.__new__(Operations).table()
FLAGS = {"allow": ["a.test"], "max_bytes": "1MiB", "window": 60, "reach": ["allow-1:tunnel"], "id": "r"}
FILES = {"c": [["c.yaml", "{requesting_agent: a, destination: b.test}"]]}
SEEDS = [
    json.dumps({"v": 1, "op": op, "args": args, "files": FILES}).encode()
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
        name, args, files = parse_request(data, OPERATIONS)
        caller = Caller(1, 0, files)
        inspect.signature(OPERATIONS[name]).bind(caller, **args)
        orjson.dumps(args)
        assert caller.size >= 0
        if flags := args.get("flags"):
            for key in ("id", "task", "on_terminal"):
                run_requests.text(flags, key)
            orjson.dumps(assemble(flags, caller.read, NOW).to_json())
    except (InvalidInput, NeedFile):
        pass
