"""The command must not see or touch these. Every socket is a stand-in, in the lab node's private /run."""

import os
import platform
import select
import socket
from pathlib import Path

import pytest

from tests.system.launcher.helpers import members, python, run, shell, start, unique

DEPUTIES = (
    "/run/nscd/socket",
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/systemd/private",
    "/run/dbus/system_bus_socket",
    "/run/user/65534/bus",
    "/run/user/65534/systemd/private",
    "/run/user/65534/podman/podman.sock",
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/crio/crio.sock",
)
ORDINARY = "/run/database/socket"
CONNECT = python("""
    import socket, sys
    print("ready")
    for path in sys.stdin.read().split():
        if not socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect_ex(path.replace("@", "\\0")):
            print(path)
""")


def stand_in(lab, path):
    """Make a socket that anyone may connect to. Were it a stream, libc would wait for nscd to answer."""
    place = lab.inside(path)
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)
    listener = lab.site.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(str(place))
    listener.listen()
    place.chmod(0o666)
    return listener


def reached(process, paths):
    return [word for word in process.communicate(" ".join(paths), 30)[0].split() if word != "ready"]


def test_deputies_are_hidden_even_if_they_start_later(node):
    stub = node.inside("/run/systemd/resolve/stub-resolv.conf")
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.touch()
    stand_in(node, ORDINARY)
    before_they_start = start(node, *CONNECT)
    for path in DEPUTIES:
        stand_in(node, path)
    before_they_restart = start(node, *CONNECT)
    listeners = [stand_in(node, path) for path in DEPUTIES]
    runs = [before_they_start, before_they_restart, start(node, *CONNECT), start(node, *CONNECT, user=None)]

    paths = [*DEPUTIES, "/var/run/docker.sock", ORDINARY]
    assert [reached(process, paths) for process in runs] == [[ORDINARY]] * len(runs)
    assert select.select(listeners, [], [], 0)[0] == []
    assert run(node, "ls", "/run/systemd/resolve").stdout.split() == ["stub-resolv.conf"]
    assert reached(node.popen(*CONNECT, user="nobody"), paths) == paths


def test_names_resolve_where_the_node_asks_only_systemd_resolved(shared):
    address = shared.world.place("switch.test")
    switch = shared.write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files resolve\n")
    node = ("unshare", "--mount", *shell('mount --bind "$0" /etc/nsswitch.conf && exec "$@"'), switch)
    lookup = ("getent", "hosts", "switch.test")
    assert shared.run(*node, *lookup).stdout == ""
    done = shared.run(*node, *shared.program, "run", "--allow", "switch.test", "--", *lookup)
    assert done.stdout.split() == [address, "switch.test"]


def test_abstract_sockets_outside_are_cut_off_where_the_kernel_can(shared):
    with shared.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0stand-in")
        listener.listen()
        assert reached(shared.popen(*CONNECT, user="nobody"), ["@stand-in"]) == ["@stand-in"]
        landlock = shared.run(*python("import ctypes; print(ctypes.CDLL(None).syscall(444, None, 0, 1))"))
        expected = [] if int(landlock.stdout) >= 6 else ["@stand-in"]
        assert reached(start(shared, *CONNECT), ["@stand-in"]) == expected


@pytest.mark.parametrize("user", ["nobody", "root"])
def test_state_credentials_and_the_control_socket_are_out_of_sight(shared, user):
    (shared.credentials_dir / "token").write_text("secret")
    kept = [shared.state_dir, shared.credentials_dir, "/sys/fs/cgroup", "/sys/fs/bpf"]
    assert run(shared, "find", *kept, "-mindepth", "1", user=user).stdout == ""
    outside = shared.run("find", *kept[:2]).stdout
    assert all(name in outside for name in ("control.sock", "runs.db", "/ca/", "token"))
    dial = python(f"import socket; socket.socket(socket.AF_UNIX).connect('{shared.state_dir}/control.sock')")
    assert "FileNotFoundError" in run(shared, *dial, user=user).stderr
    shared.run(*dial, check=True)


def test_other_mounts_of_cgroups_bpffs_and_proc_are_covered(node):
    script = f"""
        mkdir '/run/a b' && cd '/run/a b' && mkdir cgroup bpf proc
        mount --bind {node.cgroup_parent} cgroup && mount -t bpf bpf bpf && mount -t proc proc proc
        mkdir bpf/pins
    """
    node.run(*shell(script), check=True)
    listing = ("find", "/run/a b", "-mindepth", "2", "-maxdepth", "2")
    assert all(name in node.run(*listing).stdout for name in ("cgroup.procs", "bpf/pins", "proc/1"))
    done = run(node, *listing, user=None)
    assert (done.returncode, done.stdout) == (0, "")


def test_our_mounts_do_not_reach_a_node_whose_mounts_are_shared(node):
    node.run("mount", "--make-rshared", "/", check=True)
    before = node.run("cat", "/proc/self/mountinfo").stdout
    process = start(node, *shell("echo ready; cat"))
    assert node.run("cat", "/proc/self/mountinfo").stdout == before
    process.communicate("", 30)


@pytest.mark.parametrize("user", ["nobody", "root"])
def test_no_process_shows_the_budget(shared, user):
    script = "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ /proc/1/cmdline; ls /proc/1/root/"
    done = run(shared, *shell(script), flags=("--max-bytes", "987654321"), user=user)
    assert "EBPF_EGRESS_RUN_ID" in done.stdout and "987654321" not in done.stdout
    assert "/proc/1/root/" in done.stderr


