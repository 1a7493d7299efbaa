"""Each way of sending is enforced or refused, as the far side sees it.

A *launched* sandbox has the seccomp filter too. An *attached* cgroup has only the kernel's hooks.
"""

import select
import socket
import ssl
from pathlib import Path

import pytest

from ebpf_egress.lab import wait_for
from tests.system.launcher import senders
from tests.system.launcher.helpers import PYTHON, python, run, unique

PORT = 7000
STREAMS = ("fast_open", "fast_open_connect", "zero_copy", "sendfile", "user_namespace")


def launched(lab, flags, *command):
    run_id = unique("launched")
    done = run(lab, *command, flags=(*flags, "--id", run_id, "--on-terminal", "isolate"))
    return done, lab.wait_event(event="run_ended", run_id=run_id)


def attached(lab, flags, *command, user="nobody"):
    run_id, cgroup = unique("attached"), lab.cgroup()
    lab.egress("attach", *flags, "--id", run_id, "--cgroup", cgroup, check=True)
    done = lab.run(*command, user=user, cgroup=cgroup)
    lab.egress("finish", run_id)
    return done, lab.wait_event(event="run_ended", run_id=run_id)


def attached_as_root(lab, flags, *command):
    return attached(lab, flags, *command, user=None)


BOTH = pytest.mark.parametrize("sandbox", [launched, attached])


@pytest.fixture(scope="module")
def sender(shared):
    return PYTHON, "-S", shared.write("senders.py", Path(senders.__file__).read_bytes())


def allowing(address, *more):
    host = f"[{address}]" if ":" in address else address
    return "--allow", f"tcp://{host}:{PORT}", "--allow", f"udp://{host}:{PORT}", *more


@pytest.mark.parametrize(
    ("sandbox", "way"),
    [
        *((sandbox, way) for sandbox in (launched, attached) for way in (*STREAMS, "udp_segments")),
        (attached, "io_uring"),
    ],
)
def test_it_is_judged_and_debited(shared, sender, sandbox, way):
    serve = shared.world.udp if way == "udp_segments" else shared.world.sink
    listed, unlisted = serve(None, PORT), serve(None, PORT)
    witness = shared.world.witness()
    script = f"""
        "$@" {unlisted.address} {PORT} 900
        "$@" {listed.address} {PORT} 900
        "$@" {listed.address} {PORT} 200000
    """
    done, ended = sandbox(
        shared, allowing(listed.address, "--max-bytes", "10000"), "sh", "-c", script, "sh", *sender, way
    )

    assert witness.packets(unlisted.address) == []
    assert unlisted.address in [denial["ip"] for denial in ended["denied"]], done.stderr
    assert ended["state"] == "budget_exhausted"
    wait_for(lambda: listed.received >= 900, "what was allowed")
    assert listed.received <= ended["budget"]["bytes_out"]["used"] <= 10000

    shared.run(*sender, way, unlisted.address, PORT, 900, user="nobody", check=True)
    wait_for(lambda: unlisted.received == 900, "the same, unenforced")


@BOTH
def test_data_in_a_syn_is_debited(shared, sender, sandbox):
    origin, witness = shared.world.sink(None, PORT), shared.world.witness()
    command = (*sender, "fast_open", origin.address, PORT, 500)
    _, ended = sandbox(shared, allowing(origin.address, "--max-bytes", "499"), *command)
    assert (ended["state"], witness.payload(origin.address)) == ("budget_exhausted", b"")
    shared.run(*command, user="nobody", check=True)
    assert witness.packets(origin.address)[0].payload == b"x" * 500


@pytest.mark.parametrize(
    ("sandbox", "way", "error"),
    [
        (launched, "mptcp", "EPROTONOSUPPORT"),
        (attached, "mptcp", "EPROTONOSUPPORT"),
        (launched, "io_uring", "ENOSYS"),
    ],
)
def test_it_is_refused_with_the_error_that_makes_programs_fall_back(shared, sender, sandbox, way, error):
    origin, witness = shared.world.sink(None, PORT), shared.world.witness()
    command = (*sender, way, origin.address, PORT, 900)
    done, _ = sandbox(shared, allowing(origin.address), *command)
    assert (done.stderr.splitlines()[0], witness.packets(origin.address)) == (error, [])
    shared.run(*command, user="nobody", check=True)
    wait_for(lambda: origin.received == 900, "the same, unenforced")


