"""These helpers stop, stall and rebuild a lab's daemon, and check that its runs still work."""

import re
import runpy
import shutil
from pathlib import Path

from tests.support.contracts import contract_flags
from tests.support.paths import REPOSITORY


def chain_verifies(lab):
    done = lab.egress("log", "verify")
    assert done.returncode == 0, done.stdout + done.stderr
    return True


def restart(lab):
    lab.kill_daemon()
    return lab.start_daemon()


def listening_ports(lab, protocol):
    """Return the IPv4 ports that are listened on in the node, which in these tests are the daemon's."""
    with lab.entered():
        rows = [line.split() for line in Path("/proc/thread-self/net", protocol).read_text().splitlines()[1:]]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == {"tcp": "0A", "udp": "07"}[protocol]]


def build_release(lab, name, pattern, replacement):
    """Compile the BPF programs with one edit, as another release would have them, and return the object.

    The edit replaces the first match of `pattern`, which must occur in exactly one source file.
    """
    sources = shutil.copytree(REPOSITORY / "bpf", lab.dir / name)
    files = [file for file in sources.rglob("*.[ch]") if re.search(pattern, file.read_text())]
    assert len(files) == 1, f"{pattern} is in {files}"
    files[0].write_text(re.sub(pattern, replacement, files[0].read_text(), count=1))
    built = sources / "egress.bpf.o"
    runpy.run_path(str(sources / "compile.py"))["compile_programs"](built)
    return built


def next_release(lab):
    """Build programs that differ from ours but use the same maps."""
    return build_release(lab, "next", r"(#define CONTACT_QUOTA) (\d+)", r"\1 (\2 + 1)")


def three_paths(lab, **fields):
    """Return the flags for a contract with a direct, a tunnelled and an inspected rule for `origins`."""
    rules = {"db": "tcp://db.test:7", "tunnel": "tunnel.test", "api": "http://api.test/"}
    return contract_flags(lab, *({"id": id, "destination": to} for id, to in rules.items()), **fields)


def all_paths_work(agent):
    results = (
        agent.echo("db.test", 7, "x"),
        agent.echo("tunnel.test", 443, "x", "tls"),
        agent.get("api.test"),
    )
    assert results == ("ok", "ok", 200)
    return True
