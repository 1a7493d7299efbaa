"""These tests cover what passes between the caller and the command, and how `run` ends."""

import json
import os
import pwd
import shlex
import socket
import subprocess

import pytest

from tests.support.internals import forbid_restarts
from tests.system.launcher.helpers import Screen, python, run, run_words, shell, start, unique

NOBODY = pwd.getpwnam("nobody")
STATUS = shell("grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp:)' /proc/self/status")


def credentials(done):
    return {line.split(":")[0]: line.split()[1:] for line in done.stdout.splitlines()}


def assert_powerless(found):
    for kind in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
        assert int(found[kind][0], 16) == 0, kind
    assert (found["NoNewPrivs"], found["Seccomp"]) == (["1"], ["2"])


@pytest.mark.parametrize(
    ("user", "uid", "gid"),
    [("nobody", NOBODY.pw_uid, NOBODY.pw_gid), ("54321", 54321, 54321), ("nobody:777", NOBODY.pw_uid, 777)],
)
def test_the_command_runs_as_the_user_with_no_privilege(shared, user, uid, gid):
    done = run(shared, *STATUS, user=user, extra_groups=[0, 6])
    found = credentials(done)
    assert (found["Uid"], found["Gid"], found["Groups"]) == ([str(uid)] * 4, [str(gid)] * 4, [str(gid)])
    assert_powerless(found)
    assert "warning" not in done.stderr


def test_under_sudo_it_runs_as_the_caller_who_cannot_see_the_flags(shared):
    """Root lends nobody a rule for sudo, inside this one command's own mounts."""
    rules = shared.write("sudoers", "Defaults !fqdn\nnobody ALL=(root) NOPASSWD:SETENV: ALL\n", 0o440)
    words = run_words(*shell("id -un; env"), flags=("--max-bytes", "31337"), user=None)
    kept = [
        f"{name}={shared.env[name]}" for name in ("EBPF_EGRESS_CONFIG", "PYTHONPATH") if name in shared.env
    ]
    as_nobody = ("setpriv", "--reuid=nobody", f"--regid={NOBODY.pw_gid}", "--clear-groups")
    lend = ("unshare", "--mount", *shell('mount --bind "$0" /etc/sudoers && exec "$@"'), rules)
    done = shared.run(*lend, *as_nobody, "sudo", *kept, *shared.program, *words)
    lines = done.stdout.splitlines()
    assert lines[:1] == ["nobody"], done.stderr
    assert {f"HOME={NOBODY.pw_dir}", "USER=nobody", "LOGNAME=nobody", "SUDO_USER=nobody"} <= set(lines)
    assert "31337" not in done.stdout


def test_plain_root_keeps_uid_0_without_capabilities_and_is_warned_once(shared):
    done = run(shared, *STATUS, user=None)
    assert credentials(done)["Uid"] == ["0"] * 4
    assert_powerless(credentials(done))
    assert done.stderr.count("no boundary") == 1


def test_a_setuid_program_gains_nothing(shared):
    with open("/usr/bin/id", "rb") as original:
        program = shared.write("setuid-id", original.read(), 0o4755)
    assert run(shared, program, "-u").stdout == f"{NOBODY.pw_uid}\n"


def test_arguments_streams_folder_and_umask_pass_through(shared):
    script = 'cat; pwd; umask; printf "[%s]" "$@"; echo aside >&2'
    words = ("--", "--user", "", "two words", "é")
    done = run(shared, *shell(script), "sh", *words, input="fed\n", cwd=shared.scratch, umask=0o077)
    assert done.stdout == f"fed\n{shared.scratch}\n0077\n[--][--user][][two words][é]"
    assert done.stderr.startswith("aside\n")


def test_the_environment_passes_through_but_for_proxies(shared):
    proxies = dict.fromkeys(("http_proxy", "HTTPS_PROXY", "ALL_PROXY", "npm_config_proxy"), "http://p.test")
    run_id = unique("environment")
    done = run(shared, "env", flags=("--id", run_id), env={"KEPT": "a=b c", "LANG": "C", **proxies})
    found = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert (found["KEPT"], found["EBPF_EGRESS_RUN_ID"]) == ("a=b c", run_id)
    assert found["EBPF_EGRESS_BROKER"].startswith("http://")
    assert not {*proxies, "LC_CTYPE"} & set(found)


def test_pipes_and_socket_pairs_above_the_standard_streams_pass_through(shared):
    reader, writer = os.pipe()
    ours, theirs = socket.socketpair()
    with ours, theirs, open(reader, "rb") as pipe:
        passed = (writer, theirs.fileno())
        run(
            shared,
            *python(f"import os\nfor n in {passed}: os.write(n, b'hello')"),
            pass_fds=passed,
            check=True,
        )
        os.close(writer)
        assert (pipe.read(), ours.recv(9)) == (b"hello", b"hello")


