"""Measures the cost of a verdict as a contract grows, and how quickly an oversized file is refused."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Plan, Row
from ebpf_egress.config import document
from ebpf_egress.config.sources import PolicyError
from ebpf_egress.policy.decide.verdict import decide
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.request import RequestFacts

REQUESTS = 5000

# A shape gives the destination of rule number n, and the host and path of a request that it permits.
Shape = Callable[[int], tuple[str, str, str]]
SHAPES: dict[str, Shape] = {
    "a host each": lambda n: (f"h{n}.example.test/v1/", f"h{n}.example.test", "/v1/items/7"),
    "a wildcard each": lambda n: (f"cp{n}-*.example.test/v1/", f"cp{n}-eu.example.test", "/v1/items/7"),
    "paths of one host": lambda n: (f"api.example.test/r/{n}/*/x", "api.example.test", f"/r/{n}/a/x/7"),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
OVERSIZED = (b"#" * (document.MAX_BYTES + 1), b"[" * 100_000, BOMB.encode())


def rows(plan: Plan) -> Iterator[Row]:
    for name, shape in SHAPES.items():
        found = plan.interleave(large=deciding(shape, 10_000), small=deciding(shape, 10))
        yield Row(
            f"decide() at 10,000 rules, {name}", "µs", found["large"], "10 rules", found["small"], at_most=3
        )
    found = plan.interleave(ours=lambda: max(map(refusing, OVERSIZED)))
    yield Row("Refusing a file past the size, nesting or alias limit (the slowest)", "ms", found["ours"])


def deciding(shape: Shape, count: int) -> Callable[[], float]:
    """Requests are spread over all the rules. A quarter miss the path, and a quarter the host."""
    rules = "".join(f"- {{id: r{n}, destination: 'https://{shape(n)[0]}'}}\n" for n in range(count))
    policy = load(f"version: 1\nagent: bench\nrules:\n{rules}".encode())
    requests = []
    for step in range(REQUESTS):
        _, host, path = shape(step * 7919 % count)
        host, path = ((host, path), (host, path), (host, "/other"), (f"x.{host}", path))[step % 4]
        requests.append(RequestFacts("https", host, 443, "GET", path))
    return partial(time_decisions, policy, requests)


def time_decisions(policy: Policy, requests: list[RequestFacts]) -> float:
    start = time.process_time()
    allowed = sum(decide(policy, request, 0).allowed for request in requests)
    spent = time.process_time() - start
    if allowed != len(requests) // 2:
        raise RuntimeError(f"{allowed} of {len(requests)} requests were allowed, not half")
    return spent / len(requests) * 1e6


def refusing(data: bytes) -> float:
    start = time.perf_counter()
    try:
        load(data)
    except PolicyError as error:
        if "over the limit" in str(error):
            return (time.perf_counter() - start) * 1e3
    raise RuntimeError("the file was not refused for its size")


def load(data: bytes) -> Policy:
    return assemble({"contracts": ["bench.yaml"]}, lambda path: [(path, data)], now=0)
