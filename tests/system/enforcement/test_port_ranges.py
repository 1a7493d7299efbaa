"""A range of ports, under every kind of hook."""

ECHOES = (4089, 4090, 4096, 8191, 8200, 8201)


def test_a_range_is_reached_to_its_ends_and_no_further(sandbox, world, contract):
    named, bare = world.place("ftp.test"), world.new_address()
    servers = {(a, port): world.tcp(None, port, address=a) for a in (named, bare) for port in ECHOES}
    world.udp("media.test", 65535)
    box = sandbox(
        *contract(
            {"id": "ftp", "destination": ["tcp://ftp.test:4090-8200", f"tcp://{bare}:4090-8200"]},
            {"id": "media", "destination": "udp://media.test:*"},
            inbound=[{"port": "9000-9100", "from": ["192.0.2.0/24"]}],
        )
    )
    assert box.addresses("ftp.test") == [named]
    for (address, port), server in servers.items():
        assert box.reaches(address, port) == bool(server.received) == (4090 <= port <= 8200), (address, port)
    box.denial(reason="port-not-allowed", host="ftp.test", port=8201)
    assert box.datagram("media.test", 65535, b"hello") == b"hello"

    listeners = {port: box.listen("0.0.0.0", port)[0] for port in (9050, 9101)}
    for port, listener in listeners.items():
        with world.socket() as caller:
            caller.bind(("192.0.2.8", 0))
            caller.setblocking(False)
            caller.connect_ex((box.host.address, port))
            if port == 9050:
                box.accept(listener)
            else:
                box.denial(reason="inbound-not-allowed")

    box.lab.egress("narrow", box.id, "--drop", "ftp", check=True)
    assert not box.reaches(named, 4096)
    assert not box.reaches(bare, 4096)
    box.finish()
    assert box.lab.egress("reconcile", box.id).returncode == 0


def test_a_range_works_at_a_synthetic_address(sandbox, world, contract):
    address = world.https("api.test").address
    server = world.tcp("raw.test", 5000, address=address)
    box = sandbox(*contract({"destination": "api.test/v1"}, {"destination": "tcp://raw.test:*"}))
    assert box.addresses("api.test") == [address]
    [synthetic] = box.addresses("raw.test")
    assert synthetic != address
    assert box.reaches(synthetic, 5000)
    assert server.received
