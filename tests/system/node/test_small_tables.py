"""The setting `small_tables` sizes new maps, and never those that hold runs already."""

from ebpf_egress.kernel.capacity import map_capacity
from ebpf_egress.kernel.programs import FORMAT, SMALL_TABLES
from tests.support.internals import pins


def test_the_maps_keep_their_size_until_a_daemon_starts_with_no_sandbox(lab):
    def capacities():
        return {name: map_capacity(f"{pins(lab)}/{FORMAT}", name) for name in SMALL_TABLES}

    lab.world.https("api.test")
    lab.configure(small_tables=True)
    lab.start_daemon()
    cgroup = lab.cgroup()
    run = lab.egress("attach", "--cgroup", cgroup, "--allow", "api.test", check=True).stdout.strip()
    assert capacities() == SMALL_TABLES
    assert lab.run("curl", "-sS", "https://api.test/", cgroup=cgroup).stdout == "ok\n"

    lab.stop_daemon()
    lab.configure(small_tables=None)
    lab.start_daemon()
    assert capacities() == SMALL_TABLES
    for command in ("finish", "detach"):
        lab.egress(command, run, check=True)
    lab.stop_daemon()
    lab.start_daemon()
    assert all(size > SMALL_TABLES[name] for name, size in capacities().items())
