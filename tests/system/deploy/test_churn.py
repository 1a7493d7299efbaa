"""Sandboxes come and go, and the node is left as it was."""

import json
import os
import re
import socket

import pytest

from ebpf_egress.lab.host import wait_for
from tests.support.runc import Container

ROUNDS = 10
BATCH = {"run": 2, "cgroup": 8, "interface": 8, "container": 2}  # 200 sandboxes in all
POLICY = {"allow": ["files.test", "https://api.test/v1/"]}
# A tunnel, a brokered request, a denied name and a denied address.
CURL = ("curl", "-sk", "https://files.test", "https://api.test/v1/", "unlisted.test", "203.0.113.9")
# One process serves every call, since starting the command 200 times would take most of the test.
ATTACHER = """
import json, sys
from ebpf_egress import client
for line in sys.stdin:
    print(client.attach(**json.loads(line))["id"], flush=True)
"""
CENSUS = """
import ctypes, glob, json, os, sys
from ebpf_egress.kernel import libbpf, mounts, programs
ARRAY, SK_STORAGE, RINGBUF = 2, 24, 27  # these have fixed keys, or none
root = mounts.pin_root(sys.argv[1], mount=False)
pins = glob.glob(f"{root}/**", recursive=True)
folder, entries = f"{root}/{programs.FORMAT}", {}
for name in set(os.listdir(folder)) - {"programs"}:
    info = libbpf.map_info(fd := libbpf.open_pin(f"{folder}/{name}"))
    if info.type not in (ARRAY, SK_STORAGE, RINGBUF):
        entries[name] = len(list(libbpf.Map(fd, ctypes.c_char * info.key_size, None)))
print(json.dumps({"pins": sorted(pins), **entries}))
"""


def network(node):
    """List routes, rules and qdiscs, less what the kernel changes in its own time with a link's carrier."""
    commands = "ip -o route show table all; ip -o -6 route show table all; ip rule; ip -6 rule; tc qdisc"
    lines = node.run("sh", "-ec", commands, check=True).stdout.replace(" linkdown", "").splitlines()
    return sorted(line for line in lines if not ("proto kernel" in line and re.search("fe80::|ff00::", line)))


def guests_links(node):
    with node.entered():
        return [name for _, name in socket.if_nameindex() if not re.fullmatch("lo|eth0|br0|egress.*", name)]


def census(node):
    pid = node.daemon_pid()
    held = [pid, *node.status()["node"]["broker_pids"]]
    return json.loads(node.run(node.program[0], "-c", CENSUS, node.state_dir, check=True).stdout) | {
        "cgroups": sorted(folder for folder, _, _ in os.walk(node.site.cgroup)),
        "network": network(node),
        "descriptors": [len(os.listdir(f"/proc/{process}/fd")) for process in held],
    }


def batch(node, attacher):
    """Start and use each kind of sandbox, and return the functions that remove those that are still there."""

    def attach(**place):
        print(json.dumps(place | POLICY, default=str), file=attacher.stdin, flush=True)
        assert attacher.stdout.readline(), attacher.stderr.read()

    allowing = [word for rule in POLICY["allow"] for word in ("--allow", rule)]
    agents = [node.egress_popen("run", *allowing, "--", *CURL) for _ in range(BATCH["run"])]
    removals = []
    for _ in range(BATCH["cgroup"]):
        attach(cgroup=(cgroup := node.cgroup()))
        agents.append(node.popen(*CURL, cgroup=cgroup))
        removals.append(cgroup.rmdir)
    for number in range(BATCH["interface"]):
        attach(interface=(guest := node.guest(bridged=bool(number % 2))).interface)
        agents.append(guest.popen(*CURL))
        removals.append(guest.close)
    for _ in range(BATCH["container"]):
        attach(container=(box := Container(node).start()).reference)
        agents.append(box.popen(*CURL))
        removals.append(box.close)
    for agent in agents:
        assert agent.communicate(timeout=120)[0] == "ok\nok\n"
    return removals


@pytest.mark.timeout(900)
def test_200_sandboxes_leave_nothing_behind(make_lab):
    node = make_lab(broker_workers=1)
    node.world.https("files.test"), node.world.https("api.test")
    node.start_daemon()
    attacher = node.popen(node.program[0], "-c", ATTACHER)

    def round_(look=lambda: None):
        removals = batch(node, attacher)
        seen = look()
        for remove in removals:
            remove()
        return seen

    def settle():
        wait_for(lambda: not node.status()["node"]["runs"], "every run to be released", 120)
        wait_for(lambda: not guests_links(node), "the kernel to clear the guests' namespaces away", 120)

    # The first round starts the broker and makes the lab's bridge.
    busy = round_(lambda: census(node))
    settle()
    before = census(node)
    for _ in range(ROUNDS):
        round_()
    settle()
    after = census(node)

    assert all(busy[name] > 0 for name in ("sandboxes", "ledgers", "grants", "names", "tallies"))
    assert busy["descriptors"] > before["descriptors"]
    assert after.pop("network") == before.pop("network")
    assert after == before
    assert {name: count for name, count in after.items() if isinstance(count, int) and count} == {}
    ended = [event["state"] for event in node.events(event="run_ended")]
    assert ended == ["completed"] * (ROUNDS + 1) * sum(BATCH.values())
