"""These tests run `attach --container` on real runc containers."""

import json
import socket

import pytest

from ebpf_egress.lab.dns import DnsServer
from tests.support.runc import Container

DOCKER_DNS = "127.0.0.11"


def attach(lab, reference, *policy, **options):
    return lab.egress("attach", "--container", reference, *(policy or ("--allow", "api.test")), **options)


def engines(lab, **known):
    """Write stand-ins for both engines' clients. Each knows the container `web` as (id, pid), or none."""
    for engine in ("docker", "podman"):
        answer = "echo 'Error: no such container' >&2; exit 1"
        if engine in known:
            found = [{"Id": known[engine][0], "Name": "/web", "State": {"Pid": known[engine][1]}}]
            answer = f"echo '{json.dumps(found)}'"
        lab.write(f"bin/{engine}", f"#!/bin/sh\n{answer}\n", 0o755)
    return {"PATH": f"{lab.dir}/bin:{lab.env['PATH']}"}


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_container_is_found_by_its_name(node, world, engine):
    unlisted = world.http(None)
    box = Container(node).start()
    assert box.run("curl", unlisted.address).returncode == 0
    run = attach(node, "web", env=engines(node, **{engine: (box.id, box.pid)}), check=True).stdout.strip()
    assert box.run("curl", unlisted.address).returncode == 7
    assert (
        node.status(run)["sandbox"].items() >= {"container": box.id, "name": "web", "engine": engine}.items()
    )


def test_what_is_not_one_running_container_of_this_node_is_refused(node):
    one, two = Container(node).start(), Container(node).start()
    cases = [
        ("web", {}, "podman: Error: no such container"),
        ("web", {"docker": (one.id, 0)}, "is not running"),
        ("web", {"docker": (one.id, two.pid)}, "is the engine remote"),
        ("web", {"docker": (one.id, one.pid), "podman": (two.id, two.pid)}, "names several containers"),
        ("lxc://web", {}, "is not a container"),
        ("../web", {}, "is not a container"),
    ]
    for reference, known, cause in cases:
        done = attach(node, reference, env=engines(node, **known))
        assert done.returncode and cause in done.stderr
    assert node.status()["runs"] == []


def test_the_whole_container_is_enforced_when_its_first_process_has_moved_down(node, world):
    unlisted = world.http(None)
    box = Container(node, guest=node).start()
    for child in ("init.scope", "system.slice"):
        (box.cgroup / child).mkdir()
    (box.cgroup / "init.scope/cgroup.procs").write_text(str(box.pid))
    attach(node, f"containerd://{box.id[:12]}", check=True)
    assert node.run("curl", unlisted.address, cgroup=box.cgroup / "system.slice").returncode == 7
    assert unlisted.connections == []


def test_packet_sockets_on_the_nodes_network_are_refused(node):
    box = Container(node, guest=node, capabilities=["NET_RAW"]).start()
    assert "--cap-drop" in attach(node, box.reference).stderr
    assert node.status()["runs"] == []


def test_dockers_resolver_serves_listed_names_and_forwards_no_others(node, world):
    """As dockerd does, a socket in the container's namespace, behind DNAT, relays from the node."""
    world.https("api.test")
    world.dns.set("secret.test", world.new_address())
    box = Container(node)
    embedded = DnsServer(box.guest, DOCKER_DNS, 40053)

    def relay(query):
        with node.socket(kind=socket.SOCK_DGRAM) as upstream:
            upstream.settimeout(5)
            upstream.sendto(query, (world.dns.address, 53))
            return upstream.recv(4096)

    embedded.override = relay
    rules = f"""
        table ip nat {{ chain out {{ type nat hook output priority -100
            ip daddr {DOCKER_DNS} udp dport 53 dnat to {DOCKER_DNS}:40053
            ip daddr {DOCKER_DNS} tcp dport 53 dnat to {DOCKER_DNS}:40053
        }}; }}
    """
    box.guest.run("nft", "-f", "-", input=rules, check=True)
    resolv_conf = str(node.write("docker-resolv.conf", f"nameserver {DOCKER_DNS}\noptions ndots:0\n"))
    box.spec["mounts"].append({"destination": "/etc/resolv.conf", "source": resolv_conf, "options": ["bind"]})
    box.start()
    assert box.run("getent", "hosts", "secret.test").returncode == 0
    assert embedded.names == world.dns.names == {"secret.test"}
    embedded.queries.clear(), world.dns.queries.clear()

    attach(node, box.reference, check=True)
    assert box.run("curl", "-sS", "https://api.test").stdout == "ok\n"
    for transport in ("+notcp", "+tcp"):
        dig = ("dig", transport, "+tries=1", "+time=2", f"@{DOCKER_DNS}", "secret.test")
        assert "NXDOMAIN" in box.run(*dig).stdout
        assert box.run(*dig, "-p", "40053").returncode != 0
    assert embedded.queries == []
    assert world.dns.names == {"api.test"}
