"""Seeded contracts, exceptions, run specs, flags and requests, which between them use the whole language."""

import json
import random
from dataclasses import dataclass

HOSTS = ["a.test", "B.Test.", "bücher.test", "*.a.test", "**.b.test", "cp*.a.test", "a.test:8443"]
PATHS = ["", "/", "/v1/", "/v1/*/items", "/v1/records"]
OPAQUE = ["tcp://db.test:5432", "udp://ntp.test:123", "tcp://203.0.113.0/24:22", "tcp://[2001:db8::]/64:22"]
METHODS = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "PROPFIND"]
WRITES = ["form-submission", "file-transfer-outbound", "authenticated-write"]
CAPABILITIES = ["read-only-fetch", "file-transfer-inbound", *WRITES]
CREDENTIALS = [
    *("token", "own", {"own_sha256": ["ab" * 32]}),
    *({"name": "key", "header": "X-Api-Key", "prefix": "Key "}, {"name": "git", "basic_user": "bot"}),
]
SMALL = {"max_bytes": "4KiB", "content_types": ["application/json", "text/*"], "forbid": ["secrets"]}
PAYLOAD_CLASSES = {"small": SMALL, "typed": {"json_schema": {"type": "object", "required": ["query"]}}}
BUDGET = {
    "destinations": [5, "40", "unlimited"],
    "bytes_out": ["10MiB", "10 MB", "1.5Gi", 4194304, "unlimited"],
    "window": ["900s", "1h30m", "2 days", 900.5, "unlimited"],
    "names": [200, "unlimited"],
    "credentials": [["token", "key", "git"]],
}
RULE = {
    "class": ["public-web", "internal-service"],
    "budget": [{"bytes_out": "64KiB"}, {"bytes_out": 1000}],
    "purpose": ["read the café's menu"],
    "requested_by": ["reporting-team"],
    "expires_at": ["2026-06-01T00:00:00Z", "2027-01-05 02:00+02:00", "2099-09-30 00:00 UTC"],
}
CONTRACT = {
    "deny": [["x.a.test"], ["203.0.113.64/26", {"id": "no", "class": "blocked", "hosts": ["**.y.b.test"]}]],
    "inbound": [[{"port": 8080, "from": ["192.0.2.0/24", "2001:db8::/32"]}]],
}
FLAGS = {
    "--max-destinations": ["2"],
    "--max-bytes": ["1MiB"],
    "--window": ["10m"],
    "--identity": ["user:alice"],
    "--credentials": [""],
}
QUESTION = {
    "-H": [
        *("Authorization: Bearer x", "Cookie: a=b", "X-Long: " + "x" * 300),
        *(f"Content-Type: {kind}" for kind in ("application/json", "application/zip", "multipart/form-data")),
    ],
    "--body-size": ["10", "1MiB"],
    "--address": ["10.20.0.5", "203.0.113.70", "192.0.2.1"],
}
TAILS = ["", "", "/7", "/7?q=1", "/../admin", "/%2e%2e/x", "/..%2Fx", "-evil", "/" + "x" * 90]


@dataclass
class Case:
    files: list
    flags: list
    destinations: list


def generate(folder, seed):
    """Write one agent's files into `folder`."""
    chance = random.Random(seed)
    rules = [{"id": f"rule-{n}", **_rule(chance)} for n in range(chance.randint(1, 5))]
    contract = {"version": 1, "agent": "generated", "budget": _some(chance, BUDGET, 0.6), "rules": rules}
    contract |= {"payload_classes": PAYLOAD_CLASSES, **_some(chance, CONTRACT, 0.4)}
    exception = {"requesting_agent": "generated", **_rule(chance, ["any", "identifier-only"])}
    spec = {"version": 1, "contract": [f"contract-{seed}.yaml"], "identity": "user:alice"}
    spec |= _some(chance, {"budget": [{"destinations": 3, "bytes_out": "2MiB"}]}, 0.5)
    spec |= _some(chance, {"reach": [{"rule-0": rules[0].get("capabilities", ["read-only-fetch"])}]}, 0.5)
    files = []
    for name, document in {"contract": contract, "exception": exception, "spec": spec}.items():
        files.append(folder / f"{name}-{seed}.yaml")
        files[-1].write_text(json.dumps(document, indent=1, ensure_ascii=False))
    destinations = [to for rule in (*rules, exception) for to in rule["destination"]]
    flags = chance.choice(
        [
            ["-c", files[0]],
            ["-c", files[0], "-c", files[1]],
            ["--spec", files[2]],
            ["-c", files[0], "--reach", chance.choice(["rule-0", "rule-0:read-only-fetch"])],
            ["-c", files[0], "--allow", _example(destinations[0])],
            [word for to in destinations[:2] for word in ("--allow", to)],
        ]
    )
    return Case(files, flags + _words(_some(chance, FLAGS, 0.2)), destinations)


def questions(destinations, seed, count):
    """Arguments for `explain`, most of them near one of the destinations."""
    chance = random.Random(seed)
    for _ in range(count):
        url = _example(chance.choice(destinations if chance.random() < 0.85 else HOSTS + OPAQUE))
        if url.startswith(("tcp:", "udp:")):
            yield [url]
        elif chance.random() < 0.1:
            yield ["CONNECT", "https://" + url.removeprefix("https://").removeprefix("http://").split("/")[0]]
        else:
            url += chance.choice(TAILS) if url.replace("://", "").count("/") else ""
            flags = _words(_some(chance, QUESTION, 0.2)) + ["--download"] * (chance.random() < 0.15)
            yield [*flags, chance.choice(["GET"] * 5 + METHODS), url]


def _rule(chance, payload_classes=("any", "none", "identifier-only", *PAYLOAD_CLASSES)):
    rule = {"justification": "ticket OPS-1", **_some(chance, RULE, 0.3)}
    kind = chance.choice(["opaque", "tunnel", "any host", "inspected", "inspected", "inspected"])
    if kind == "opaque":
        return rule | {"destination": chance.sample(OPAQUE, 2)}
    if kind == "any host":
        return rule | {"destination": ["https://**"], "capabilities": ["read-only-fetch"]}
    rule |= _some(chance, {"networks": [["10.20.0.0/16"]]}, 0.3)
    if kind == "tunnel":
        return rule | {"destination": chance.sample(HOSTS, 2)}
    origin = chance.choice(["https://", "https://", "http://"]) + chance.choice(HOSTS)
    inspected = {
        "methods": [["GET", "POST", *chance.sample(METHODS[4:], 1)], ["GET", "HEAD"]],
        "payload_class": payload_classes,
        "credential": CREDENTIALS,
    }
    rule |= _some(chance, inspected, 0.5)
    if "methods" not in rule:
        rule |= _some(chance, {"capabilities": [chance.sample(CAPABILITIES, 3)]}, 0.6)
    return rule | {"destination": [origin + chance.choice(PATHS)]}


def _example(destination):
    """One place that a destination matches."""
    for pattern, example in {"**": "x.y", "*": "x", ".0/24": ".70", "::]/64": "::5]"}.items():
        destination = destination.replace(pattern, example)
    return destination.rstrip("/")


def _some(chance, choices, share):
    return {key: chance.choice(values) for key, values in choices.items() if chance.random() < share}


def _words(flags):
    return [word for pair in flags.items() for word in pair]
