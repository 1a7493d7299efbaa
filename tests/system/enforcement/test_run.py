"""These tests use `run` as a user types it: with no daemon set up, real clients and the default flags."""

import json

from ebpf_egress.lab import wait_for

NOBODY = ("run", "--user", "nobody")


def test_an_allowed_request_needs_no_service_and_no_proxy_setting(lab, world):
    api = world.https("api.example.test")
    budget = ("--max-bytes", "1MiB", "--max-destinations", "3", "--window", "10m")
    done = lab.egress(
        *NOBODY, "--allow", "api.example.test", *budget, "--", "curl", "https://api.example.test/"
    )
    assert (done.returncode, done.stdout, len(api.requests)) == (0, "ok\n", 1)
    assert lab.wait_event(event="run_ended")["state"] == "completed"
    wait_for(lambda: not lab.daemon_pid(), "the on-demand daemon to exit", timeout=60)


def test_the_very_first_connect_is_enforced(lab, world):
    """Several runs race to start the daemon. Each runs a static program, which has no loader to delay it."""
    origin, witness = world.sink(None, 22), world.witness()
    dial = ("busybox", "nc", origin.address, "22")
    runs = [lab.egress_popen(*NOBODY, "--allow", "api.test", "--", *dial) for _ in range(4)]
    for run in runs:
        assert "can't connect" in run.communicate("hello", timeout=60)[1]
    assert witness.packets(origin.address) == []
    assert len({event["run_id"] for event in lab.events(decision="deny", ip=origin.address)}) == 4
    lab.run(*dial, input="hello", user="nobody", check=True)
    assert origin.received == 5


def test_sixteen_curls_are_killed_at_the_byte_limit(lab, world):
    origin = world.https("upload.test")
    lab.write("context", bytes(4 << 20))
    uploads = (
        "for n in $(seq 16); do curl -s -H Expect: -T context https://upload.test/ & done; wait; sleep 600"
    )
    flags = ("--allow", "upload.test", "--max-bytes", "2MiB", "--result-file", "result.json")
    done = lab.egress(*NOBODY, *flags, "--", "sh", "-c", uploads)
    assert done.returncode == 123, done.stderr
    assert 0 < origin.received <= 2 << 20
    assert [event["state"] for event in lab.events(event="run_ended")] == ["budget_exhausted"]
    assert json.loads((lab.dir / "result.json").read_text())["state"] == "budget_exhausted"


def test_the_window_kills_the_command(lab):
    done = lab.egress(*NOBODY, "--allow", "api.test", "--window", "1s", "--", "sleep", "600")
    assert done.returncode == 124, done.stderr
    assert [event["state"] for event in lab.events(event="run_ended")] == ["expired"]


def test_a_dual_stack_name_falls_back_on_a_node_without_ipv6(make_lab):
    lab = make_lab(ipv6=False)
    api = lab.world.https("api.test")
    lab.world.place("api.test", "2001:db8::443")
    lab.write(
        "dial.py",
        """
        import errno, socket
        found = {family: address for family, *_, address in socket.getaddrinfo("api.test", 443)}
        sock = socket.socket(socket.AF_INET6)
        sock.setblocking(False)
        print(errno.errorcode[sock.connect_ex(found[socket.AF_INET6])])
        """,
    )
    script = "/usr/bin/python3 dial.py && curl -sS https://api.test/"
    done = lab.egress(*NOBODY, "--allow", "api.test", "--max-destinations", "1", "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stdout in ("ENETUNREACH\nok\n", "EADDRNOTAVAIL\nok\n")
    assert len(api.requests) == 1
