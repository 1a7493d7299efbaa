"""Measure what a credential adds to inspected requests, with one worker.

Small requests use a token of 40 characters. A second rule for the same host injects nothing, so that its
requests pay for masking alone. Downloads use a token of 1,000 characters; Squid adds and masks nothing.
"""

import base64
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.broker import HOST, PROXY, squid
from benchmarks.harness import Plan, Row
from benchmarks.harness.load import ROOMY, enforced_cgroup, wrk
from benchmarks.harness.servers import LARGE, LARGE_BYTES, SMALL, SMALL_BYTES, nginx
from ebpf_egress.lab import Lab

MASKED = "/masks"
TEXT = f"{LARGE}-text"


def rows(plan: Plan) -> Iterator[Row]:
    with Lab(broker_workers=1) as lab:
        origin = nginx(lab, HOST)
        for path in (SMALL, MASKED):
            lab.write(f"www{path}", (b'{"id": 1234567, "name": "word"},' * SMALL_BYTES)[:SMALL_BYTES])
        lab.write(f"www{LARGE}", os.urandom(LARGE_BYTES))
        # Base64 is the worst case, since it is one unbroken word in the token's own alphabet.
        lab.write(f"www{TEXT}", base64.b64encode(os.urandom(LARGE_BYTES * 3 // 4)))
        lab.world.dns.set(PROXY, lab.address)
        lab.start_daemon()
        lab.write("credentials/token", base64.b64encode(os.urandom(30)), 0o600)
        lab.write("credentials/long-token", base64.b64encode(os.urandom(750)), 0o600)
        plain = _run(lab, "plain", f"{{id: a, destination: {HOST}{SMALL}}}")
        small = _run(
            lab,
            "small",
            f"{{id: a, destination: {HOST}{SMALL}, credential: token}}",
            f"{{id: b, destination: {HOST}{MASKED}}}",
        )
        places = f"[{HOST}{LARGE}, {HOST}{TEXT}]"
        bulk = _run(lab, "bulk", f"{{id: a, destination: {places}, credential: long-token}}")

        def requests(path: str, cgroup: Path) -> float:
            return wrk(lab, f"https://{HOST}{path}", plan.seconds, cgroup=cgroup).requests_per_second

        def download(url: str, cgroup: Path | None = None) -> float:
            return wrk(lab, url, plan.seconds, 1, cgroup=cgroup).megabytes_per_second

        for cgroup in (plain, small):  # The worker starts with its first connection.
            lab.run("curl", "-fsSk", f"https://{HOST}{SMALL}", cgroup=cgroup, check=True)
        found = Plan(2 * plan.rounds, plan.seconds).interleave(
            masked=partial(requests, MASKED, small),
            plain=partial(requests, SMALL, plain),
            injected=partial(requests, SMALL, small),
        )
        beside = "no credential", found["plain"]
        yield Row("Small requests, masked", "requests/s", found["masked"], *beside, at_least=0.9)
        yield Row("Small requests, injected and masked", "requests/s", found["injected"], *beside)
        peer = squid(lab, origin)
        for kind, path in (("random bytes", LARGE), ("base64", TEXT)):
            found = plan.interleave(
                ours=partial(download, f"https://{HOST}{path}", bulk), Squid=partial(download, peer + path)
            )
            work = f"Bulk download with a credential, {kind}"
            yield Row(work, "MB/s", found["ours"], "Squid", found["Squid"], at_least=1)


def _run(lab: Lab, agent: str, *rules: str) -> Path:
    contract = lab.write(f"{agent}.yaml", f"{{version: 1, agent: {agent}, rules: [{', '.join(rules)}]}}")
    return enforced_cgroup(lab, "-c", contract, *ROOMY)
