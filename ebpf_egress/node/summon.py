"""Keeps a command of the first release working after the package is upgraded underneath it.

A `run` or `wait` that was started before the upgrade imports `summon` from here if it finds no daemon.
Nothing in this release imports this module.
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
