"""A lookup's decision names the process that asked, whatever else the sandbox does meanwhile."""

import threading

import pytest


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
def test_a_denial_after_a_slow_lookup_names_the_process_that_asked(node, world, transport):
    asked, answer = threading.Event(), threading.Event()

    def guarded_address():
        asked.set()
        answer.wait(30)
        return [world.private]

    world.dns.generate("slow.test", guarded_address)
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--allow", "slow.test", check=True)
    other = node.popen("sh", "-c", "read go && exec getent hosts unlisted.test", cgroup=cgroup)
    slow = node.popen("dig", transport, "+tries=1", "+time=30", "slow.test", cgroup=cgroup)
    assert asked.wait(30)
    other.communicate("\n", timeout=30)
    answer.set()

    assert node.wait_event(host="unlisted.test")["process"]["pid"] == other.pid
    assert node.wait_event(host="slow.test", reason="address-guard")["process"]["pid"] == slow.pid


def test_a_lookup_that_the_broker_makes_names_the_process_whose_request_caused_it(node, world):
    first, _ = world.http("first.test"), world.http("second.test")
    cgroup = node.cgroup()
    node.egress("attach", "--cgroup", cgroup, "--allow", "http://*.test", check=True)
    script = (
        "import http.client; c = http.client.HTTPConnection('first.test'); c.request('GET', '/');"
        "c.getresponse().read(); print(flush=True); input();"
        "c.request('GET', '/', headers={'Host': 'second.test'}); c.getresponse()"
    )
    client = node.popen("/usr/bin/python3", "-c", script, cgroup=cgroup)
    client.stdout.readline()
    node.run("getent", "hosts", "first.test", cgroup=cgroup, check=True)
    client.communicate("\n", timeout=30)
    assert len(first.requests) == 1
    assert node.wait_event(host="second.test", layer="dns")["process"]["pid"] == client.pid