# Newer kernels keep source routes and routing headers for root, so only root is sure to reach our hook.
@pytest.mark.parametrize("sandbox", [launched, attached_as_root])
@pytest.mark.parametrize(("way", "version"), [("ip_option", 4), ("source_route", 4), ("routing_header", 6)])
def test_no_packet_leaves_with_an_option_or_a_routing_header(shared, sender, sandbox, way, version):
    origin = shared.world.sink(None, PORT, address=shared.world.new_address(version))
    witness = shared.world.witness()

    def carried():
        ours = (origin.address, senders.detour(origin.address))
        return [
            p for p in witness.packets() if p.address in ours and (p.payload or p.address != origin.address)
        ]

    command = (*sender, way, origin.address, PORT, 100)
    done, ended = sandbox(shared, allowing(origin.address), *command)
    assert (carried(), done.stdout.split()[0]) == ([], "EPERM"), done.stderr
    assert len(wait_for(lambda: origin.connections)) == 1  # the one that was opened with no option
    if sandbox is attached_as_root or way == "ip_option":
        assert ended["denials"] >= 3

    shared.run(*command, check=True)
    wait_for(lambda: len(carried()) >= 2, "the same, unenforced")


def client_hello(name):
    sent = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


@BOTH
def test_a_hello_in_a_syn_has_its_server_name_checked(shared, sandbox):
    listed = f"{unique('listed')}.test"
    origin, witness = shared.world.sink(listed, 443), shared.world.witness()
    send_hellos = python(f"""
        import socket
        for hello in {[client_hello(listed), client_hello("unlisted.test")]}:
            sock = socket.socket()
            sock.setsockopt(socket.IPPROTO_TCP, {senders.TCP_FASTOPEN_NO_COOKIE}, 1)
            sock.sendall(hello[sock.sendto(hello, socket.MSG_FASTOPEN, ("{listed}", 443)) :])
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)
    """)
    _, ended = sandbox(shared, ("--allow", listed), *send_hellos)
    arrived = witness.payload(origin.address)
    assert listed.encode() in arrived and b"unlisted.test" not in arrived
    assert [denial["host"] for denial in ended["denied"]] == ["unlisted.test"]


def test_a_spliced_tunnel_sends_the_hello_that_it_checked_though_its_page_changes(make_lab):
    """sendfile lends the kernel a page that the sender can still write. Without splicing, that is a gap."""

    def read_late(sock, connection):
        sock.recv(1, socket.MSG_PEEK)
        sock.sendall(b"!")
        closing = select.poll()
        closing.register(sock, select.POLLRDHUP)
        closing.poll(30_000)
        connection.note(sock.recv(1 << 16))

    lab = make_lab(splice_tunnels=True)
    origin, hello = lab.world.tcp("listed.test", 443, handler=read_late), client_hello("listed.test")
    swap = python(f"""
        import os, socket
        page, sock = os.memfd_create("hello"), socket.create_connection(("listed.test", 443))
        os.sendfile(sock.fileno(), page, 0, os.write(page, {hello}))
        sock.recv(1)
        os.pwrite(page, b"hidden", {hello.index(b"listed.test")})
        sock.shutdown(socket.SHUT_WR)
        sock.recv(1)
    """)
    run(lab, *swap, flags=("--allow", "listed.test"), check=True)
    lab.run(*swap, user="nobody", check=True)
    assert [bytes(c.data) for c in origin.connections] == [hello, hello.replace(b"listed", b"hidden")]


def test_an_attached_user_cannot_read_or_change_what_enforces_on_it(shared):
    """Nothing is hidden from an attached cgroup, so permissions alone must hold."""
    (shared.credentials_dir / "token").write_text("secret")
    shared.egress("ca", check=True)
    kept = [shared.state_dir, shared.credentials_dir, *shared.inside("/sys/fs/bpf").glob("ebpf-egress*")]
    names = shared.run("find", *kept, "!", "-type", "d").stdout.split()
    names += map(str, shared.site.cgroup.rglob("cgroup.procs"))
    assert all(any(word in name for name in names) for word in ("control.sock", "runs.db", "/ca/", "token"))
    attempt = python(f"""
        import os, socket
        for name in {names}:
            if os.access(name, os.W_OK) or (os.access(name, os.R_OK) and "cgroup.procs" not in name):
                print(name)
        if not socket.socket(socket.AF_UNIX).connect_ex("{shared.state_dir}/control.sock"):
            print("control socket")
        print("done")
    """)
    done, _ = attached(shared, ("--allow", "nowhere.test"), *attempt)
    assert done.stdout == "done\n", done.stderr
