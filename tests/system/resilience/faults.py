"""These do to a lab's node what a full disk, a bad sector and a reboot do."""

import ast
import contextlib
import json
import shutil

from ebpf_egress.lab import wait_for
from tests.support.agent import PYTHON
from tests.support.internals import pins


class SmallDisk:
    """This mounts a tmpfs over a folder of the node's state, which the test can fill."""

    def __init__(self, lab, folder, mebibytes=4):
        folder.mkdir(0o700, parents=True)
        lab.run("mount", "-t", "tmpfs", "-o", f"size={mebibytes}m,mode=700", "tmpfs", folder, check=True)
        self._lab, self._filler, self._mebibytes = lab, lab.inside(folder / "filler"), mebibytes

    @classmethod
    def for_all_state(cls, lab, mebibytes=4):
        """The tmpfs is in the node's mount namespace, so the lab then finds its state through that."""
        disk = cls(lab, lab.state_dir, mebibytes)
        lab.state_dir = lab.inside(lab.state_dir)
        return disk

    def fill(self):
        with contextlib.suppress(OSError), self._filler.open("ab", buffering=0) as filler:
            for _ in range(2 * self._mebibytes):
                filler.write(bytes(1 << 20))

    def free(self):
        self._filler.unlink()

    def events(self):
        printed = self._lab.egress("log", "--json", check=True).stdout
        return [json.loads(line) for line in printed.splitlines()]


def sql(lab, statement, *values):
    """Run one statement on `runs.db` and return its rows. It runs within the node's own mounts."""
    program = (
        "import ast, sqlite3, sys; database = sqlite3.connect(sys.argv[1], timeout=2, isolation_level=None);"
        "print(database.execute(*ast.literal_eval(input())).fetchall())"
    )
    path = lab.settings["state_dir"] / "runs.db"
    return ast.literal_eval(
        lab.run(PYTHON, "-Ic", program, path, input=repr((statement, values)), check=True).stdout
    )


def damage(lab, run, junk=b"\xff" * 40, at=60, part="record"):
    """Overwrite some bytes of a run's stored record or policy. A negative `at` counts from the end."""
    number = "(SELECT number FROM runs WHERE id = ?)"
    table, row = {
        "record": ("runs", f"number = {number}"),
        "policy": ("policy_texts", f"digest = (SELECT digest FROM run_policies WHERE number = {number})"),
    }[part]
    ((whole,),) = sql(lab, f"SELECT {part} FROM {table} WHERE {row}", run)
    start = whole.index(at) if isinstance(at, bytes) else at % len(whole)
    sql(
        lab,
        f"UPDATE {table} SET {part} = ? WHERE {row}",
        whole[:start] + junk + whole[start + len(junk) :],
        run,
    )


def remove_cgroup(cgroup):
    (cgroup / "cgroup.kill").write_text("1")
    wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "an empty cgroup")
    cgroup.rmdir()


def reboot(lab, *attached_cgroups):
    """With the daemon down, leave no process, cgroup or pin of its, and give the node another boot id."""
    for cgroup in (*attached_cgroups, *(path.parent for path in lab.cgroup_parent.glob("*/cgroup.kill"))):
        remove_cgroup(cgroup)
    shutil.rmtree(pins(lab))
    assert sql(lab, "UPDATE facts SET value = 'earlier' WHERE name = 'boot_id' RETURNING 1") == [(1,)]
