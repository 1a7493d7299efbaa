"""Includes and the node's `deny`, through the daemon."""

from tests.support.sandboxes import InCgroup


def test_the_daemon_is_sent_each_included_file_and_pins_it(node, world):
    web = world.https("docs.test")
    node.write("org/inner.yaml", "version: 1\nrules: [{id: docs, destination: docs.test/pages}]\n")
    node.write("org/base.yaml", "version: 1\ninclude: [{file: inner.yaml}]\n")
    contract = node.write("app/c.yaml", "version: 1\nagent: a\ninclude:\n- file: ../org/base.yaml\n")
    node.egress("run", "-c", contract, "--", "curl", "-sf", "https://docs.test/pages/1", check=True)
    assert [request.path for request in web.requests] == ["/pages/1"]
    sources = node.wait_event(event="run_started")["policy"]["sources"]
    assert [source["name"].rpartition("/")[2] for source in sources] == ["c.yaml", "base.yaml", "inner.yaml"]

    (node.dir / "org/inner.yaml").unlink()
    refused = node.egress("run", "-c", contract, "--", "true")
    assert refused.returncode == 125
    assert "base.yaml:2: include: " in refused.stderr and "inner.yaml: cannot read it" in refused.stderr


def test_observing_needs_no_policy_but_keeps_the_nodes_deny(lab, world):
    allowed, denied = world.https("a.test"), world.https("x.bad.test")
    lab.configure(deny=["**.bad.test"])
    script = "curl -sf https://a.test/ && ! curl -sf https://x.bad.test/"
    lab.egress("run", "--observe", "--", "sh", "-c", script, check=True)
    assert (len(allowed.requests), denied.connections) == (1, [])
    assert lab.wait_event(reason="host-denied", host="x.bad.test")


def test_the_nodes_deny_binds_live_widened_and_reauthorized_runs(node, world):
    def restart(*denied):
        node.stop_daemon()
        node.configure(deny=list(denied))
        node.start_daemon()

    origins = {name: world.tcp(f"{name}.test", 7) for name in ("used", "unused", "later", "kept")}
    for name, origin in origins.items():
        world.dns.set(f"{name}.test", origin.address)
    rules = [f"--allow=tcp://{name}.test:7" for name in origins]
    user, idle = InCgroup(node, *rules), InCgroup(node, *rules)
    with user.take_socket("used.test", 7):
        restart(f"{origins['used'].address}/32", "unused.test")
        assert (user.ending()["state"], user.ending()["reason"]) == ("revoked", "node-deny")
    assert node.wait_event(event="narrowed", run_id=idle.id)["by"] == "node"
    assert [
        name for name in ("used", "unused", "kept") if idle.attempt("echo", f"{name}.test", 7) == "ok"
    ] == ["kept"]
    approval = ("--by", "dana", "--ticket", "OPS-1")
    assert (
        "deny names unused.test" in node.egress("widen", idle.id, "--allow", "unused.test", *approval).stderr
    )

    restart("later.test")
    node.egress("reauthorize", user.id, *approval, check=True)
    assert [name for name in origins if user.attempt("echo", f"{name}.test", 7) == "ok"] == ["kept"]
    assert [len(origin.connections) for origin in origins.values()] == [1, 0, 0, 2]


def test_a_bad_entry_in_the_nodes_deny_stops_the_daemon(lab):
    lab.configure(deny=["https://a.test/x"])
    result = lab.egress("run", "--allow", "a.test", "--", "true")
    assert result.returncode == 125 and "deny takes hosts and CIDRs" in result.stderr
    assert f"{lab.config}:" in result.stderr
