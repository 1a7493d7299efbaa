"""The messages and the filter for sock_diag are packed by hand, so they are tried on the real kernel."""

import contextlib
from itertools import combinations

from ebpf_egress.kernel.sockets import SocketTable

HOLD = """
import socket, sys
with socket.create_connection((sys.argv[1], 5432)) as sock:
    print(sock.getsockname()[1], flush=True)
    try:
        sock.recv(1)
    except ConnectionAbortedError:
        print("aborted")
"""


def test_only_the_connections_of_the_cgroups_named_are_found_and_destroyed(lab, world):
    holders, ports = {}, {}
    for version in (4, 6, 4):
        origin, cgroup = world.tcp(None, 5432, address=world.new_address(version)), lab.cgroup()
        number = cgroup.stat().st_ino
        holders[number] = lab.popen("/usr/bin/python3", "-ISc", HOLD, origin.address, cgroup=cgroup)
        ports[number] = int(holders[number].stdout.readline())

    with contextlib.closing(SocketTable(lab.netns_fd)) as table:
        for named in (named for size in (1, 2, 3) for named in combinations(holders, size)):
            found = [connection.end(remote=False)[1] for connection in table.connections(named)]
            assert sorted(found) == sorted(ports[number] for number in named)
        for left, (number, holder) in zip((2, 1, 0), holders.items(), strict=True):
            (connection,) = table.connections([number])
            table.destroy(connection)
            table.destroy(connection)  # It has gone, which is no error.
            assert holder.communicate(timeout=20)[0] == "aborted\n"
            assert len(table.connections(holders)) == left
