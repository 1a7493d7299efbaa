"""An address is not a name: a tunnel's ClientHello must name a host that the run may reach there."""

import itertools

import pytest

from tests.support.agent import Refused

X25519_MLKEM768, PADDING, SERVER_NAME = 0x11EC, 21, 0


def sized(width, data):
    return len(data).to_bytes(width) + data


def client_hello(name, size, name_last):
    """Return a handshake message of `size` bytes, most of them a post-quantum key share and padding."""
    server_name = SERVER_NAME.to_bytes(2) + sized(2, sized(2, b"\0" + sized(2, name.encode())))
    key_share = b"\0\x33" + sized(2, sized(2, X25519_MLKEM768.to_bytes(2) + sized(2, b"k" * 1216)))

    def message(padding):
        others = key_share + PADDING.to_bytes(2) + sized(2, bytes(padding))
        extensions = others + server_name if name_last else server_name + others
        head = b"\3\3" + b"r" * 32 + sized(1, b"s" * 32) + sized(2, b"\x13\x01\x13\x02") + sized(1, b"\0")
        return b"\1" + sized(3, head + sized(2, extensions))

    return message(size - len(message(0)))


def pieces(data, cuts):
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, None])]


def records(message, cuts=()):
    return [b"\x16\3\1" + sized(2, piece) for piece in pieces(message, cuts)]


def deliveries(name):
    """Yield each way in which one ClientHello may be written: its description, and the writes."""
    for size, name_last in ((2000, False), (2000, True), (5000, True)):
        message = client_hello(name, size, name_last)
        [whole] = records(message)
        in_name = message.index(name.encode()) + 3
        ways = {
            "one write": [whole],
            "several writes": pieces(whole, sorted([1, 5, 60, 700, in_name + 5])),
            "several records in one write": [b"".join(records(message, sorted([2, 600, in_name])))],
            "a write for each record": records(message, sorted([40, 1400, in_name])),
        }
        for way, writes in ways.items():
            yield f"{size} bytes, name {'last' if name_last else 'first'}, {way}", writes


def test_of_two_hosts_on_one_address_only_the_listed_one_is_reached(sandbox, world):
    cdn = world.https("listed.test", "other.test")
    box, witness = sandbox("--allow", "listed.test"), world.witness()
    assert box.command("curl", "-sS", "https://listed.test/")[0] == 0
    by_address = (
        "curl",
        "-sS",
        "-m",
        "15",
        "--resolve",
        f"other.test:443:{cdn.address}",
        "https://other.test/",
    )
    assert box.command(*by_address)[0] in (35, 55, 56)  # reset, and not 28, the time-out
    assert box.denial(layer="tls", ip=cdn.address)["reason"] == "server-name-mismatch"
    assert b"other.test" not in witness.payload()
    assert [request.headers["Host"] for request in cdn.requests] == ["listed.test"]
    assert box.unenforced().command(*by_address)[0] == 0
    assert b"other.test" in witness.payload()


def test_a_listed_name_never_reaches_another_listed_names_address(sandbox, world):
    first, second = world.tls("first.test"), world.tls("second.test")
    box = sandbox("--allow", "first.test", "--allow", "second.test")
    assert box.echo("second.test", 443, server_name="Second.TEST") == "ok"
    if box.splices_tunnels:  # The broker dials the name, whichever address was asked for.
        assert box.echo("first.test", 443, server_name="second.test") == "ok"
        assert len(second.connections) == 2
    else:
        with pytest.raises(Refused):
            box.echo("first.test", 443, server_name="second.test")
    assert not any(connection.server_name for connection in first.connections)
    assert box.used("destinations") == 1


def test_a_tunnel_carries_only_tls_with_a_name(sandbox, world):
    origin = world.tcp("api.test", 443)
    box, witness = sandbox("--allow", "api.test"), world.witness()
    for reason, options in (("not-tls", {}), ("server-name-missing", {"server_name": ""})):
        with pytest.raises(Refused):
            box.echo("api.test", 443, "GET /secret HTTP/1.1\r\n\r\n", **options)
        box.denial(layer="tls", reason=reason)
    assert witness.payload(origin.address) == b""
    assert box.used("destinations") == 0


@pytest.mark.parametrize("mss", [536, 1220])
def test_a_large_hello_is_judged_however_it_is_split(sandbox, world, mss):
    origin = world.tcp("listed.test", 443)
    box = sandbox("--allow", "listed.test")
    # Otherwise the lab's tiny round trip lets TCP hand over any hello as one large packet.
    box.host.sysctl("net.ipv4.tcp_tso_rtt_log", 0)

    for way, writes in deliveries("listed.test"):
        print(way)
        box.echo_writes("listed.test", 443, writes, mss=mss, paced=True)
        assert origin.connections[-1].data == b"".join(writes)
    assert box.events(decision="deny") == []

    origin.settle()
    origin.connections.clear()
    for way, writes in deliveries("hidden.test"):
        print(way)
        with pytest.raises(Refused):
            box.echo_writes("listed.test", 443, writes, mss=mss, paced=True)
        assert not any(b"den.test" in connection.data for connection in origin.connections)
    assert box.denial(layer="tls")["reason"] == "server-name-mismatch"
