"""Keeps a waiting command able to start the daemon after another release is installed underneath it.

A `run` or `wait` of the first release imports `summon` from here if it finds no daemon. `client/watcher.py`
calls it too, from a new process, because every release has it.
"""

import _socket
import os

from ebpf_egress import client


def summon(config: str | None) -> _socket.socket:
    """Connect to the node's daemon, starting it first if there is none."""
    # A program that called the older `client.wait` has `client` loaded as a module that is not a package.
    package = os.path.dirname(os.path.dirname(__file__))
    vars(client).setdefault("__path__", [os.path.join(package, "client")])
    from ebpf_egress.client.autostart import autostart

    return autostart(config)
