"""One rule's `networks` must not open the node's own address to another rule on the same host."""

import itertools

import pytest

from ebpf_egress.lab import Reply, network, wait_for
from ebpf_egress.lab.origins import HttpOrigin, TcpOrigin
from tests.support.client_hellos import openssl_hello
from tests.system.broker.helpers import Http2, expect_cut, new_name, read_until

_ports = itertools.count(8443)


@pytest.fixture
def port():
    """Give each test its own port, since they all listen on the node's address."""
    return next(_ports)


@pytest.fixture
def serve_on_node(site, host, port):
    """Give a function that starts an HTTPS origin for `host` on one of the node's addresses."""

    def serve(address):
        origin = HttpOrigin(site.listen(address, port), context=site.ca.server_context(host))
        site.site.cleanup.callback(origin.close)
        return origin

    return serve


@pytest.mark.parametrize("address", [network.NODE, network.NODE6])
@pytest.mark.parametrize("way", ["ask", "ask_http2", "ask_fetch"])
def test_only_the_rule_with_networks_reaches_the_node(site, start, host, port, serve_on_node, way, address):
    site.world.place(host, address)
    origin, url = serve_on_node(address), f"https://{host}:{port}"
    agent = start({"destination": f"{url}/a", "networks": [address]}, {"destination": f"{url}/b"})

    def get(path):
        if way != "ask_http2":
            return getattr(agent, way)("GET", url + path)
        client = Http2(agent.tls(host, port, alpn="h2"))
        return client.answer(client.send("GET", url + path))

    assert agent.denial(get("/b")) == "address-guard"
    assert origin.connections == []
    assert get("/a").status == 200
    # The host's addresses are now cached, and a connection to the node is idle in the pool.
    assert agent.denial(get("/b")) == "address-guard"
    assert get("/a").status == 200
    assert [request.path for request in origin.requests] == ["/a", "/a"]
    assert len(origin.connections) == 1
    denials = agent.decisions(2, reason="address-guard")
    assert [(event["path"], event["nearest_rule"]) for event in denials] == [("/b", "rule-1")] * 2


def test_the_other_rule_uses_the_address_that_is_not_the_nodes(site, start, host, port, serve_on_node):
    site.world.place(host, network.NODE)
    on_node, url = serve_on_node(network.NODE), f"https://{host}:{port}"
    elsewhere = site.world.https(host, port=port, address=site.world.new_address(6))
    agent = start({"destination": f"{url}/a", "networks": [network.NODE]}, {"destination": f"{url}/b"})
    assert [agent.ask_fetch("GET", url + path).status for path in ("/a", "/b")] == [200, 200]
    assert [request.path for request in on_node.requests] == ["/a"]
    assert [request.path for request in elsewhere.requests] == ["/b"]


def test_a_spliced_tunnel_to_the_node_ends_with_the_rule_that_admitted_it(site, start, host, port):
    site.world.place(host, network.NODE)
    site.world.place(neighbour := new_name(), network.NODE)
    site.site.cleanup.callback(TcpOrigin(site.listen(network.NODE, port)).close)
    agent = start(
        {"destination": f"{host}:{port}", "networks": [network.NODE]},
        {"destination": f"{host}:{port}"},
        # An inspected host on the same address makes the broker, not the kernel, carry the tunnel.
        {"destination": f"https://{neighbour}:{port}/a", "networks": [network.NODE]},
    )
    agent.connect(neighbour, port).close()
    sock, hello = agent.connect(host, port), openssl_hello(host)
    sock.sendall(hello)
    assert read_until(sock, hello) == hello
    site.egress("narrow", agent.id, "--drop", "rule-0", check=True)
    expect_cut(sock)
    [denial] = agent.decisions(1, layer="tls", decision="deny")
    assert (denial["reason"], denial["destination"]["ip"]) == ("address-guard", network.NODE)


def test_a_cached_address_is_guarded_once_the_node_has_gained_it(site, start, host, port):
    origin = site.world.https(host, port=port, app=lambda _: Reply(b"", headers={"Connection": "close"}))
    site.world.dns.set(host, origin.address, ttl=300)
    agent = start({"destination": (url := f"https://{host}:{port}/b")})
    assert agent.ask_fetch("GET", url).status == 200
    network.configure(site, "lo", [f"{origin.address}/32"])
    # Until the daemon has heard of the address, the broker dials it, and finds no listener on the node.
    wait_for(lambda: agent.ask_fetch("GET", url).status == 403, "the denial")
    assert agent.denial(agent.ask_fetch("GET", url)) == "address-guard"