def test_a_closed_standard_stream_is_harmless(shared):
    line = shlex.join(map(str, (*shared.program, *run_words(*shell("cat; echo lost; exit 4")))))
    assert shared.run("sh", "-c", f"{line} <&- >&- 2>&-").returncode == 4


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", 143), ("kill -KILL $$", 137)]
)
def test_run_and_wait_give_the_commands_status(shared, script, status):
    run_id = unique("status")
    done = run(shared, *shell(script), flags=("--id", run_id))
    assert (done.returncode, done.stderr) == (status, f"ebpf-egress: run {run_id} completed\n")
    waited = shared.egress("wait", run_id, "--json")
    assert (waited.returncode, json.loads(waited.stdout)["state"]) == (status, "completed")


def test_a_command_that_cannot_be_executed_ends_as_in_a_shell(shared):
    (shared.dir / "closed").mkdir(0o700)
    missing = run(shared, "no-such-program", env={"PATH": f"{shared.dir}/closed:{shared.env['PATH']}"})
    assert (missing.returncode, "no-such-program: command not found" in missing.stderr) == (127, True)
    assert run(shared, "/no/such/program").returncode == 127
    assert run(shared, shared.write("not-executable", "exit 0")).returncode == 126
    assert run(shared, shared.write("no-interpreter-line", "exit 9", 0o755)).returncode == 9


def test_a_lost_reader_of_stderr_does_not_change_the_status(shared):
    reader, writer = os.pipe()
    os.close(reader)
    assert run(shared, *shell("exit 3"), stderr=writer).returncode == 3
    os.close(writer)


def test_revoking_kills_the_command_and_gives_122(shared):
    run_id = unique("revoked")
    process = start(shared, *shell("echo ready; sleep 100"), flags=("--id", run_id))
    waiter = shared.egress_popen("wait", run_id)
    shared.egress("revoke", run_id, check=True)
    assert (process.wait(30), waiter.wait(30)) == (122, 122)


def test_the_end_of_the_window_gives_124(shared):
    assert run(shared, "sleep", "100", flags=("--window", "1s")).returncode == 124


def test_a_window_that_is_over_before_the_command_starts_still_ends_it(shared):
    assert run(shared, "sleep", "100", flags=("--window", "0.001")).returncode == 124


def test_an_isolated_command_lives_on_but_the_state_decides_the_status(shared):
    run_id = unique("isolated")
    process = start(shared, *shell("echo ready; cat"), flags=("--id", run_id, "--on-terminal", "isolate"))
    shared.egress("revoke", run_id, check=True)
    assert (process.communicate("alive\n", 30)[0], process.returncode) == ("alive\n", 122)


def overspend(lab):
    """Return the arguments of a run that is denied one name and then exhausts its budget."""
    name = f"{unique('sink')}.test"
    lab.world.sink(name, 7000)
    script = f"getent hosts portal.test; head -c 99999 /dev/zero >/dev/tcp/{name}/7000; sleep 100"
    return run_words("bash", "-c", script, flags=("--allow", f"tcp://{name}:7000", "--max-bytes", "3KiB"))


def test_off_a_terminal_the_summary_is_the_state_alone(shared):
    done = shared.egress(*overspend(shared))
    ours = [line.split()[3:] for line in done.stderr.splitlines() if not line.startswith(("head:", "bash:"))]
    assert (done.returncode, ours) == (123, [["budget_exhausted"]])


def test_on_a_terminal_the_summary_has_budget_denials_and_remedies(shared):
    screen = Screen(shared, *shared.program, *overspend(shared))
    screen.expect(r"run \S+ budget_exhausted \(bytes_out\)\n  sent \S+ \w+ of 3 KiB, destinations 1 of 256")
    screen.expect(r"denied portal\.test .*\n +to allow it: .*portal\.test")
    screen.expect("reauthorize")
    assert screen.wait() == 123


def test_the_result_file_gets_the_final_status_whatever_the_command_left_there(shared):
    result, victim = shared.scratch / "result.json", shared.write("victim", "untouched")
    result.write_text("stale")
    script = f"test ! -e {result} && ln -s {victim} {result} && exit 5"
    assert run(shared, *shell(script), flags=("--result-file", result)).returncode == 5
    status = json.loads(result.read_text())
    assert (status["state"], status["exit_status"], status["budget"]["bytes_out"]["used"]) == (
        "completed",
        5,
        0,
    )
    assert victim.read_text() == "untouched"


def test_the_result_can_go_down_a_pipe(shared):
    done = run(shared, "true", flags=("--result-file", "/dev/stdout"), stderr=subprocess.DEVNULL)
    assert json.loads(done.stdout)["state"] == "completed"


def test_a_daemon_that_died_meanwhile_is_brought_back_to_close_the_run(node):
    forbid_restarts(node)
    process = start(node, *shell("echo ready; cat; exit 6"), flags=("--id", "orphan"))
    node.kill_daemon()
    _, summary = process.communicate("", 60)
    assert (process.returncode, summary) == (6, "ebpf-egress: run orphan completed\n")
    assert [event["state"] for event in node.events(event="run_ended")] == ["completed"]
