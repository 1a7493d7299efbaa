"""When we cannot enforce, `run` says why, exits 125, and the command never starts."""

import os
import socket
from pathlib import Path

import pytest

from tests.system.launcher.helpers import run_words, shell, unique


def refusal(lab, *, flags=(), user="nobody", before=(), **options):
    """Return what `run` says. `before` is a command that spoils the node and then executes it."""
    mark = lab.scratch / unique("started")
    done = lab.run(*before, *lab.program, *run_words("touch", mark, flags=flags, user=user), **options)
    assert (done.returncode, mark.exists()) == (125, False), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def in_own_mounts(script):
    return "unshare", "--mount", *shell(f'{script} && exec "$@"'), "sh"


def without_library(name):
    folders = [*Path("/usr/lib").glob("*-linux-gnu*"), Path("/usr/lib64"), Path("/usr/lib")]
    (library, *_) = [path for folder in folders if (path := folder / name).exists()]
    return in_own_mounts(f"mount --bind /dev/null {library}")


@pytest.mark.parametrize(
    ("flags", "user", "cause"),
    [
        (("--max-byte", "1"), "nobody", "--max-byte"),
        (("--on-terminal", "explode"), "nobody", "explode"),
        (("--max-bytes", "plenty"), "nobody", "plenty"),
        (("-c", "missing.yaml"), "nobody", "missing.yaml"),
        (("--result-file", "/no/such/folder/result"), "nobody", "/no/such/folder/result"),
        (("--result-file", "scratch"), "nobody", "Is a directory"),
        ((), "no-such-user", 'no user "no-such-user"'),
        ((), "4294967295", "no user"),
        ((), "nobody:no-such-group", 'no group "no-such-group"'),
    ],
)
def test_bad_usage(shared, flags, user, cause):
    assert cause in refusal(shared, flags=flags, user=user)


def test_no_command_or_no_policy(shared):
    for words, cause in ((("--allow", "a.test", "--"), "no command"), (("--", "true"), "--allow")):
        done = shared.egress("run", *words)
        assert (done.returncode, cause in done.stderr) == (125, True), done.stderr


def test_a_bad_contract(shared):
    shared.write(
        "bad.yaml", "version: 1\nagent: a\nrules:\n  - id: r\n    destination: a.test\n    method: [GET]\n"
    )
    message = refusal(shared, flags=("-c", "bad.yaml"))
    assert "bad.yaml:6:" in message and '"methods"' in message


def test_an_id_is_used_once(shared):
    flags = ("--id", unique("once"))
    shared.egress(*run_words("true", flags=flags), check=True)
    assert flags[1] in refusal(shared, flags=flags)


def test_without_root(shared):
    # It keeps the right to read, since the checkout may lie in root's home.
    reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    assert "sudo" in refusal(shared, before=("setpriv", "--reuid=nobody", *reading))


def test_as_a_root_that_cannot_make_namespaces(shared):
    assert "CAP_SYS_ADMIN" in refusal(shared, before=("setpriv", "--bounding-set=-sys_admin"))


def test_without_cgroup2(lab):
    lab.configure(cgroup_parent=None)
    message = refusal(lab, before=in_own_mounts("umount --no-mtab --lazy --all --types cgroup2"))
    assert "mount -t cgroup2" in message


@pytest.mark.parametrize(
    ("library", "package"), [("libbpf.so.1", "libbpf1"), ("libseccomp.so.2", "libseccomp2")]
)
def test_without_a_library(lab, library, package):
    assert package in refusal(lab, before=without_library(library))


def test_a_network_socket_as_a_standard_stream(shared):
    with shared.socket(kind=socket.SOCK_DGRAM) as sock:
        assert "standard output is a network socket" in refusal(shared, stdout=sock.fileno())


def test_a_folder_as_a_standard_stream(shared):
    folder = os.open("/", os.O_RDONLY)
    done = shared.egress(*run_words(*shell("echo started >&2")), stdout=folder)
    os.close(folder)
    assert done.returncode and "started" not in done.stderr


def test_a_working_folder_in_what_is_hidden(shared):
    assert "hidden from runs" in refusal(shared, cwd=shared.state_dir / "audit")
