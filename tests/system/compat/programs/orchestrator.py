"""This orchestrator was written against the released `ebpf_egress.client`. It prints every answer."""

import json
import sys
from pathlib import Path

from ebpf_egress import client, errors

given = json.load(sys.stdin)
authorization = {"by": "dana", "ticket": "OPS-2", "config": given["config"]}
seen = {
    "attach": client.attach(
        cgroup=Path(given["cgroup"]),
        sandbox={"job": "7"},
        contracts=Path(given["contract"]),
        id="client",
        identity="user:alice",
        task="client-task",
        reach=["records", "database"],
        credentials=["token"],
        max_destinations=3,
        max_bytes="64KiB",
        window=600.5,
        on_terminal="freeze",
    ),
    "wait with a timeout": client.wait("client", 0.01),
    "narrow": client.narrow("client", "records"),
    "widen": client.widen("client", allow=["more.test"], **authorization),
    "revoke": client.revoke("client"),
    "reauthorize": client.reauthorize("client", id="client-2", max_bytes=4096, **authorization),
    "finish": client.finish("client-2"),
    "wait": client.wait("client-2"),
    "reconcile": client.reconcile("client-2"),
    "detach": client.detach("client-2"),
    "status": client.status("client"),
    "status of all": client.status(all=True),
    "events": list(client.events(run="client", event="narrowed", since="1h", after_seq=1)),
}
mistakes = {
    "an unknown run": lambda: client.finish("absent"),
    "no sandbox": client.attach,
    "a bad limit": lambda: client.attach(cgroup=given["cgroup"], allow=["a.test"], max_bytes="10M"),
    "a second reauthorization": lambda: client.reauthorize("client", **authorization),
}
for name, mistake in mistakes.items():
    try:
        seen[name] = mistake()
    except client.EgressError as error:
        kinds = [kind.__name__ for kind in type(error).__mro__ if kind in vars(errors).values()]
        seen[name] = {"kinds": kinds, "exit_code": error.exit_code}
print(json.dumps(seen))