def test_the_trust_files_are_readable_and_nothing_of_ours_is_writable(shared):
    assert "BEGIN CERTIFICATE" in run(shared, *shell('cat "$SSL_CERT_FILE"'), umask=0o077).stdout
    assert (
        "PRIVATE KEY" not in run(shared, *shell("cat /run/ebpf-egress/*"), user=None, errors="replace").stdout
    )
    places = ["/run/ebpf-egress", "/etc/ssl/certs/ca-certificates.crt", "/proc/sys/net", "/sys/kernel"]
    read_only = python(f"import os; print([p for p in {places} if not os.statvfs(p).f_flag & os.ST_RDONLY])")
    assert run(shared, *read_only, user=None).stdout == "[]\n"


def test_sockets_folders_and_hidden_files_are_not_inherited(shared):
    origin = shared.world.sink(None, 7000)
    with (
        shared.connect(origin.address, 7000) as network,
        socket.socket(socket.AF_UNIX) as control,
        open(shared.state_dir / "runs.db", "rb") as state,
        open(shared.netns, "rb") as namespace,
    ):
        control.connect(str(shared.state_dir / "control.sock"))
        folder = os.open("/", os.O_RDONLY)
        passed = [folder, *(thing.fileno() for thing in (network, control, state, namespace))]
        still_open = python(
            f"import os; print([n for n in {passed} if os.path.lexists(f'/proc/self/fd/{{n}}')])"
        )
        assert shared.run(*still_open, pass_fds=passed).stdout == f"{passed}\n"
        assert run(shared, *still_open, pass_fds=passed).stdout == "[]\n"
        os.close(folder)


@pytest.mark.parametrize("user", ["nobody", "root"])
def test_a_user_namespace_uncovers_nothing_and_leads_out_of_no_cgroup(shared, user):
    mark = unique("nested")
    nested = python(f"""
        import ctypes, os, sys  # {mark}
        libc = ctypes.CDLL(None)
        assert libc.unshare(0x10000000 | 0x02000000 | 0x20000) == 0  # user, cgroup and mount namespaces
        for cover in (b"{shared.state_dir}", b"/sys/fs/cgroup", b"/run", b"/proc"):
            assert libc.umount2(cover, 2) == -1, cover
        assert libc.mount(b"{shared.dir}", b"/mnt", None, 0x1000, None) == -1  # a bind without the covers
        assert libc.mount(b"none", b"/mnt", b"cgroup2", 0, None) == 0
        for procs in ("/mnt/cgroup.procs", "/mnt/../cgroup.procs", "{shared.cgroup_parent}/cgroup.procs"):
            try:
                os.write(os.open(procs, os.O_WRONLY), b"0")
            except OSError:
                pass
        print("ready")
        sys.stdin.read()
    """)
    process = start(shared, *nested, user=user)
    (pid,) = members(shared, mark)
    init = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
    assert Path(f"/proc/{pid}/cgroup").read_text() == Path(f"/proc/{init}/cgroup").read_text()
    process.communicate("", 30)


def test_the_command_can_nest_a_sandbox_of_its_own(shared):
    bubblewrap = ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    done = run(shared, *bubblewrap, *shell("echo $$"))
    assert done.stdout == "2\n", done.stderr


def test_only_unix_ip_and_route_sockets_can_be_made(shared):
    survey = python("""
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        def passes(family, protocol):
            made = libc.socket(family, 2, protocol) >= 0
            return made or ctypes.get_errno() != errno.EAFNOSUPPORT
        print([n for n in range(64) if passes(n, 0)], [n for n in range(32) if passes(16, n)])
    """)
    assert run(shared, *survey).stdout == "[1, 2, 10, 16] [0]\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the calls are made by their x86 numbers")
def test_the_filter_holds_whatever_the_abi_or_the_upper_bits(shared):
    """Each call is one that fails anyway, or makes a socket that is never used."""
    calls = python("""
        import ctypes, errno, mmap, struct
        libc = ctypes.CDLL(None, use_errno=True)
        def native(*words):
            result = libc.syscall(*map(ctypes.c_long, words))
            return "made" if result >= 0 else errno.errorcode[ctypes.get_errno()]
        def i386(*words):
            page = mmap.mmap(-1, 4096, prot=7)
            loads = b"".join(struct.pack("<BI", *pair) for pair in zip(b"\\xb8\\xbb\\xb9\\xba", words))
            page.write(b"\\x53" + loads + b"\\xcd\\x80\\x5b\\xc3")  # push, mov, int 0x80, pop, ret
            result = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
            return "made" if result >= 0 else errno.errorcode[-result]
        print("netlink", native(41, 16 | 1 << 32, 2, 16), native(41, 16, 2, 16 | 1 << 32))
        print("io_uring", native(425, 1, 0))
        print("bpf", native(321, 9999, 0, 0))
        print("request_key", native(249, 0, 0, 0, 0))
        print("i386", i386(359, 16, 2, 16), i386(102, 1, 0, 0), i386(425, 1, 0, 0), i386(359, 1, 1, 0))
    """)
    assert run(shared, *calls).stdout.splitlines() == [
        "netlink EAFNOSUPPORT EAFNOSUPPORT",
        "io_uring ENOSYS",
        "bpf EPERM",
        "request_key ENOSYS",
        "i386 EAFNOSUPPORT EAFNOSUPPORT ENOSYS made",
    ]
